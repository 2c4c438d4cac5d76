"""Drafters on the kernels and under graphs: on the emulated driver, and on a GPU in each runtime."""

import ctypes
import gc

import numpy as np
import pytest

from engine.memory.footprint import footprint
from engine.runtime.graphs import Graphs
from tests.drafters import write_pair
from tests.engine.device.test_driver_runtime import SHAPE
from tests.engine.runtime.driving import Job, assert_as_close_as_transformers, prompts, run, running

ALGORITHMS = ["STANDALONE", "NEXTN", "EAGLE3"]
SMALL = {"context_length": 64, "chunked_prefill_size": 16, "max_total_tokens": 80, "max_running_requests": 2}


def jobs(tokens):
    return [Job(prompt, max_new_tokens=tokens, logprobs=2) for prompt in prompts(13, 3)]


def assert_drafts_as_on_the_cpu(folder, settings, draft_logits):
    """Of the first round. Logits are about 3 in size."""
    found = np.concatenate(draft_logits[:3])
    draft_logits.clear()
    with running(folder, **settings, **SMALL) as core:
        run(core, *jobs(5))
    np.testing.assert_allclose(found, np.concatenate(draft_logits[:3]), atol=0.3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_on_the_emulator(emulated_gpu, emulated_driver, algorithm, tmp_path, draft_logits, rounds, never_backing_off):
    exact, settings = write_pair(tmp_path, algorithm, **SHAPE)
    settings |= {"speculative_draft_vocab_size": 300}
    allocated = ctypes.CDLL(emulated_driver[0]).emulated_bytes
    gc.collect()
    before = allocated()
    with running(tmp_path, **emulated_gpu, **settings, **SMALL) as core:
        done = run(core, *jobs(6))
        gc.collect()
        held, plan = allocated() - before, footprint(core.spec, core.config)
        assert core.runner._drafting._graphs._graphs
    planned = plan.weights + plan.kv_per_token * SMALL["max_total_tokens"] + plan.states + plan.buffers
    assert 0 <= held - planned < 24 << 10  # for alignment
    assert any(accepted for _, accepted in rounds)
    assert_as_close_as_transformers(exact, done)
    assert_drafts_as_on_the_cpu(tmp_path, settings, draft_logits)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "NEXTN"])
def test_one_requests_rounds_replay_graphs_with_no_padding(
    emulated_gpu, algorithm, tmp_path, rounds, never_backing_off, monkeypatch
):
    _, settings = write_pair(tmp_path, algorithm, **SHAPE)
    plain, drafted = (Job(prompts(3)[0], max_new_tokens=8) for _ in range(2))
    with running(tmp_path, **emulated_gpu, **SMALL) as core:
        run(core, plain)
    padding, pad = [], Graphs.pad

    def noted(graphs, shape):
        padded = pad(graphs, shape)
        padding.append((padded.tokens - shape.tokens, padded.sequences - 1, padded in graphs._graphs))
        return padded

    monkeypatch.setattr(Graphs, "pad", noted)
    with running(tmp_path, **emulated_gpu, **settings, **SMALL) as core:
        run(core, drafted)
    assert rounds and set(padding) == {(0, 0, True)}
    assert drafted.request.tokens == plain.request.tokens


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_on_a_gpu(gpu_runtime, algorithm, tmp_path, draft_logits, rounds, never_backing_off):
    exact, settings = write_pair(tmp_path, algorithm, **SHAPE)
    with running(tmp_path, **gpu_runtime, **settings, **SMALL | {"max_total_tokens": 64}) as core:  # one request's
        done = run(core, *jobs(45))
    assert any(accepted for _, accepted in rounds) and any(job.request.preemptions for job in done)
    assert_as_close_as_transformers(exact, done)
    assert_drafts_as_on_the_cpu(tmp_path, settings, draft_logits)
