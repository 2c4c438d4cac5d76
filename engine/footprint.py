"""The size of everything the engine allocates. The engine sizes its buffers from here, so a plan is exact. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.config import PAGE_SIZE, EngineConfig
from engine.models.scheme import Format
from engine.models.spec import ModelSpec
from engine.models.vision import VisionSpec
from engine.scheduling.scheduler import DRAFT_STEP_TOKENS

SLAB_ELEMENTS = 1 << 21
"""Weights are loaded, and unpacked by the reference ops, this many at a time."""
UNPACKED_ELEMENTS = 24 << 20
"""Packed weights go to cuBLAS this many at a time: enough for full speed, and no second copy of the model."""
INT8 = (8, 64)
"""The bits and group size of int8, which also stand in for any stored format that `Packed` cannot hold."""
SCORED_ROWS = 16
"""Log-probabilities are computed for this many tokens at a time."""
SAMPLE_PARTS = 64
"""The most blocks that share one row of logits."""
ATTENTION_PARTS = 1024
"""The most blocks in a decode attention launch whose sequences are split."""
GRAPH_SEQUENCES = 8
"""The sequences that a prefill graph has room for."""
GRAPH_BYTES_PER_LAYER = 64 << 10
CACHED_FEATURE_TOKENS = 4096
"""The tower's outputs are kept for this many tokens, if a request can have as many."""
PIXEL_CACHE_BYTES = 32 << 20


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    kv_per_token: int
    activations: int
    graphs: int
    loading: int
    """Held only while loading, before activations and KV exist."""
    read_per_token: int
    """Weights that one decode step reads."""
    vision: int = 0
    """The vision tower's peak beyond its weights, and the caches of pixels and of its outputs."""


@dataclass(frozen=True)
class Scratch:
    """The CUDA back end's buffers, in elements."""

    normed: int = 0
    wide: int = 0
    unpacked: int = 0
    attention: int = 0
    logit_rows: int = 0


