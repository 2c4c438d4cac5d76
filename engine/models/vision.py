"""Reads a vision-language checkpoint's config into the numbers that drive the tower. No torch.

A family is one function here, which fills in a `VisionSpec`, and one row of `VISION_FAMILIES`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Config = Mapping[str, Any]

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")
"""Of an ungated MLP. A gated one has SiLU."""

PREFIXES = {"model.language_model.": "model.", "model.text_model.": "model.", "model.visual.": "visual."}
"""Other spellings of tensor names, and ours."""


@dataclass(frozen=True)
class Names:
    """Where the checkpoint keeps a tower's tensors. The defaults are Qwen2-VL's."""

    patches: str = "visual.patch_embed.proj"
    positions: str = "visual.pos_embed"
    blocks: str = "visual.blocks"
    norms: tuple[str, str] = ("norm1", "norm2")
    qkv: tuple[str, ...] = ("attn.qkv",)
    output: str = "attn.proj"
    up: tuple[str, ...] = ("mlp.fc1",)
    """Two names are a gate and its partner."""
    down: str = "mlp.fc2"
    merger: tuple[str, ...] = ("visual.merger.ln_q", "visual.merger.mlp.0", "visual.merger.mlp.2")
    """A norm, then one product or two."""
    early_merger: tuple[str, ...] = ()
    """Likewise, with {} for the merger's number."""


