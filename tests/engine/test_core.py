"""Sampling, speculation and failure, through the engine thread."""

from collections import Counter

import pytest
import torch
import transformers
from transformers import generation

from engine import selfcheck
from engine.config import EngineConfig
from engine.errors import OutpostError, RequestError
from engine.memory.footprint import footprint
from engine.models.decoder import NativeDecoder
from engine.ops import sampling
from engine.ops.reference import ReferenceOps
from engine.ops.reference.logits import draw
from engine.scheduling.request import Request, SamplingParams
from tests.checkpoints import logprobs_after_each, write_checkpoint
from tests.engine.runtime.driving import Job, assert_matches, expected_logprobs, prompts, run, running

MIXED = [
    {"temperature": 0},
    {"temperature": 1.5, "seed": 1},
    {"temperature": 1.5, "seed": 2},
    {"temperature": 1, "seed": 3, "top_k": 5, "top_p": 0.9, "presence_penalty": 1},
    {"temperature": 2, "seed": 4, "min_p": 0.2, "frequency_penalty": 0.5, "logit_bias": {9: 4}},
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_checkpoint(folder)


def test_a_seeded_request_gets_the_same_tokens_in_any_company(checkpoint):
    folder, model = checkpoint
    (prompt,) = prompts(20)
    with running(folder, overlap=False) as core:
        alone = [run(core, Job(prompt, max_new_tokens=30, **params))[0] for params in MIXED]
    with running(folder, chunked_prefill_size=9, max_total_tokens=112) as core:
        together = run(core, *(Job(prompt, max_new_tokens=30, **params) for params in MIXED))
    assert any(job.request.preemptions for job in together)
    assert [job.tokens for job in together] == [job.tokens for job in alone]
    assert len({tuple(job.tokens) for job in alone}) == len(MIXED)
    for job in together:  # log-probabilities are the model's own, whatever the settings
        expected = expected_logprobs(model, job)[range(30), job.tokens]
        assert [entry.logprob for entry in job.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)


def test_penalties(checkpoint):
    folder, model = checkpoint
    (prompt,) = prompts(60)
    with running(folder) as core:
        repeated, counted = run(
            core,
            Job(prompt, max_new_tokens=40, repetition_penalty=1.6),
            Job(prompt, max_new_tokens=40, frequency_penalty=-0.3, presence_penalty=-1.5),
        )
    plain = generation.GenerationConfig(max_new_tokens=40, repetition_penalty=1.6, eos_token_id=[], pad_token_id=0)
    assert repeated.tokens == model.generate(torch.tensor([prompt]), plain)[0, 60:].tolist()
    for index, scores in enumerate(expected_logprobs(model, counted)):
        counts = torch.tensor(counted.tokens[:index], dtype=torch.int64).bincount(minlength=len(scores))
        assert counted.tokens[index] == (scores + 0.3 * counts + 1.5 * (counts > 0)).argmax()


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8, "min_p": 0.1}], ids=str
)
def test_draws_follow_transformers_distribution(filters):
    logits = torch.tensor([[2.0, 1.7, 1.1, 0.9, 0.2, 0.1, -0.3, -1, -1.2, -4]])
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = logits / 1.4
    for name, value in filters.items():
        scores = warpers[name](value)(None, scores)
    request, counts, draws = Request("", [0], SamplingParams(temperature=1.4, **filters), print), Counter(), 3000
    for request.seed, length in ((seed, length) for seed in range(60) for length in range(50)):
        counts[draw(logits[0], sampling.Row(*sampling.ROW.unpack(sampling.pack_row(request, 0, length))))] += 1
    for token, share in enumerate(scores.softmax(-1)[0].tolist()):
        assert abs(counts[token] - draws * share) <= 4 * (draws * share * (1 - share)) ** 0.5


def test_stop_tokens_and_the_least_length(checkpoint):
    with running(checkpoint[0]) as core:
        eager = {"logit_bias": {7: 100}, "stop_token_ids": frozenset([7])}
        at_once, later, none = run(
            core, Job([5], **eager), Job([5], min_new_tokens=3, **eager), Job([5], max_new_tokens=0)
        )
    assert (at_once.tokens, at_once.finish.reason, at_once.finish.matched) == ([7], "stop", 7)
    assert later.tokens.index(7) == 3 and len(later.tokens) == 4
    assert (none.tokens, none.finish.reason) == ([], "length")


def test_a_constraint_sees_each_token_before_the_next_is_drawn(checkpoint):
    class Counting:
        allowed = 11

        def mask(self):
            return (1 << self.allowed).to_bytes(40, "little")

        def advance(self, token):
            self.allowed = token + 3

    with running(checkpoint[0]) as core:
        bound, free = run(core, Job([5], Counting(), max_new_tokens=5, temperature=1), Job([5]))
    assert bound.tokens == [11, 14, 17, 20, 23]
    assert_matches(checkpoint[1], free)