def slab_rows(columns: int) -> int:
    return max(SLAB_ELEMENTS // columns // 32, 1) * 32


def packing(
    config: EngineConfig, columns: int, table: bool = False, stored: Sequence[Format | None] = ()
) -> tuple[int, int] | None:
    """The bits and group size that a matrix is held in, if it is packed.

    The embedding and the head (`table`) stay at 8 bits: at 4 they lose more quality than all the layers' bytes buy.
    In a quantised checkpoint, `stored` has the format of each projection in the matrix. Integer codes are kept as they
    are wherever `Packed` can hold them, and what the checkpoint's maker spared never goes below 8 bits.
    """
    if columns % 64 or (config.quantization == "none" and not any(stored)):
        return None
    integers = [form for form in stored if form and form.layout != "fp8"]
    if len(integers) == len(stored) and len({form.bits for form in integers}) == 1:
        group = math.gcd(columns & -columns, *(form.group for form in integers))
        if group >= 16:
            return integers[0].bits, group
    return (4, 32) if config.quantization == "int4" and not table and not stored else INT8


def packs(spec: ModelSpec, config: EngineConfig) -> bool:
    """Whether any matrix may be packed."""
    return config.quantization != "none" or spec.scheme is not None


def logit_rows(config: EngineConfig) -> int:
    return max(config.max_running_requests, DRAFT_STEP_TOKENS, SCORED_ROWS)


def staging_words(config: EngineConfig) -> int:
    """The int32 words that describe the largest step."""
    sequences = max(config.max_running_requests, GRAPH_SEQUENCES)
    pages = -(-config.max_request_tokens // PAGE_SIZE)
    return 5 * config.chunked_prefill_size + sequences * (4 + pages) + 13 * logit_rows(config)


def graph_sizes(config: EngineConfig) -> tuple[list[int], list[int]]:
    """The token counts of the decode graphs and of the prefill graphs."""
    if config.device == "cpu" or config.disable_cuda_graph:
        return [], []
    budget = config.chunked_prefill_size
    largest = min(config.cuda_graph_max_bs, config.max_running_requests, budget)
    steps = (1, 2, 4, 8, 12, 16, 24, *range(32, 128, 16), *range(128, largest, 32))
    decode = [size for size in steps if size < largest] + [largest] * (largest > 0)
    return decode, [size for size in (8, 16, 32, 64, 96, 128, 192, 256) if size <= budget]


def scratch(spec: ModelSpec, config: EngineConfig) -> Scratch:
    tokens, width, inner = config.chunked_prefill_size, spec.hidden_size, spec.intermediate_size
    largest = width * max(2 * inner, spec.qkv_size)
    normed, wide = max(tokens * width, DRAFT_STEP_TOKENS * inner), tokens * 2 * inner
    if vision := spec.vision:  # so that a picture's products are cut into neither runs of patches nor narrow slabs
        patches = tower_tokens(vision, config) * vision.merge**2
        normed = max(normed, patches * vision.width * vision.rms_norm)
        wide = max(wide, patches * min(2 * vision.padded_inner, 1024) * vision.gated)
        largest = max(largest, vision.width * max(2 * vision.padded_inner, 3 * vision.width, 256 * vision.merge**2))
    return Scratch(
        normed=normed,
        wide=wide,
        unpacked=min(largest, UNPACKED_ELEMENTS) if packs(spec, config) else 0,
        attention=ATTENTION_PARTS * (spec.heads // spec.kv_heads) * (spec.head_dim + 4),
        logit_rows=logit_rows(config),
    )


def footprint(spec: ModelSpec, config: EngineConfig) -> Footprint:
    item = 4 if config.dtype == "float32" else 2
    width, inner, attended = spec.hidden_size, spec.intermediate_size, spec.heads * spec.head_dim

    def matrix(modules: list[str], rows: int, columns: int, bias: bool = False, table: bool = False) -> int:
        size = rows * columns * item
        stored = [spec.scheme.format_of(module) for module in modules] if spec.scheme else []
        if packed := packing(config, columns, table, stored):
            size = _packed_bytes(rows, columns, item, *packed)
            size += 4 * columns * all(form and form.act_order for form in stored or [None])
        return size + bias * rows * item

    def layer(name: str) -> int:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return (
            matrix([f"{attention}.{part}_proj" for part in "qkv"], spec.qkv_size, width, spec.qkv_bias)
            + matrix([f"{attention}.o_proj"], width, attended, spec.output_bias)
            + matrix([f"{mlp}.gate_proj", f"{mlp}.up_proj"], 2 * inner, width, spec.mlp_bias)
            + matrix([f"{mlp}.down_proj"], width, inner, spec.mlp_bias)
            + 2 * (width + spec.qk_norm * spec.head_dim) * item
        )

    embedding = matrix(["model.embed_tokens"], spec.vocab_size, width, table=True)
    head = embedding if spec.tied_head else matrix(["lm_head"], spec.vocab_size, width, table=True)
    read = sum(layer(f"model.layers.{index}") for index in range(spec.layers)) + width * item + head
    cached_head = spec.head_dim + 4 if config.kv_cache_dtype == "int8" else spec.head_dim * item
    return Footprint(
        weights=read + (not spec.tied_head) * embedding + _tower_weights(spec, config, item),
        kv_per_token=2 * spec.layers * spec.kv_heads * cached_head + 4,  # and the token's id
        activations=_activations(spec, config, item),
        graphs=sum(map(len, graph_sizes(config))) * spec.layers * GRAPH_BYTES_PER_LAYER,
        loading=SLAB_ELEMENTS * 4 * (6 if packs(spec, config) else 3) + _waiting(spec),
        read_per_token=read,
        vision=_tower_peak(spec, config, item),
    )


def _waiting(spec: ModelSpec) -> int:
    """The stored form of the largest quantised matrix: its scales, and in AWQ and GPTQ its codes, are read whole."""
    if spec.scheme is None:
        return 0
    rows = max(2 * spec.intermediate_size, spec.qkv_size, spec.vocab_size * bool(spec.scheme.format_of("lm_head")))
    bits = max(
        form.bits * (form.layout in ("awq", "gptq", "gptq_v2")) + 64 / (form.group or spec.hidden_size)
        for form in spec.scheme.formats
    )
    return int(rows * spec.hidden_size * bits / 8)


def _activations(spec: ModelSpec, config: EngineConfig, item: int) -> int:
    tokens, inner, rows = config.chunked_prefill_size, spec.intermediate_size, logit_rows(config)
    per_token = (spec.hidden_size + spec.qkv_size + spec.heads * spec.head_dim + inner) * item + spec.head_dim * 4
    total = tokens * per_token + 3 * 4 * staging_words(config)
    total += (2 * rows + 2 * SCORED_ROWS) * spec.vocab_size * 4  # the logits, a copy to score, and their scores
    if "cuda" in config.backends:
        sizes = scratch(spec, config)
        return (
            total
            + (sizes.normed + sizes.wide + sizes.unpacked) * item
            + (sizes.attention + rows * SAMPLE_PARTS * 4) * 4
        )
    # The reference ops allocate as they go: the largest of a gated product, attention and the head.
    context = config.max_request_tokens
    gated = tokens * (3 * inner * item + 3 * spec.hidden_size * 4)
    attention = context * (2 * spec.kv_heads * spec.head_dim * item + tokens * (1 + item)) + tokens * spec.qkv_size * 16
    unpacking = packs(spec, config) * SLAB_ELEMENTS * (3 + item)
    return total + max(gated, attention, rows * spec.vocab_size * item) + unpacking


def _packed_bytes(rows: int, columns: int, item: int, bits: int, group: int) -> int:
    return -(-rows // 16) * 2 * (columns * bits + columns // group * (8 * item + bits))


def tower_config(config: EngineConfig) -> EngineConfig:
    """A tower never goes below 8 bits. It is bound by arithmetic, so fewer would buy no speed."""
    return config if config.quantization == "none" else replace(config, quantization="int8")


def tower_tokens(vision: VisionSpec, config: EngineConfig) -> int:
    """The most that go through the tower at once: one picture of `max_pixels`, or several smaller ones."""
    smallest = max((vision.tile // vision.cell) ** 2, 1)
    return max(min(config.max_pixels // vision.cell**2, config.max_request_tokens), smallest)


def tower_buffer_width(vision: VisionSpec) -> int:
    """Each patch's share holds, in turn: its levels; queries, keys, values, result, rotated pair; the MLP's middle."""
    return max(3 * vision.frames * vision.patch**2, (4 if vision.tile else 6) * vision.width, vision.padded_inner)


def feature_cache_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """More than the largest picture takes, so that it lasts through every chunk of its prefill."""
    assert spec.vision
    tokens = max(tower_tokens(spec.vision, config), min(CACHED_FEATURE_TOKENS, config.max_request_tokens))
    item = 4 if config.dtype == "float32" else 2
    return tokens * (1 + len(spec.vision.early_layers)) * spec.hidden_size * item + (1 << 16)


def _tower_weights(spec: ModelSpec, config: EngineConfig, item: int) -> int:
    if (vision := spec.vision) is None:
        return 0
    width, inner, merged = vision.width, vision.padded_inner, vision.width * vision.merge**2
    norm = item if vision.rms_norm else 2 * item

    def linear(rows: int, columns: int, bias: bool = True) -> int:
        packed = packing(tower_config(config), columns)
        return (_packed_bytes(rows, columns, item, *packed) if packed else rows * columns * item) + bias * rows * item

    block = linear(3 * width, width) + linear(width, width) + 2 * width * norm
    block += linear((1 + vision.gated) * inner, width) + linear(width, inner)
    merger = linear(spec.hidden_size, merged, vision.merger_bias)
    merger += (len(vision.names.merger) - 2) * linear(merged, merged)
    embeddings = (3 * vision.frames * vision.patch**2 + vision.patch_bias + vision.position_side**2) * width * item
    return (
        embeddings + vision.depth * block + merger + width * norm + len(vision.early_layers) * (merger + merged * norm)
    )


def _tower_peak(spec: ModelSpec, config: EngineConfig, item: int) -> int:
    if (vision := spec.vision) is None:
        return 0
    tokens, width, inner = tower_tokens(vision, config), vision.width, vision.padded_inner
    # Beside the buffers, each patch passes through: its bytes, a merger's rows or its learnt position, its rotation.
    levels = 3 * vision.frames * vision.patch**2
    passing = 3 * levels + (2 + bool(vision.position_side)) * width * item + 8 * width // vision.heads
    if "cuda" not in config.backends:  # the reference ops allocate as they go
        passing += max(8 * levels, 12 * width, (1 + 2 * vision.gated) * inner * item)
    patch = (width + tower_buffer_width(vision)) * item + passing
    features = 3 * (1 + len(vision.early_layers)) * spec.hidden_size * item  # as merged, in order, and still in use
    return tokens * (vision.merge**2 * patch + features) + feature_cache_bytes(spec, config) + PIXEL_CACHE_BYTES
