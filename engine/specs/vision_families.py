"""The families that are more than a native decoder, and how a config splits into decoder and tower. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine.errors import OutpostError
from engine.specs.scheme import FORMAT_KEY, read_scheme
from engine.specs.towers import gemma4, intern, llava, qwen, siglip
from engine.specs.towers.common import Config, require
from engine.specs.vision import VisionSpec

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")
"""Of an ungated MLP. A gated one has SiLU."""


@dataclass(frozen=True)
class VisionFamily:
    tower: Callable[[Config], VisionSpec]
    decoder: Config = field(default_factory=dict)
    """What the decoder's config holds where it is silent."""
    rope: Config = field(default_factory=dict)
    """Likewise for its RoPE settings."""


_QWEN2_VL = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_QWEN3_ROPE = {"mrope_section": (24, 20, 20), "mrope_interleaved": True}
_QWEN3_5_ROPE = {"mrope_section": (11, 11, 10), "mrope_interleaved": True}
_LLAMA, _QWEN2 = {"model_type": "llama"}, {"model_type": "qwen2"}
VISION_FAMILIES = {
    "qwen2_vl": VisionFamily(qwen.qwen2, _QWEN2_VL, {"mrope_section": (16, 24, 24)}),
    "qwen2_5_vl": VisionFamily(qwen.qwen2_5, _QWEN2_VL, {"mrope_section": (16, 24, 24)}),
    "qwen3_vl": VisionFamily(qwen.qwen3, {"model_type": "qwen3", "rope_theta": 5e5}, _QWEN3_ROPE),
    "qwen3_vl_moe": VisionFamily(
        qwen.qwen3, {"model_type": "qwen3_moe", "rope_theta": 5e5, "norm_topk_prob": True}, _QWEN3_ROPE
    ),
    "qwen3_5": VisionFamily(qwen.qwen3_5, {"model_type": "qwen3_5_text"}, _QWEN3_5_ROPE),
    "qwen3_5_moe": VisionFamily(qwen.qwen3_5, {"model_type": "qwen3_5_moe_text"}, _QWEN3_5_ROPE),
    "idefics3": VisionFamily(siglip.idefics3, _LLAMA),
    "smolvlm": VisionFamily(siglip.idefics3, _LLAMA),
    "llava": VisionFamily(llava.llava, _LLAMA),
    "llava_next": VisionFamily(llava.llava_next, _LLAMA),
    "llava_next_video": VisionFamily(llava.llava_next_video, _LLAMA),
    "llava_onevision": VisionFamily(llava.llava_onevision, _QWEN2),
    "gemma3": VisionFamily(siglip.gemma3, {"model_type": "gemma3_text"}),
    "gemma4": VisionFamily(gemma4.gemma4, {"model_type": "gemma4_text"}),
    "mistral3": VisionFamily(llava.mistral3, {"model_type": "mistral"}),
    "janus": VisionFamily(siglip.janus, _LLAMA),
    "internvl": VisionFamily(intern.internvl, _QWEN2),
    "internvl_chat": VisionFamily(intern.internvl_chat, _QWEN2),
    "interns1": VisionFamily(intern.internvl, {"model_type": "qwen3"}),
    "clip": VisionFamily(llava.clip),
}
RENAMED_DECODERS = {"internlm2": "llama"}

REFUSED = {
    "multi_modality": "Janus in its original format (deepseek-community publishes it in transformers')",
}
"""What exists only as code that comes with the checkpoint."""

# Some releases of transformers left out of a nested config whatever was its class's default.
_SIZES = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32000}
_OMITTED: dict[str, Config] = {
    "llama": _SIZES | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _SIZES | {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": _SIZES | {"intermediate_size": 22016, "max_position_embeddings": 32768, "vocab_size": 151936},
}


def unsupported(model_type: str, supported: list[str]) -> OutpostError:
    cause = f"Models of type {model_type!r} are not supported."
    if name := REFUSED.get(model_type):
        cause += f" {name} needs code that comes with the checkpoint, which is never run."
    return OutpostError(cause, f"Choose one of these types: {', '.join(supported)}.")


def read_vision(config: Config) -> VisionSpec | None:
    family = VISION_FAMILIES.get(config["model_type"])
    if family is None:
        return None
    tower = family.tower(config)
    stacks = (tower, tower.text.blocks) if tower.text else (tower,)
    for each in stacks:
        require({"hidden_act": each.activation}, "hidden_act", *(("silu",) if each.gated else ACTIVATIONS))
    return tower


def decoder_config(config: Config) -> Config:
    """As a text model's would read."""
    family = VISION_FAMILIES.get(config["model_type"])
    if family is None:
        return _renamed(config)
    # Older configs keep the decoder's settings at the top, and some keep them in both places.
    given = config.get("text_config") or config.get("llm_config") or {}
    nested = {key: value for key, value in given.items() if value is not None or key == "sliding_window"}
    text: dict[str, Any] = {**family.decoder, **config, **nested}
    if text["model_type"].startswith(config["model_type"]):
        text["model_type"] = family.decoder["model_type"]
    text["tie_word_embeddings"] = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    text["rope_scaling"] = {**family.rope, **(text.get("rope_scaling") or text.get("rope_parameters") or {})}
    return _renamed({**_OMITTED.get(text["model_type"], {}), **text})


def _renamed(config: Config) -> Config:
    if config["model_type"] not in RENAMED_DECODERS:
        return config
    if read_scheme(config) and FORMAT_KEY not in config:
        raise OutpostError(
            "Quantised InternLM2 checkpoints are not supported.", "Use the 16-bit one with --quantization."
        )
    return {**config, "model_type": RENAMED_DECODERS[config["model_type"]], "attention_bias": config.get("bias", True)}