@dataclass(frozen=True)
class VisionSpec:
    depth: int
    width: int
    inner: int
    heads: int
    activation: str
    patch: int
    """Pixels along a patch's side."""
    merge: int
    """Patches along a token's side."""
    image_token: int
    video_token: int
    names: Names = Names()
    frames: int = 1
    """Video frames in a patch."""
    tile: int = 0
    """The side in pixels, if the tower takes one size only. Otherwise it takes any, and has RoPE."""
    rms_norm: bool = False
    norm_eps: float = 1e-6
    patch_bias: bool = False
    merger_bias: bool = True
    position_side: int = 0
    """The side of the learnt table of positions, if there is one."""
    window: int = 0
    """Tokens along the side of the windows that all but `full_layers` attend within."""
    full_layers: tuple[int, ...] = ()
    early_layers: tuple[int, ...] = ()
    """The outputs of these blocks are added to those of the decoder's first layers, one to each."""
    positions_per_second: float = 0
    """How fast a video's time position runs. With 0, it counts patches."""
    timestamps: bool = False
    """A video's times are written in the prompt instead."""

    @property
    def gated(self) -> bool:
        return len(self.names.up) == 2

    @property
    def padded_inner(self) -> int:
        """Tensor cores and packed weights both want a multiple of 64. The padding is zeros."""
        return -(-self.inner // 64) * 64

    @property
    def cell(self) -> int:
        """Pixels along a token's side."""
        return self.patch * self.merge


def _qwen2(config: Config, **settings: Any) -> VisionSpec:
    tower = config["vision_config"]
    width = int(tower.get("embed_dim", 1280))
    spec = VisionSpec(
        depth=int(tower.get("depth", 32)),
        width=width,
        inner=int(width * tower.get("mlp_ratio", 4)),
        heads=int(tower.get("num_heads", 16)),
        activation=tower.get("hidden_act", "quick_gelu"),
        patch=int(tower.get("patch_size", 14)),
        merge=int(tower.get("spatial_merge_size", 2)),
        frames=int(tower.get("temporal_patch_size", 2)),
        image_token=int(config.get("image_token_id", 151655)),
        video_token=int(config.get("video_token_id", 151656)),
    )
    return replace(spec, **settings)


def _qwen2_5(config: Config) -> VisionSpec:
    tower, spec = config["vision_config"], _qwen2(config)
    return replace(
        spec,
        names=Names(up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj"),
        width=int(tower["hidden_size"]),
        inner=int(tower.get("intermediate_size", 3420)),
        activation=tower.get("hidden_act", "silu"),
        rms_norm=True,
        window=int(tower.get("window_size", 112)) // spec.cell,
        full_layers=tuple(tower.get("fullatt_block_indexes", (7, 15, 23, 31))),
        positions_per_second=float(tower.get("tokens_per_second", 4)),
    )


def _qwen3(config: Config) -> VisionSpec:
    tower, parts = config["vision_config"], ("norm", "linear_fc1", "linear_fc2")
    return _qwen2(
        config,
        names=Names(
            up=("mlp.linear_fc1",),
            down="mlp.linear_fc2",
            merger=tuple(f"visual.merger.{part}" for part in parts),
            early_merger=tuple(f"visual.deepstack_merger_list.{{}}.{part}" for part in parts),
        ),
        depth=int(tower.get("depth", 27)),
        width=int(tower.get("hidden_size", 1152)),
        inner=int(tower.get("intermediate_size", 4304)),
        activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
        patch=int(tower.get("patch_size", 16)),
        patch_bias=True,
        position_side=math.isqrt(tower.get("num_position_embeddings", 2304)),
        early_layers=tuple(tower.get("deepstack_visual_indexes", (8, 16, 24))),
        timestamps=True,
    )


def _idefics3(config: Config) -> VisionSpec:
    tower, token = config["vision_config"], int(config.get("image_token_id", 128257))
    tile, patch = int(tower.get("image_size", 224)), int(tower.get("patch_size", 32))
    return VisionSpec(
        names=Names(
            patches="model.vision_model.embeddings.patch_embedding",
            positions="model.vision_model.embeddings.position_embedding",
            blocks="model.vision_model.encoder.layers",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            merger=("model.vision_model.post_layernorm", "model.connector.modality_projection.proj"),
        ),
        depth=int(tower.get("num_hidden_layers", 12)),
        width=int(tower.get("hidden_size", 1152)),
        inner=int(tower.get("intermediate_size", 3072)),
        heads=int(tower.get("num_attention_heads", 16)),
        activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
        patch=patch,
        merge=int(config.get("scale_factor", 2)),
        image_token=token,
        video_token=token,
        tile=tile,
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        patch_bias=True,
        merger_bias=False,
        position_side=tile // patch,
    )


@dataclass(frozen=True)
class VisionFamily:
    tower: Callable[[Config], VisionSpec]
    decoder: Config
    """What the decoder's config holds where it is silent."""
    rope: Config = field(default_factory=dict)
    """Likewise for its RoPE settings."""


_QWEN2 = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_hidden_layers": 32, "max_position_embeddings": 2048}
VISION_FAMILIES = {
    "qwen2_vl": VisionFamily(_qwen2, _QWEN2, {"mrope_section": (16, 24, 24)}),
    "qwen2_5_vl": VisionFamily(_qwen2_5, _QWEN2, {"mrope_section": (16, 24, 24)}),
    "qwen3_vl": VisionFamily(
        _qwen3, {"model_type": "qwen3", "rope_theta": 5e5}, {"mrope_section": (24, 20, 20), "mrope_interleaved": True}
    ),
    "idefics3": VisionFamily(_idefics3, _LLAMA),
    "smolvlm": VisionFamily(_idefics3, _LLAMA),
}


def split_config(config: Config) -> tuple[Config, VisionSpec | None]:
    """The config of the decoder, as a text model's would read, and the tower if there is one."""
    family = VISION_FAMILIES.get(config["model_type"])
    if family is None:
        return config, None
    tower = family.tower(config)
    if tower.activation not in (("silu",) if tower.gated else ACTIVATIONS):
        raise ValueError(f"the vision tower's activation {tower.activation!r} is not supported")
    # Older configs keep the decoder's settings at the top, and some keep them in both places.
    nested = {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}
    text = {**family.decoder, **config, **nested}
    if text["model_type"].startswith(config["model_type"]):
        text["model_type"] = family.decoder["model_type"]
    text["tie_word_embeddings"] = config.get("tie_word_embeddings") or nested.get("tie_word_embeddings")
    text["rope_scaling"] = {**family.rope, **(text.get("rope_scaling") or text.get("rope_parameters") or {})}
    return text, tower


def our_name(tensor: str) -> str:
    for theirs, ours in PREFIXES.items():
        if tensor.startswith(theirs):
            return ours + tensor.removeprefix(theirs)
    return tensor
