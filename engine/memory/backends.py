"""What the back ends need beside the model's own buffers."""

from dataclasses import dataclass

from engine.config import DRAFT_STEP_TOKENS, EngineConfig
from engine.memory.buffers import ITEM_BYTES, Buffers, BufferSpec, total_bytes
from engine.memory.packing import SLAB_ELEMENTS, packs
from engine.memory.steps import GRAPH_SEQUENCES, PAGE_TABLES, graph_sizes, logit_rows, staging_words
from engine.memory.tower import tower_scratch
from engine.specs.layers import DeltaSpec
from engine.specs.model import ModelSpec
from engine.specs.speech import HEAD_DIM as WHISPER_HEAD_DIM

UNPACKED_ELEMENTS = 24 << 20
"""Packed weights go to cuBLAS this many at a time: enough for full speed, and no second copy of the model."""
REQUEST_PARTIALS, FEWEST_PARTIALS, MOST_PARTIALS = 64 << 10, 1 << 20, 9 << 19
"""A product that would not fill the GPU splits its columns between blocks. Room for their sums follows the batch."""
ROUNDED_BYTES, ROUNDED_ROWS = 4 << 20, 1 << 16
"""For int8 arithmetic: so much of an input at a time, and a scale for each of so many rows of weights."""
SAMPLE_PARTS = 64
"""The most blocks that share one row of logits."""
ATTENTION_PARTS = 256
"""The most blocks in a decode attention launch whose sequences are split."""
PARTIAL_EXTRA = 4
"""Such a block's result for a head also has its top score and its sum, padded to 16 bytes."""

FLASHINFER_GROUP = 16
"""The most query heads for each KV head that FlashInfer is given."""
FLASHINFER_TILE_ROWS, FLASHINFER_DECODE_ROWS = 128, 16
FLASHINFER_BUFFER_BYTES = 24 << 20
"""What its wrappers allocate for themselves."""
MOST_SMS = 192

FLOAT = ITEM_BYTES["float32"]


@dataclass(frozen=True)
class Scratch:
    """The sizes of the CUDA back end's buffers, in elements."""

    normed: int = 0
    partials: int = 0
    rounded: int = 0
    """Without it there is no int8 arithmetic."""
    wide: int | None = None
    """This and `unpacked` are for cuBLAS, which is not used without it."""
    unpacked: int = 0
    attention: int = 0
    logit_rows: int = 0
    choices: int = 0
    expert_results: int = 0

    def buffers(self, dtype: str) -> Buffers:
        for_cublas = {}
        if self.wide is not None:
            for_cublas = {"wide": BufferSpec((self.wide,), dtype), "unpacked": BufferSpec((self.unpacked,), dtype)}
        for_int8 = {
            "rounded": BufferSpec((self.rounded,), "uint8"),
            "row_scales": BufferSpec((ROUNDED_ROWS,), "float32"),
        }
        return {
            **(for_int8 if self.rounded else {}),
            **for_cublas,
            "normed": BufferSpec((self.normed,), dtype),
            "product_partials": BufferSpec((self.partials,), "float32"),
            "attention_parts": BufferSpec((self.attention,), "float32"),
            "attention_counters": BufferSpec((ATTENTION_PARTS,), "int32", zeroed=True),
            "sample_parts": BufferSpec((self.logit_rows, SAMPLE_PARTS, 4), "float32"),
            "sample_counters": BufferSpec((self.logit_rows,), "int32", zeroed=True),
            "expert_results": BufferSpec((self.expert_results,), dtype),
            "chosen_experts": BufferSpec((self.choices,), "int32"),
            "choice_weights": BufferSpec((self.choices,), "float32"),
            "grouped_choices": BufferSpec((self.choices,), "int32"),
            "groups": BufferSpec((self.choices, 3), "int32"),
            "route_counter": BufferSpec((1,), "int32", zeroed=True),
        }


