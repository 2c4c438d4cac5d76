"""Proves an install by running it: each selected op, then a small model, against the reference's stored results."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from engine.config import DType, EngineConfig
from engine.device.context import use_device
from engine.device.interface import Device
from engine.device.libcuda import MULTIPROCESSOR_COUNT, LibCuda
from engine.errors import OutpostError
from engine.ops.interface import Ops
from engine.ops.select import select_ops
from engine.selfcheck import decoder_cases, family_cases, loading_cases, logits_cases, tower_cases
from engine.selfcheck.expected import key_of, mismatch, read_expected
from engine.selfcheck.model import HEAD_DIM, ask_small_model
from engine.selfcheck.trial import Result, Trial
from engine.specs.files import CONFIG
from engine.specs.model import read_spec

CASES = (*loading_cases.CASES, *decoder_cases.CASES, *family_cases.CASES, *logits_cases.CASES, *tower_cases.CASES)
"""Each is named for its op. Loading comes first, as other cases pack their weights with it."""
HEAD_DIMS = (64, 128, 256, 512)
SCRATCH_MODEL = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "mlp_only_layers": [0],
    "vocab_size": logits_cases.VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
"""Never loaded. Back ends size their scratch space by a model, and this one gives the cases enough."""
QUESTION_KEY = "the small model's question"
LOGPROB_TOLERANCE = 0.1
FIX = "Build the kernels again with `toolkit build`. If it persists, report it with `toolkit env`."


def run(config: EngineConfig) -> list[str]:
    """Returns what passed, and raises at the first failure. The config's model and sizes are not used."""
    config = replace(config, kv_cache_dtype="auto", speculative_num_draft_tokens=0)
    passed = check_ops(config)
    if config.kernel_pack and config.attention_backend == "auto":  # A pack has kernels for both 16-bit types.
        for dtype in set(get_args(DType)) - {"float32", config.dtype}:
            check_ops(replace(config, dtype=dtype))
    return [*passed, check_model(config)]


def check_ops(config: EngineConfig) -> list[str]:
    # FlashInfer is compiled, and given its workspace, for one size of head.
    head_dims: tuple[int, ...] = HEAD_DIMS
    if "flashinfer" in (config.attention_backend, *config.backends):
        head_dims = (HEAD_DIM,)
    if "cuda" not in config.backends or config.attention_backend == "triton":  # Triton stops short of the widest.
        head_dims = tuple(size for size in head_dims if size < HEAD_DIMS[-1])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(SCRATCH_MODEL | {"head_dim": head_dims[-1]}))
        spec = read_spec(folder)
    config = replace(config, context_length=512, max_total_tokens=512, chunked_prefill_size=256)
    config = replace(config, quantization="int4")
    expected, passed = read_expected(), {}
    with use_device(config) as device:
        selection = select_ops(config, spec)
        for op, result in results(device, selection.ops, config.dtype, _sm_count(config), head_dims):
            if fault := mismatch(result, expected[key_of(op, result)], config.dtype):
                cause = f"The {op} op does not match the reference in {config.dtype} ({result.name}): {fault}."
                raise OutpostError(cause, FIX)
            passed[op] = f"{op} on {selection.backends[op]} matches the reference"
    return list(passed.values())


def results(
    device: Device, ops: Ops, dtype: str, sm_count: int = 1, head_dims: tuple[int, ...] = HEAD_DIMS
) -> Iterator[tuple[str, Result]]:
    for cases in CASES:
        for result in cases(Trial(device, ops, dtype, sm_count, head_dims)):
            yield cases.__name__, result


def check_model(config: EngineConfig) -> str:
    answer = ask_small_model(config)
    comparisons = {
        "after a picture": (answer.question, read_expected()[QUESTION_KEY]),
        "in decoding": (answer.decoded, answer.scored),
    }
    for where, (found, expected) in comparisons.items():
        if not (error := np.abs(found - expected).max()) < LOGPROB_TOLERANCE:
            raise OutpostError(f"A small model's log-probabilities {where} are off by {error:.2g}.", FIX)
    return "a small model reads a JPEG as the reference does, and decodes as it scores"


def _sm_count(config: EngineConfig) -> int:
    if config.device == "cpu":
        return 1
    cuda = LibCuda()
    return config.sm_count or cuda.number("cuDeviceGetAttribute", MULTIPROCESSOR_COUNT, cuda.number("cuCtxGetDevice"))
