"""The size of everything the engine allocates. The engine sizes its buffers from here, so a plan is exact. No torch."""

from dataclasses import dataclass

from engine.config import PAGE_SIZE, EngineConfig
from engine.models.spec import ModelSpec
from engine.scheduling.scheduler import DRAFT_STEP_TOKENS

SLAB_ELEMENTS = 1 << 21
"""Weights are loaded, and unpacked by the reference ops, this many at a time."""
UNPACKED_ELEMENTS = 24 << 20
"""Packed weights go to cuBLAS this many at a time: enough for full speed, and no second copy of the model."""
SCORED_ROWS = 16
"""Log-probabilities are computed for this many tokens at a time."""
SAMPLE_PARTS = 64
"""The most blocks that share one row of logits."""
ATTENTION_PARTS = 512
"""The most blocks in a decode attention launch whose sequences are split."""
GRAPH_SEQUENCES = 8
"""The sequences that a prefill graph has room for."""
GRAPH_BYTES_PER_LAYER = 64 << 10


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


@dataclass(frozen=True)
class Scratch:
    """The CUDA back end's buffers, in elements."""

    normed: int
    wide: int
    unpacked: int
    attention: int
    sample: int
    counters: int


def slab_rows(columns: int) -> int:
    return max(SLAB_ELEMENTS // columns // 32, 1) * 32


def packing(config: EngineConfig, columns: int, table: bool = False) -> tuple[int, int] | None:
    """The bits and group size that a matrix is quantised to on load, if any.

    The embedding and the head (`table`) stay at 8 bits: at 4 they lose more quality than all the layers' bytes buy.
    """
    if config.quantization == "none" or columns % 64:
        return None
    return (4, 32) if config.quantization == "int4" and not table else (8, 64)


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
    return Scratch(
        normed=max(tokens * width, DRAFT_STEP_TOKENS * inner),
        wide=tokens * 2 * inner,
        unpacked=min(largest, UNPACKED_ELEMENTS) if config.quantization != "none" else 0,
        attention=ATTENTION_PARTS * (spec.heads // spec.kv_heads) * (spec.head_dim + 4),
        sample=logit_rows(config) * SAMPLE_PARTS * 4,
        counters=max(ATTENTION_PARTS, logit_rows(config)),
    )


def footprint(spec: ModelSpec, config: EngineConfig) -> Footprint:
    item = 4 if config.dtype == "float32" else 2
    width, inner, attended = spec.hidden_size, spec.intermediate_size, spec.heads * spec.head_dim

    def matrix(rows: int, columns: int, bias: bool = False, table: bool = False) -> int:
        size = rows * columns * item
        if packed := packing(config, columns, table):
            bits, group = packed
            size = -(-rows // 16) * 2 * (columns * bits + columns // group * (8 * item + bits))
        return size + bias * rows * item

    layer = (
        matrix(spec.qkv_size, width, spec.qkv_bias)
        + matrix(width, attended, spec.output_bias)
        + matrix(2 * inner, width, spec.mlp_bias)
        + matrix(width, inner, spec.mlp_bias)
        + 2 * (width + spec.qk_norm * spec.head_dim) * item
    )
    table = matrix(spec.vocab_size, width, table=True)
    read = spec.layers * layer + width * item + table
    return Footprint(
        weights=read + (not spec.tied_head) * table,
        kv_per_token=2 * spec.layers * spec.kv_heads * spec.head_dim * item + 4,  # and the token's id
        activations=_activations(spec, config, item),
        graphs=sum(map(len, graph_sizes(config))) * spec.layers * GRAPH_BYTES_PER_LAYER,
        loading=SLAB_ELEMENTS * 4 * (3 if config.quantization == "none" else 6),
        read_per_token=read,
    )


def _activations(spec: ModelSpec, config: EngineConfig, item: int) -> int:
    tokens, inner, rows = config.chunked_prefill_size, spec.intermediate_size, logit_rows(config)
    per_token = (spec.hidden_size + spec.qkv_size + spec.heads * spec.head_dim + inner) * item + spec.head_dim * 4
    total = tokens * per_token + 3 * 4 * staging_words(config)
    total += (2 * rows + 2 * SCORED_ROWS) * spec.vocab_size * 4  # the logits, a copy to score, and their scores
    if "cuda" in config.backends:
        sizes = scratch(spec, config)
        return total + (sizes.normed + sizes.wide + sizes.unpacked) * item + (sizes.attention + sizes.sample) * 4
    # The reference ops allocate as they go: the largest of a gated product, attention and the head.
    context = config.max_request_tokens
    gated = tokens * (3 * inner * item + 3 * spec.hidden_size * 4)
    attention = context * (2 * spec.kv_heads * spec.head_dim * item + tokens * (1 + item)) + tokens * spec.qkv_size * 16
    unpacking = (config.quantization != "none") * SLAB_ELEMENTS * (3 + item)
    return total + max(gated, attention, rows * spec.vocab_size * item) + unpacking