def scratch(spec: ModelSpec, config: EngineConfig) -> Scratch:
    if spec.hosted:  # which only embeds and samples here
        return Scratch(logit_rows=logit_rows(config))
    tokens, width, inner = config.chunked_prefill_size, spec.hidden_size, _widest_mlp(spec)
    tower = tower_scratch(spec, config)
    normed = max(tokens * width, DRAFT_STEP_TOKENS * inner, tower.normed)
    if spec.scheme and any(form.act_order for form in spec.scheme.formats):  # Inputs are copied into the stored order.
        normed = max([normed, *(tokens * each.fan * each.inner for each in spec.mixtures)])
    largest_matrix = max(
        width * 2 * inner, tower.largest_matrix, *(width * layer.mixer.projected_size for layer in spec.layers)
    )
    partials = max((each.group * (each.head_dim + PARTIAL_EXTRA) for each in spec.attentions), default=0)
    if spec.speech:
        partials = WHISPER_HEAD_DIM + PARTIAL_EXTRA
    has_cublas = config.runtime == "torch"
    return Scratch(
        normed=normed,
        partials=min(max(config.max_running_requests * REQUEST_PARTIALS, FEWEST_PARTIALS), MOST_PARTIALS),
        rounded=ROUNDED_BYTES if packs(spec, config) and not config.disable_int8_arithmetic else 0,
        wide=max(tokens * 2 * inner, tower.wide) if has_cublas else None,
        unpacked=min(largest_matrix, UNPACKED_ELEMENTS) if has_cublas and packs(spec, config) else 0,
        attention=ATTENTION_PARTS * partials,
        logit_rows=logit_rows(config),
        choices=tokens * max((each.fan for each in spec.mixtures), default=0),
        expert_results=tokens * max((each.fan * (each.inner + width) for each in spec.mixtures), default=0),
    )


def flashinfer_workspace(spec: ModelSpec, config: EngineConfig) -> int:
    """In bytes. FlashInfer keeps float32 results for every head and every row of every tile that it splits."""
    decodes, *prefills = (max(sizes, default=0) for sizes in graph_sizes(config))
    sizes = [0]
    for attention in spec.attentions:
        rows = max(
            2 * MOST_SMS // attention.kv_heads * FLASHINFER_TILE_ROWS,
            decodes * (attention.group + FLASHINFER_DECODE_ROWS),
            max(prefills) * attention.group + GRAPH_SEQUENCES * FLASHINFER_TILE_ROWS,
        )
        sizes.append(attention.heads * rows * (attention.head_dim + 1) * FLOAT)
    return max(sizes)


def backend_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """Allocated once."""
    backends, sizes, total = {config.attention_backend, *config.backends}, scratch(spec, config), 0
    if "cuda" in backends:
        total += total_bytes(sizes.buffers(config.dtype))
    if "triton" in backends:
        total += sizes.attention * FLOAT
    if "flashinfer" in backends:
        pages = BufferSpec((PAGE_TABLES, staging_words(config)), "int32").nbytes
        total += flashinfer_workspace(spec, config) + FLASHINFER_BUFFER_BYTES + pages
    return total


def reference_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """A bound on what the reference ops allocate as they go: the largest of attention, a gated product and the head."""
    tokens, context, item = config.chunked_prefill_size, config.max_request_tokens, ITEM_BYTES[config.dtype]
    keys_and_values = context * 2 * max((each.key_size for each in spec.attentions), default=0) * item
    mask = context * tokens * (1 + item)  # as booleans, and as numbers
    rotating = tokens * max((each.qkv_size for each in spec.attentions), default=0) * 4 * FLOAT
    attention = keys_and_values + mask + rotating
    recurring = max((_recurring_bytes(each, tokens) for each in spec.recurrent), default=0)
    if "cuda" in config.backends:
        return attention if config.attention_backend == "reference" else 0
    gated = tokens * 3 * (_widest_mlp(spec) * item + spec.hidden_size * FLOAT)
    head = logit_rows(config) * spec.vocab_size * item
    unpacking = SLAB_ELEMENTS * (3 + item) if packs(spec, config) else 0  # three copies of the codes, and the weights
    return max(attention, recurring, gated, head) + unpacking


def _recurring_bytes(delta: DeltaSpec, tokens: int) -> int:
    """The reference has a copy of a state, and up to six of each value head's queries, keys and values."""
    inputs = (tokens + delta.taps) * (2 * delta.key_size + delta.value_size)
    return delta.value_heads * (6 * inputs + delta.key_size * delta.value_size) * FLOAT


def _widest_mlp(spec: ModelSpec) -> int:
    return max((mlp.inner for mlp in spec.mlps), default=0)
