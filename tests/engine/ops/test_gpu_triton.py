"""The Triton back end on a GPU. Each new shape of head compiles its kernels, so there are few of those."""

import pytest
import torch

from engine.config import EngineConfig
from engine.device.context import use_device
from tests.checkpoints import write_checkpoint
from tests.engine.ops.triton_cases import TritonCases
from tests.engine.ops.triton_hosts import comparison
from tests.engine.runtime.driving import Job, assert_as_close_as_transformers, prompts, run, running
from tests.engine.runtime.test_gpu_engine import WIDE

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_triton():
    pytest.importorskip("triton")


@pytest.fixture
def compare():
    with use_device(EngineConfig("", device="cuda")):
        yield comparison("bfloat16", torch.cuda.get_device_properties(0).multi_processor_count, device="cuda")


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    return graphs


def assert_a_mixed_batch_is_right(core, exact):
    first, *others = prompts(290, 1, 17, 70, 33, 5, 6)
    jobs = run(core, *(Job(prompt, max_new_tokens=30, logprobs=5) for prompt in [first, first, *others]))
    assert_as_close_as_transformers(exact, jobs, core.config.dtype, within=1.5)


class TestOnGpu(TritonCases):
    def test_attention_at_full_size(self, compare):
        compare.attention([(1, 9000), (1, 4097)], 6, 2, 128, None, "norm")
        compare.attention([(1, 40 + 3 * index) for index in range(256)] + [(700, 1500)], 6, 2, 128, None, "norm")

    def test_varlen_attention_at_full_size(self, compare):
        compare.varlen_attention([3001, 64, 700], 2, 72)


def test_the_flag_moves_attention_alone_and_keeps_the_graphs(gpu, tmp_path, replays):
    layers = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
    exact = write_checkpoint(tmp_path, "gemma3_text", **WIDE | layers)
    settings = {"context_length": 512, "max_total_tokens": 1024, "chunked_prefill_size": 100, "max_running_requests": 8}
    with running(tmp_path, **gpu, **settings, attention_backend="triton") as core:
        assert {op: name for op, name in core.backends.items() if name != "cuda"} == {"attention": "triton"}
        assert_a_mixed_batch_is_right(core, exact)
    assert len(set(replays)) > 1


def test_with_no_pack_triton_and_the_reference_ops_serve_under_graphs(tmp_path, replays):
    exact = write_checkpoint(tmp_path, "qwen2", **WIDE | {"head_dim": 48})
    settings = {"device": "cuda", "dtype": "float16", "backends": ("triton", "reference"), "context_length": 512}
    with running(tmp_path, **settings) as core:
        assert (core.backends["attention"], core.backends["linear"]) == ("triton", "reference")
        assert_a_mixed_batch_is_right(core, exact)
    assert len(set(replays)) > 1

    results = []
    for eager in (False, True):  # Packed weights are unpacked inside the graph.
        with running(tmp_path, **settings, quantization="int4", disable_cuda_graph=eager) as core:
            results.append(run(core, Job(prompts(64)[0], max_new_tokens=20))[0].tokens)
    assert results[0] == results[1] and len(results[0]) == 20
