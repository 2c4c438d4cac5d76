"""Whole models in the driver runtime, on the emulator: its real bindings, kernels and graphs, and no tensor."""

import ctypes
import gc

import pytest

from engine.config import EngineConfig
from engine.device.context import use_device
from engine.errors import OutpostError
from engine.memory.footprint import footprint
from tests import gemma4
from tests.checkpoints import QWEN3_5, write_checkpoint
from tests.engine.runtime.driving import Job, assert_as_close_as_transformers, prompts, run, running
from tests.quantized import write_awq, write_fp8, write_gptq
from tests.vision import ask, picture

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SHAPE |= {"initializer_range": 0.1}
SMALL = {"context_length": 64, "chunked_prefill_size": 40, "max_total_tokens": 80, "max_running_requests": 2}
MODELS = {
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    | {"shared_expert_intermediate_size": 64},
    "qwen3_5_text": QWEN3_5,
    "gemma4_text": gemma4.DECODER,
    "gemma3_text": {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_batched_chunked_reused_and_preempted(emulated_gpu, family, tmp_path):
    exact = write_checkpoint(tmp_path, family, **SHAPE | MODELS[family])
    long, short = prompts(45, 28)
    with running(tmp_path, **emulated_gpu, **SMALL) as core:
        jobs = run(core, *(Job(prompt, max_new_tokens=7, logprobs=5) for prompt in (long, short, long)))
        assert core.runner._graphs._graphs
    assert any(job.request.preemptions for job in jobs) and any(job.request.cached_tokens for job in jobs)
    assert_as_close_as_transformers(exact, jobs)


@pytest.mark.parametrize("write", [write_awq, lambda *given: write_gptq(*given, desc_act=True), write_fp8])
def test_quantised_checkpoints_score_as_on_the_reference_ops(emulated_gpu, write, tmp_path):
    write(tmp_path, write_checkpoint(tmp_path, "qwen2", **SHAPE))
    scores = []
    for settings in (emulated_gpu, {"dtype": "bfloat16"}):
        with running(tmp_path, **settings, **SMALL) as core:
            (job,) = run(core, Job(*prompts(20), max_new_tokens=0, prompt_logprobs_from=1))
        scores.append([entry.logprob for entry in job.request.prompt_logprobs])
    assert scores[0] == pytest.approx(scores[1], abs=0.06)


class OnlyOdd:
    def mask(self):
        return b"\xaa" * 40

    def advance(self, token):
        pass


def test_biases_masks_and_drafts_leave_the_reported_logprobs_the_models_own(emulated_gpu, tmp_path):
    exact = write_checkpoint(tmp_path, **SHAPE)
    with running(tmp_path, **emulated_gpu, **SMALL, speculative_num_draft_tokens=3) as core:
        biased, masked = run(core, Job([7] * 9, logit_bias={7: 50}), Job([5, 6], OnlyOdd(), max_new_tokens=5))
    assert biased.tokens == [7] * 12 and len(biased.outputs) < 10
    assert all(token % 2 for token in masked.tokens)
    assert_as_close_as_transformers(exact, [biased, masked])


@pytest.mark.parametrize(
    "settings", [{}, {"quantization": "int4"}, {"quantization": "int4", "output_head": "split"}], ids=str
)
def test_it_allocates_what_was_planned_and_gives_it_back(emulated_gpu, emulated_driver, settings, tmp_path):
    write_checkpoint(tmp_path, "gemma3_text", **SHAPE | MODELS["gemma3_text"])
    allocated = ctypes.CDLL(emulated_driver[0]).emulated_bytes
    gc.collect()
    before = allocated()
    with running(tmp_path, **emulated_gpu, **SMALL, **settings) as core:
        gc.collect()
        held, plan = allocated() - before, footprint(core.spec, core.config)
    planned = plan.weights + plan.kv_per_token * SMALL["max_total_tokens"] + plan.window_kv + plan.buffers
    assert plan.passing == 0 and 0 <= held - planned < 16 << 10  # for alignment
    del core
    gc.collect()
    assert allocated() == before


def test_running_out_of_memory_while_loading_says_so(emulated_gpu, tmp_path):
    write_checkpoint(tmp_path, **SHAPE)
    huge = SMALL | {"chunked_prefill_size": 1 << 27}
    with pytest.raises(OutpostError, match="Memory ran out while loading"), running(tmp_path, **emulated_gpu, **huge):
        pytest.fail("it started")


def test_a_driver_that_is_missing_or_too_old_to_confine_is_named(emulated_gpu, monkeypatch):
    with (
        pytest.raises(OutpostError, match="Leave --sm-count out"),
        use_device(EngineConfig("", **emulated_gpu, sm_count=1)),
    ):
        pytest.fail("it opened")
    monkeypatch.setattr("engine.device.libcuda.LIBRARY", "libnothing.so.1")
    with pytest.raises(OutpostError, match="driver cannot be loaded"), use_device(EngineConfig("", **emulated_gpu)):
        pytest.fail("it opened")


def test_a_long_prefill_is_captured_when_it_first_comes(emulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.memory.steps.LONG_PREFILL_GRAPH_TOKENS", (48,))
    exact = write_checkpoint(tmp_path, "qwen3", **SHAPE)
    first, second = (Job(prompt, max_new_tokens=2, logprobs=5) for prompt in (prompts(45)[0], prompts(40)[0][::-1]))
    with running(tmp_path, **emulated_gpu, **SMALL | {"chunked_prefill_size": 192, "max_total_tokens": 192}) as core:
        graphs = core.runner._graphs
        graphs._prefill.sort()  # The made-up long size lies among the short ones.
        assert graphs._waiting
        run(core, first)
        assert not graphs._waiting
        monkeypatch.setattr(core.runner.decoder, "forward", None)
        run(core, second)
    assert_as_close_as_transformers(exact, [first, second])


def test_graphs_add_a_pictures_early_features_in_its_own_step_alone(tiny, emulated_gpu, monkeypatch):
    model, image = tiny("qwen3_vl"), picture(64, 64)
    with model.start(**emulated_gpu, **SMALL | {"max_pixels": 4096}) as engine:
        monkeypatch.setattr(engine.core.runner.decoder, "forward", None)  # Only graphs are left to run the layers.
        for text, images in ((f"A {model.image}?", [image]), ("And with none?", []), (f"Now {model.image}", [image])):
            model.assert_matches(ask(engine, text, images or None), model.inputs(text, images), tolerance=0.25)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_nan_in_the_prompt_reaches_the_reply(emulated_gpu, tmp_path, kv_cache_dtype):
    model = write_checkpoint(tmp_path, "qwen3", **SHAPE, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[7] = float("nan")
    model.save_pretrained(tmp_path)
    with running(tmp_path, **emulated_gpu, **SMALL, kv_cache_dtype=kv_cache_dtype) as core:
        (sound,) = run(core, Job([5, 6, 5], max_new_tokens=1))
        (spoilt,) = run(core, Job([5, 7, 5], max_new_tokens=1))
        (scored,) = run(core, Job([5, 7, 5], max_new_tokens=0, prompt_logprobs_from=1))
    assert sound.finish.reason == "length" and spoilt.finish.status == scored.finish.status == 500
