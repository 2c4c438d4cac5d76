"""Reads a checkpoint's config.json into the numbers that drive the decoder. No torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.errors import OutpostError
from engine.hosted.spec import HOSTED_FAMILIES, Hosted, read_hosted
from engine.models.families import RENAMED_DECODERS, VISION_FAMILIES, split_config, unsupported
from engine.models.rope import Rope, read_rope
from engine.models.scheme import Scheme, read_scheme
from engine.models.vision import VisionSpec


@dataclass(frozen=True)
class Family:
    """What a decoder does that its config does not spell out."""

    qkv_bias: bool = False
    qk_norm: bool = False
    head_dim: int | None = None
    default_window: int | None = None
    gated_window: bool = False
    """The window needs `use_sliding_window`, and starts at layer `max_window_layers`."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(default_window=4096),
    "qwen2": Family(qkv_bias=True, default_window=4096, gated_window=True),
    "qwen3": Family(qk_norm=True, head_dim=128, default_window=4096, gated_window=True),
}


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, itself included; None is all of them."""
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    max_positions: int
    stored_dtype: str
    scheme: Scheme | None
    """How the checkpoint is quantised, if it is."""
    hosted: Hosted | None = None
    """If transformers' modules run the model. Its other sizes are then an outline only."""
    vision: VisionSpec | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OutpostError(f"Cannot read {path}: {error}", "Check the path, or download the model again.") from error
    if not isinstance(content, dict):
        raise OutpostError(f"{path} does not hold a JSON object.", "Download the model again.")
    return content


def read_spec(folder: str | Path) -> ModelSpec:
    path = Path(folder, "config.json")
    config = read_json(path)
    try:
        if config["model_type"] not in HOSTED_FAMILIES:
            return _parse(config)
        outline, hosted = read_hosted(config, path.parent)
        vision = hosted.tower.vision if hosted.tower else None
        return replace(_parse(outline), model_type=config["model_type"], hosted=hosted, vision=vision)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"holds an unusable value: {error}"
        raise OutpostError(f"{path} {problem}.", "Restore the file that was published with the model.") from error


def _parse(config: Mapping[str, Any]) -> ModelSpec:
    model_type = config["model_type"]
    architectures = tuple(config.get("architectures") or ())
    config, vision = split_config(config)
    family = FAMILIES.get(config["model_type"])
    if family is None:
        raise unsupported(config["model_type"], [*FAMILIES, *RENAMED_DECODERS, *VISION_FAMILIES, *HOSTED_FAMILIES])
    if config.get("hidden_act", "silu") != "silu":
        raise OutpostError(f"The activation {config['hidden_act']!r} is not supported.", "Choose a model with SiLU.")
    hidden_size, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    head_dim = int(config.get("head_dim") or family.head_dim or hidden_size // heads)
    rope = read_rope(config, head_dim)
    attention_bias = bool(config.get("attention_bias"))
    return ModelSpec(
        model_type=model_type,
        architectures=architectures,
        vocab_size=int(config["vocab_size"]),
        hidden_size=hidden_size,
        intermediate_size=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        windows=_windows(config, family),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias and not family.qkv_bias,
        mlp_bias=bool(config.get("mlp_bias")),
        qk_norm=family.qk_norm,
        tied_head=bool(config.get("tie_word_embeddings")),
        max_positions=max(int(config["max_position_embeddings"]), rope.reach),
        stored_dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        scheme=read_scheme(config),
        vision=vision,
    )


def _windows(config: Mapping[str, Any], family: Family) -> tuple[int | None, ...]:
    layers = int(config["num_hidden_layers"])
    if family.default_window is None or (family.gated_window and not config.get("use_sliding_window")):
        return (None,) * layers
    window = config.get("sliding_window", family.default_window)
    if not family.gated_window:
        return (window,) * layers
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if layer >= config.get("max_window_layers", 28) else None for layer in range(layers))
