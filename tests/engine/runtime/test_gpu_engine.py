"""Whole models on our kernels, under graphs and with overlapped steps."""

import pytest
import torch
import transformers

from engine import selfcheck
from engine.config import EngineConfig
from engine.ops.interface import OPS
from tests import gemma4
from tests.checkpoints import QWEN3_5, write_checkpoint
from tests.engine.runtime.driving import Job, assert_as_close_as_transformers, errors, prompts, run, running

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 64, "initializer_range": 0.08}
MODELS = {
    "mistral": {"sliding_window": 37},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 128},
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "qwen3_5_text": QWEN3_5 | {"head_dim": 256},
    "gemma4_text": gemma4.DECODER,
    "gemma3_text": {"head_dim": 256, "sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", MODELS)
def test_batched_chunked_reused_and_preempted(gpu_runtime, family, tmp_path):
    exact = write_checkpoint(tmp_path, family, **WIDE | MODELS[family])
    dtype = "float16" if family == "qwen2" else "bfloat16"
    settings = gpu_runtime | {
        "dtype": dtype,
        "context_length": 512,
        "chunked_prefill_size": 100,
        "max_total_tokens": 640,
    }
    lengths = prompts(290, 1, 17, 70, 33, 5, 6, 7, 8, 9)
    with running(tmp_path, **settings) as core:
        assert set(core.backends.values()) == {"cuda"}
        jobs = run(core, *(Job(prompt, max_new_tokens=40, logprobs=5) for prompt in [lengths[0], *lengths]))
    assert any(job.request.preemptions for job in jobs) and any(job.request.cached_tokens for job in jobs)
    assert_as_close_as_transformers(exact, jobs, dtype, within=1.5)


@pytest.mark.parametrize(
    "settings", [{"quantization": "int4"}, {"quantization": "int8", "kv_cache_dtype": "int8"}], ids=str
)
def test_small_weights_and_speculation_agree_with_the_reference_ops(gpu_runtime, settings, tmp_path):
    write_checkpoint(tmp_path, "qwen3", **WIDE, tie_word_embeddings=True)
    with running(tmp_path, **gpu_runtime, **settings, speculative_num_draft_tokens=5) as core:
        jobs = run(core, Job(prompts(130)[0], max_new_tokens=30), Job([7] * 9, max_new_tokens=30, logit_bias={7: 50}))
    assert len(jobs[1].outputs) < 20
    with running(tmp_path, **gpu_runtime | {"runtime": "torch", "backends": ("reference",)}, **settings) as core:
        scored = run(
            core,
            *(Job(job.prompt + job.tokens, max_new_tokens=0, prompt_logprobs_from=len(job.prompt)) for job in jobs),
        )
    for job, twin in zip(jobs, scored, strict=True):
        assert [entry.logprob for entry in job.logprobs] == pytest.approx(
            [entry.logprob for entry in twin.request.prompt_logprobs], abs=0.12
        )


def test_the_same_inputs_give_the_same_bits_with_and_without_graphs(gpu_runtime, tmp_path):
    write_checkpoint(tmp_path, "llama", **WIDE)
    results = []
    for eager in (False, False, True):
        with running(tmp_path, **gpu_runtime, context_length=512, disable_cuda_graph=eager) as core:
            (job,) = run(core, Job(prompts(256)[0], max_new_tokens=200, temperature=1, top_p=0.9, seed=1))
        results.append(job.logprobs)
    assert results[0] == results[1] == results[2]


def test_real_weights_are_as_close_to_float32_as_transformers_own_bfloat16(gpu_runtime, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    questions = [
        "Explain how a heat pump works.",
        "Write a Python function that merges two sorted lists.",
        "Tell a story. " * 50,
    ]
    texts = [
        tokenizer.apply_chat_template([{"role": "user", "content": each}], add_generation_prompt=True, tokenize=False)
        for each in questions
    ]
    with running(smollm, **gpu_runtime, context_length=512) as core:
        jobs = run(core, *(Job(tokenizer.encode(text), max_new_tokens=100, logprobs=5) for text in texts))
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours, theirs = errors(*models, jobs)
    print(f"mean error of the top five log-probabilities: ours {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= theirs


def test_selfcheck(gpu_runtime):
    assert sum("matches the reference" in line for line in selfcheck.run(EngineConfig("", **gpu_runtime))) == len(OPS)
