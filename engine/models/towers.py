"""Reads each family's config.json into a `VisionSpec`. No torch. Defaults are those of transformers' classes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.errors import OutpostError
from engine.models.vision import CLIP_LEVELS, HALVES, IMAGENET_LEVELS, Cutting, Names, TextSpec, VisionSpec

Config = Mapping[str, Any]

_PROJECTOR = ("multi_modal_projector.linear_1", "multi_modal_projector.linear_2")


def require(config: Config, key: str, *supported: object) -> None:
    """The first supported value is also the default."""
    if (value := config.get(key, supported[0])) not in supported:
        choices = " or ".join(map(repr, supported))
        raise OutpostError(f"Vision towers with {key} {value!r} are not supported.", f"Choose a model with {choices}.")


def qwen2(config: Config, **settings: Any) -> VisionSpec:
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
        wide_merger=True,
    )
    return replace(spec, **settings)


def qwen2_5(config: Config) -> VisionSpec:
    tower, spec = config["vision_config"], qwen2(config)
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


def qwen3(config: Config) -> VisionSpec:
    tower, parts = config["vision_config"], ("norm", "linear_fc1", "linear_fc2")
    return qwen2(
        config,
        names=Names(
            up=("mlp.linear_fc1",),
            down="mlp.linear_fc2",
            last_norm="visual.merger.norm",
            merger=tuple(f"visual.merger.{part}" for part in parts[1:]),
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
        levels=HALVES,
    )


def _side(size: Any) -> int:
    """From a number, or a height and a width."""
    sides = set(size) if isinstance(size, list) else {size}
    if len(sides) != 1:
        raise ValueError(f"{size} is not a square")
    return int(sides.pop())


def _vit(tower: Config, root: str, token: int, **settings: Any) -> VisionSpec:
    """SigLIP's tower, under `root` in the checkpoint. Most others differ from it in little."""
    tile, patch = _side(tower.get("image_size", 224)), _side(tower.get("patch_size", 16))
    spec = VisionSpec(
        names=Names(
            patches=f"{root}.embeddings.patch_embedding",
            positions=f"{root}.embeddings.position_embedding.weight",
            blocks=f"{root}.encoder.layers",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            last_norm=f"{root}.post_layernorm",
            merger=_PROJECTOR,
            skipped=(f"{root}.head.", f"{root}.embeddings.position_ids"),
        ),
        levels=HALVES,
        depth=int(tower.get("num_hidden_layers", 12)),
        width=int(tower.get("hidden_size", 768)),
        inner=int(tower.get("intermediate_size", 3072)),
        heads=int(tower.get("num_attention_heads", 12)),
        activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
        patch=patch,
        merge=1,
        image_token=token,
        video_token=None,
        tile=tile,
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        patch_bias=True,
        position_side=tile // patch,
    )
    return replace(spec, **settings)


def _named(spec: VisionSpec, **names: Any) -> VisionSpec:
    return replace(spec, names=replace(spec.names, **names))


def _token(config: Config, kind: str, default: int) -> int:
    return int(config.get(f"{kind}_token_id", config.get(f"{kind}_token_index", default)))


def _up_to(spec: VisionSpec, layer: Any) -> VisionSpec:
    """Only as far as the hidden state numbered `layer`, where 0 is the embeddings'."""
    if not isinstance(layer, int) or not -spec.depth - 1 <= layer <= spec.depth:
        raise OutpostError(f"Features from the tower's layers {layer} are not supported.", "Choose a model using one.")
    depth, names = layer % (spec.depth + 1), spec.names
    unused = [f"{names.blocks}.{index}." for index in range(depth, spec.depth)] + [names.last_norm]
    return _named(replace(spec, depth=depth), last_norm="", skipped=(*names.skipped, *filter(None, unused)))


def idefics3(config: Config) -> VisionSpec:
    tower = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32, **config["vision_config"]}
    token, merge = _token(config, "image", 128257), int(config.get("scale_factor", 2))
    spec = _vit(tower, "vision_model", token, video_token=token, merge=merge, merger_bias=False)
    return _named(replace(spec, cutting=Cutting("tiles")), merger=("connector.modality_projection.proj",))


def _clip(tower: Config, root: str, token: int) -> VisionSpec:
    tower = {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, **tower}
    spec = _vit(tower, root, token, patch_bias=False, levels=CLIP_LEVELS, cutting=Cutting("square", "crop"))
    return _named(spec, class_token=f"{root}.embeddings.class_embedding", first_norm=f"{root}.pre_layrnorm")


