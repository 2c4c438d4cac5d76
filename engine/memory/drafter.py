"""What a drafter allocates beside its decoder."""

import math
from dataclasses import replace

from engine.config import DRAFT_STEP_TOKENS, EngineConfig
from engine.memory.buffers import Buffers, BufferSpec
from engine.memory.steps import HOST_STAGES, staging_words
from engine.specs.drafter import DrafterSpec, EagleSpec

DRAFTING_REQUESTS = DRAFT_STEP_TOKENS // 2
"""The most that have drafts in one step."""


def drafter_config(drafter: DrafterSpec, config: EngineConfig) -> EngineConfig:
    """A whole model's pass takes a step's tokens, and each request's new one too."""
    further = drafter.lead * config.max_running_requests
    return replace(config, model_path=str(drafter.folder), chunked_prefill_size=config.chunked_prefill_size + further)


def head_buffers(drafter: DrafterSpec, config: EngineConfig) -> Buffers:
    if drafter.head is None:
        return {}
    tokens, width, dtype = config.chunked_prefill_size, drafter.decoder.hidden_size, config.dtype
    buffers = {"embedded": BufferSpec((tokens, width), dtype), "joined": BufferSpec((tokens * 2 * width,), dtype)}
    if isinstance(drafter.head, EagleSpec):
        features = len(drafter.head.taps) * drafter.head.tapped_width
        return buffers | {"features": BufferSpec((tokens, features), dtype), "in_order": BufferSpec((tokens,), "int32")}
    return buffers | {"pictures": BufferSpec((tokens, width), dtype)}


def vocabulary_buffers(drafter: DrafterSpec) -> Buffers:
    buffers = {
        "logits": BufferSpec((DRAFTING_REQUESTS, drafter.vocab_size), "float32", zeroed=True),
        "allowed": BufferSpec((math.ceil(drafter.vocab_size / 8),), "uint8"),
    }
    if drafter.has_map:
        buffers["own_logits"] = BufferSpec((DRAFTING_REQUESTS, drafter.drafted_tokens), "float32")
        buffers["token_map"] = BufferSpec((drafter.drafted_tokens,), "int32")
    return buffers


def pass_buffers(drafter: DrafterSpec, config: EngineConfig) -> Buffers:
    return {
        "latest": BufferSpec((DRAFTING_REQUESTS, drafter.decoder.hidden_size), config.dtype),
        "words": BufferSpec((staging_words(config),), "int32", zeroed=True),
    }


def pass_host_buffers(config: EngineConfig) -> Buffers:
    """The layout of each of a step's passes may still be waiting for its copy."""
    stages = HOST_STAGES + config.speculative_num_draft_tokens
    return {"stages": BufferSpec((stages, staging_words(config)), "int32")}
