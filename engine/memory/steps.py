"""The largest step that an engine runs, and the runner's buffers for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.config import DRAFT_STEP_TOKENS, PAGE_SIZE, EngineConfig
from engine.memory.buffers import Buffers, BufferSpec
from engine.specs.model import ModelSpec

SCORED_ROWS = 16
"""Log-probabilities are computed for this many tokens at a time."""
USUAL_ALTERNATIVES = 20
"""The most that the protocols let a request ask for beside each token."""
GRAPH_SEQUENCES = 8
"""The sequences that a prefill graph has room for."""
PREFILL_GRAPH_TOKENS = (8, 16, 32, 64, 96, 128, 192, 256)
CHECKING_GRAPH_TOKENS = range(2, 9)
"""With speculation, one request's passes have graphs of their exact size. Padding would add up to 3% to a round."""
LONG_PREFILL_GRAPH_TOKENS = (320, 384, 448, *range(512, 2049, 128))
LONG_PREFILL_SHARE = 4
"""A long graph takes a quarter of a step's budget at most. The budget follows the size of the GPU, and a small one
needs longer for such a prefill than its host does, so it would only pay for the padding."""

TOKEN_WORDS, SEQUENCE_WORDS, DRAW_WORDS = 6, 4, 12
"""The int32 words in a row of `Batch.tokens`, in one of `Batch.sequences`, and in a draw of the `sample` op."""
STATE_SAVES = 4
STATE_WORDS = 1 + 2 * STATE_SAVES
"""Those in a row of `Batch.states`."""
PAGE_TABLES = 2
"""One for each pool, at most."""
HOST_STAGES = 2
"""The copy of one step's words may still be queued while the next step is laid out."""


def logit_rows(config: EngineConfig) -> int:
    return max(config.max_running_requests, DRAFT_STEP_TOKENS, SCORED_ROWS)


def staging_words(config: EngineConfig) -> int:
    """The int32 words that describe the largest step."""
    sequences = max(config.max_running_requests, GRAPH_SEQUENCES)
    pages = math.ceil(config.max_request_tokens / PAGE_SIZE)
    table = config.chunked_prefill_size * TOKEN_WORDS + sequences * (SEQUENCE_WORDS + pages)
    draws_and_their_sources = logit_rows(config) * (DRAW_WORDS + 1)
    return PAGE_TABLES * table + sequences * STATE_WORDS + draws_and_their_sources


class GraphSizes(NamedTuple):
    """In tokens."""

    decode: Sequence[int] = ()
    checking: Sequence[int] = ()
    prefill: Sequence[int] = ()
    long_prefill: Sequence[int] = ()


def graph_sizes(config: EngineConfig) -> GraphSizes:
    if config.device == "cpu" or config.disable_cuda_graph:
        return GraphSizes()
    budget = config.chunked_prefill_size
    largest = min(config.cuda_graph_max_bs, config.max_running_requests, budget)
    steps = (1, 2, 4, 8, 12, 16, 24, *range(32, 128, 16), *range(128, largest, 32))
    decode = [*(size for size in steps if size < largest), largest] if largest > 0 else []
    checking = [size for size in CHECKING_GRAPH_TOKENS if size <= budget] if config.speculative_num_draft_tokens else []
    prefill = [size for size in PREFILL_GRAPH_TOKENS if size <= budget]
    long_prefill = [size for size in LONG_PREFILL_GRAPH_TOKENS if LONG_PREFILL_SHARE * size <= budget]
    return GraphSizes(decode, checking, prefill, long_prefill)


def runner_buffers(spec: ModelSpec, config: EngineConfig) -> Buffers:
    rows = logit_rows(config)
    return {
        "logits": BufferSpec((rows, spec.vocab_size), "float32"),
        "sampled_from": BufferSpec((rows, spec.hidden_size), config.dtype),  # the rows of the residual stream
        "unsteered": BufferSpec((rows, spec.vocab_size), "float32"),  # the model's own logits, until they are scored
        "biased": BufferSpec((spec.vocab_size,), "int32"),
        "biases": BufferSpec((spec.vocab_size,), "float32"),
        "allowed": BufferSpec((math.ceil(spec.vocab_size / 8),), "uint8"),
        "sampled": BufferSpec((_samples_and_drafts(config),), "int32", zeroed=True),
        "words": BufferSpec((staging_words(config),), "int32", zeroed=True),
    }


def runner_host_buffers(config: EngineConfig) -> Buffers:
    return {
        "received": BufferSpec((_samples_and_drafts(config),), "int32"),
        "stages": BufferSpec((HOST_STAGES, staging_words(config)), "int32"),
    }


def _samples_and_drafts(config: EngineConfig) -> int:
    return logit_rows(config) + (DRAFT_STEP_TOKENS if config.has_drafter else 0)


def score_buffers(rows: int, alternatives: int) -> Buffers:
    return {
        "tokens": BufferSpec((rows,), "int32"),
        "values": BufferSpec((rows * (1 + alternatives),), "float32"),
        "best": BufferSpec((rows * alternatives,), "int32"),
    }


def scoring_bytes(spec: ModelSpec, config: EngineConfig) -> int:
    """What the reference allocates as it scores: two passes over some rows."""
    return 0 if "cuda" in config.backends else BufferSpec((2 * SCORED_ROWS, spec.vocab_size), "float32").nbytes