@pytest.mark.slow
def test_speculation_saves_steps_and_changes_no_token(smollm):
    passage = "The quick brown fox jumps over the lazy dog near the old river bank at dawn. "
    prompt = transformers.AutoTokenizer.from_pretrained(smollm).encode(passage * 2 + "The quick")
    results = []
    for drafts in (0, 6):
        with running(smollm, speculative_num_draft_tokens=drafts) as core:
            sampled = {"temperature": 0.9, "seed": 5, "repetition_penalty": 1.02}
            results.append(run(core, Job(prompt, max_new_tokens=24), Job(prompt, max_new_tokens=24, **sampled)))
    for plain, speculated in zip(*results, strict=True):
        assert speculated.tokens == plain.tokens
        assert [entry.logprob for entry in speculated.logprobs] == pytest.approx(
            [entry.logprob for entry in plain.logprobs], abs=2e-4
        )
    assert len(results[1][0].outputs) < 12


def test_an_int8_cache_is_smaller_and_close(checkpoint):
    folder, model = checkpoint
    with running(folder, kv_cache_dtype="int8") as core:
        (job,) = run(core, Job(prompts(50)[0]))
        assert footprint(core.spec, core.config).kv_per_token == 2 * 2 * 2 * (16 + 4) + 4
    expected = logprobs_after_each(model, job.prompt + job.tokens)[range(49, 61), job.tokens]
    assert 1e-4 < (torch.tensor([entry.logprob for entry in job.logprobs]) - expected).abs().max() < 0.15


def test_an_aborted_request_frees_its_pages(checkpoint):
    with running(checkpoint[0], max_running_requests=1) as core:
        first, queued = Job([5] * 20, max_new_tokens=230), Job([6])
        first.request.deliver = lambda output: (
            first.deliver(output),
            core.abort(queued.request),
            core.abort(first.request),
        )
        run(core, first, queued)
        assert first.finish.reason == queued.finish.reason == "abort" and not queued.tokens
        assert core.flush_cache()
        assert set(vars(core.stats()).values()) == {0}


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED")]
)
def test_running_out_of_memory_fails_the_request_and_not_the_engine(checkpoint, monkeypatch, error):
    (prompt,) = prompts(40)
    with running(checkpoint[0]) as core:
        with monkeypatch.context() as patch:
            patch.setattr(NativeDecoder, "forward", lambda *_, **__: throw(error))
            (failed,) = run(core, Job(prompt))
        (after,) = run(core, Job(prompt))
    assert failed.finish.status == 503 and "Memory ran out" in failed.finish.message
    assert after.request.cached_tokens == 0
    assert_matches(checkpoint[1], after)


def test_any_other_failure_ends_every_request_and_the_engine(checkpoint, monkeypatch):
    with running(checkpoint[0], max_running_requests=1) as core:
        monkeypatch.setattr(NativeDecoder, "forward", lambda *_, **__: throw(RuntimeError("illegal address")))
        jobs = run(core, Job([5]), Job([6]))
        assert all(job.finish.status == 500 and "illegal address" in job.finish.message for job in jobs)
        assert isinstance(core.failure, RuntimeError)
        with pytest.raises(RequestError, match="stopped"):
            core.submit(Job([5]).request)


def test_a_back_end_that_cannot_load_is_announced_with_its_cause(checkpoint, caplog):
    with running(checkpoint[0], backends=("cuda", "reference")) as core:
        assert set(core.backends.values()) == {"reference"}
    assert "No GPU is in use" in caplog.text
    with (
        pytest.raises(OutpostError, match=r"(?s)No back end can run.*No GPU is in use") as raised,
        running(checkpoint[0], backends=("cuda",)),
    ):
        pytest.fail("it started")
    assert "toolkit env" in raised.value.fix and "toolkit env" not in raised.value.cause


def test_selfcheck_passes_and_notices_a_cache_that_forgets(monkeypatch):
    assert "small model" in selfcheck.run(EngineConfig(""))[-1]
    attention = ReferenceOps.attention

    def forgetful(self, qkv, rotation, layer, batch, out):
        if batch.decodes == len(qkv):
            layer.values.zero_()
        attention(self, qkv, rotation, layer, batch, out)

    monkeypatch.setattr(ReferenceOps, "attention", forgetful)
    with pytest.raises(OutpostError, match="off by"):
        selfcheck.run(EngineConfig(""))


def throw(error):
    raise error
