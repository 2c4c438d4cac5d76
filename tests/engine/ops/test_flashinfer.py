"""FlashInfer compiles its kernels for each head size and for windows, so the GPU tests keep to heads of 64."""

import numpy as np
import pytest

from engine import selfcheck
from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.ops.flashinfer.table import fullest, page_table
from tests.checkpoints import write_checkpoint
from tests.engine.ops.test_gpu_triton import assert_a_mixed_batch_is_right, replays  # noqa: F401
from tests.engine.runtime.driving import Job, assert_as_close_as_transformers, prompts, run, running
from tests.engine.runtime.test_gpu_engine import WIDE

MODELS = {
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1},
    "gemma3_text": {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]},
}
PAGES = np.arange(100, 112, dtype=np.int32)
# A decode, a chunk of a prompt that holds more pages than it has filled, and padding.
SEQUENCES = np.array([[0, 1, 64, 0], [1, 20, 70, 4], [0, 0, 0, 0]], np.int32)


def test_the_table_has_only_the_pages_that_hold_tokens():
    table = page_table(SEQUENCES, PAGES, None)
    assert [part.tolist() for part in table] == [[0, 1, 21, 21], [0, 4, 9, 9], [*range(100, 109)], [16, 6, 0]]
    assert {part.dtype for part in table} == {np.dtype(np.int32)}


@pytest.mark.parametrize(
    ("window", "pages"),
    [(16, [103, 106, 107, 108]), (19, [102, 103, 106, 107, 108]), (20, [102, 103, 105, 106, 107, 108])],
)
def test_the_table_starts_at_the_first_page_that_a_new_token_sees(window, pages):
    assert page_table(SEQUENCES, PAGES, window).pages.tolist() == pages


def test_a_graph_is_planned_for_all_its_tokens():
    table = fullest(40, 8)
    assert table.query_starts.tolist() == [0, *range(33, 41)] and table.page_starts[1] == 3


@pytest.fixture
def flashinfer(gpu):
    pytest.importorskip("flashinfer")
    return gpu | {"attention_backend": "flashinfer"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_under_graphs_and_without(flashinfer, family, tmp_path, replays):  # noqa: F811
    exact = write_checkpoint(tmp_path, family, **WIDE | MODELS[family])
    settings = {"context_length": 512, "max_total_tokens": 1024, "chunked_prefill_size": 100, "max_running_requests": 8}
    with running(tmp_path, **flashinfer, **settings) as core:
        assert {op: name for op, name in core.backends.items() if name != "cuda"} == {"attention": "flashinfer"}
        assert_a_mixed_batch_is_right(core, exact)
    assert len(set(replays)) > 1


@pytest.mark.gpu
def test_a_short_prompt_whose_graph_is_as_large_as_a_decodes(flashinfer, tmp_path):
    exact = write_checkpoint(tmp_path, "qwen2", **WIDE | MODELS["qwen2"])
    with running(tmp_path, **flashinfer, max_running_requests=8) as core:
        jobs = [run(core, Job(prompt, logprobs=5))[0] for prompt in prompts(3, 8)]
    assert_as_close_as_transformers(exact, jobs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_a_long_prefills_graph_serves_other_prompts_than_its_first(flashinfer, family, tmp_path, replays):  # noqa: F811
    exact = write_checkpoint(tmp_path, family, **WIDE | MODELS[family])
    with running(tmp_path, **flashinfer, context_length=512, chunked_prefill_size=2048) as core:
        first, second, *halves = (Job(prompt, max_new_tokens=1, logprobs=5) for prompt in prompts(300, 320, 150, 140))
        run(core, first)
        assert not replays
        run(core, second)
        assert len(replays) == 1
        run(core, *halves)
    assert_as_close_as_transformers(exact, [first, second, *halves])


@pytest.mark.gpu
def test_selfcheck(flashinfer):
    assert "attention on flashinfer matches the reference" in selfcheck.run(EngineConfig("", **flashinfer))


@pytest.mark.gpu
def test_an_int8_cache_is_refused(flashinfer, tmp_path):
    write_checkpoint(tmp_path, "llama", **WIDE)
    with pytest.raises(OutpostError, match="--kv-cache-dtype"), running(tmp_path, **flashinfer, kv_cache_dtype="int8"):
        pass