CLIP_TEXT = {"vocab_size": 49408, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
CLIP_TEXT["max_position_embeddings"] = 77


def clip(config: Config) -> VisionSpec:
    tower, text = (config.get(f"{part}_config_dict") or config[f"{part}_config"] for part in ("vision", "text"))
    text, end = {**CLIP_TEXT, **text}, text.get("eos_token_id", 49407)
    end = text["vocab_size"] - 1 if end == 2 else end  # older configs hold a 2 that means nothing
    size = int(config.get("projection_dim", 512))
    words = TextSpec(_clip(text, "text_model", 0), int(text["max_position_embeddings"]), end, size)
    spec = replace(_clip(tower, "vision_model", 0), merger_bias=False, text=words)
    skipped = (*spec.names.skipped, *words.blocks.names.skipped, "logit_scale")
    return _named(spec, merger=("visual_projection",), skipped=skipped)


_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


def _pixtral(tower: Config, root: str, token: int) -> VisionSpec:
    return _vit(
        {**_LARGE, "hidden_act": "gelu", **tower},
        root,
        token,
        names=Names(
            patches=f"{root}.patch_conv",
            first_norm=f"{root}.ln_pre",
            blocks=f"{root}.transformer.layers",
            norms=("attention_norm", "ffn_norm"),
            qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
            output="attention.o_proj",
            up=("feed_forward.gate_proj", "feed_forward.up_proj"),
            down="feed_forward.down_proj",
            last_norm="",
            merger=_PROJECTOR,
        ),
        cutting=Cutting("rows"),
        levels=CLIP_LEVELS,
        tile=0,
        position_side=0,
        rms_norm=True,
        norm_eps=1e-5,
        patch_bias=False,
        qkv_bias=False,
        block_bias=False,
        rope_base=float((tower.get("rope_parameters") or tower).get("rope_theta", 10_000)),
        staggered_rope=True,
    )


def llava(config: Config, token: int = 32000) -> VisionSpec:
    tower = config["vision_config"]
    readers: dict[str, Any] = {"clip_vision_model": _clip, "siglip_vision_model": _vit, "pixtral": _pixtral}
    require(tower, "model_type", *readers)
    require(config, "projector_hidden_act", "gelu")
    spec = readers[tower.get("model_type", "clip_vision_model")](tower, "vision_tower", _token(config, "image", token))
    strategy = "vision_feature_select_strategy"  # "default" drops the first position, which only suits a class token
    require({strategy: "default", **config}, strategy, "default" if spec.names.class_token else "full")
    spec = replace(spec, merger_bias=config.get("multimodal_projector_bias", True))
    if spec.cutting.layout == "grid":
        spec = replace(spec, cutting=Cutting("square"))
    return _up_to(spec, config.get("vision_feature_layer", -2))


def llava_next(config: Config, token: int = 32000, **cutting: Any) -> VisionSpec:
    require(config["vision_config"], "model_type", "clip_vision_model", "siglip_vision_model")
    spec = llava(config, token)
    grids = tuple((width // spec.tile, height // spec.tile) for height, width in config["image_grid_pinpoints"])
    spec = replace(spec, cutting=replace(spec.cutting, layout="mosaic", grids=grids, **cutting))
    return _named(spec, newline="image_newline")


def llava_next_video(config: Config) -> VisionSpec:
    require(config, "spatial_pool_mode", "average")
    spec = llava_next(config, 32001, video_pool=int(config.get("spatial_pool_stride", 2)))
    if spec.position_side % spec.cutting.video_pool:
        raise ValueError(f"spatial_pool_stride does not divide the tower's {spec.position_side} patches")
    return replace(spec, video_token=_token(config, "video", 32000))


def llava_onevision(config: Config) -> VisionSpec:
    tower = {"model_type": "siglip_vision_model", **config["vision_config"]}
    config = {"vision_feature_select_strategy": "full", "vision_feature_layer": -1, **config, "vision_config": tower}
    most = int(config.get("vision_aspect_ratio", "anyres_max_9").removeprefix("anyres_max_"))
    spec = llava_next(config, 151646, most_tiles=most)
    return replace(spec, video_token=_token(config, "video", 151647), levels=CLIP_LEVELS)


def janus(config: Config) -> VisionSpec:
    tower = {**_LARGE, "image_size": 384, "hidden_act": "gelu", **config["vision_config"]}
    require(tower, "use_qk_norm", False)
    require(tower, "hidden_act", "gelu")
    spec = _vit(
        tower,
        "vision_model",
        _token(config, "image", 100581),
        inner=int(tower["hidden_size"] * tower.get("mlp_ratio", 4)),
        qkv_bias=tower.get("attention_bias", True),
        levels=CLIP_LEVELS,
        cutting=Cutting("square", "shrink", "<begin_of_image>{0}<end_of_image>"),
    )
    merger = ("aligner.fc1", *(f"aligner.hidden_layers.{index}" for index in range(tower.get("depth", 2) - 1)))
    return _named(spec, output="self_attn.projection_layer", merger=merger, skipped=("vqmodel.", "generation_"))


def gemma3(config: Config) -> VisionSpec:
    cutting = Cutting("square", wording="\n\n<start_of_image>{0}<end_of_image>\n\n", placeholder="<start_of_image>")
    spec = _vit(config["vision_config"], "vision_tower", _token(config, "image", 262144), averaged=True)
    merge = spec.position_side // math.isqrt(config.get("mm_tokens_per_image", 256))
    return _named(
        replace(spec, merge=merge, merger_bias=False, token_norm_eps=spec.norm_eps, cutting=cutting),
        token_norm="multi_modal_projector.mm_soft_emb_norm",
        merger=("multi_modal_projector.mm_input_projection",),
    )


def _intern(config: Config, tower: Config, names: Names, token_id: int, layer: Any, **cutting: Any) -> VisionSpec:
    """`tower` has transformers' spelling of each setting."""
    tower = {**_LARGE, "image_size": 448, "patch_size": 14, "hidden_act": "gelu", **tower}
    least, most = config.get("min_dynamic_patch", 1), config.get("max_dynamic_patch", 12)
    counts = range(least, most + 1) if config.get("dynamic_image_size", True) else [1]
    grids = tuple((columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0)
    spec = _vit(
        tower,
        "",
        token_id,
        names=names if tower.get("use_qk_norm") else replace(names, qk_norms=()),
        cutting=Cutting("canvas", wording="<img>{0}</img>", grids=grids, **cutting),
        levels=IMAGENET_LEVELS,
        video_token=token_id,
        merge=int(1 / config.get("downsample_ratio", 0.5)),
        rms_norm=tower.get("norm_type") == "rms_norm",
        qkv_bias=tower.get("attention_bias", False),
        token_norm_eps=1e-5,
    )
    return _up_to(spec, layer)


def internvl(config: Config) -> VisionSpec:
    """transformers' form, which InternS1 shares."""
    tower = config["vision_config"]
    require(tower, "use_absolute_position_embeddings", True)
    require(tower, "use_mean_pooling", True)
    require(config, "projector_hidden_act", "gelu")
    require(config, "vision_feature_select_strategy", "default")
    names = Names(
        patches="vision_tower.embeddings.patch_embeddings.projection",
        positions="vision_tower.embeddings.position_embeddings",
        class_token="vision_tower.embeddings.cls_token",
        blocks="vision_tower.encoder.layer",
        norms=("layernorm_before", "layernorm_after"),
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        qk_norms=("attention.q_norm", "attention.k_norm"),
        output="attention.projection_layer",
        scales=("lambda_1", "lambda_2"),
        last_norm="",
        token_norm="multi_modal_projector.layer_norm",
        merger=_PROJECTOR,
        skipped=("vision_tower.embeddings.mask_token",),
    )
    return _intern(config, tower, names, _token(config, "image", 151667), config.get("vision_feature_layer", -1))


def internvl_chat(config: Config) -> VisionSpec:
    """OpenGVLab's own form."""
    require({"ps_version": "v1", **config}, "ps_version", "v2")
    require({"use_thumbnail": not config.get("dynamic_image_size"), **config}, "use_thumbnail", True)
    tower = {"norm_type": "rms_norm", **config["vision_config"]}
    tower.setdefault("attention_bias", tower.get("qkv_bias", False))
    tower.setdefault("use_qk_norm", tower.get("qk_normalization", True))
    require(config, "force_image_size", _side(tower["image_size"]), None)
    names = Names(
        patches="vision_model.embeddings.patch_embedding",
        positions="vision_model.embeddings.position_embedding",
        class_token="vision_model.embeddings.class_embedding",
        blocks="vision_model.encoder.layers",
        qk_norms=("attn.q_norm", "attn.k_norm"),
        scales=("ls1", "ls2"),
        last_norm="",
        token_norm="mlp1.0",
        merger=("mlp1.1", "mlp1.3"),
    )
    # Only the tokenizer knows the picture token's id. Without one, the last of the vocabulary stands in.
    token = _token(config, "image", config["llm_config"]["vocab_size"] - 1)
    cutting = {"token": "<IMG_CONTEXT>", "placeholder": "<image>", "plain_template": True}
    return _intern(
        {"dynamic_image_size": False, **config}, tower, names, token, config.get("select_layer", -1), **cutting
    )
