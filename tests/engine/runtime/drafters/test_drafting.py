"""No drafter changes a reply, through all that the scheduler does to a request, and good drafts hold."""

import shutil

import numpy as np
import pytest
import torch

from engine.api import Engine, EngineConfig
from engine.scheduling.drafts import STEPS_BETWEEN_TRIES
from tests import gemma4
from tests.checkpoints import write_checkpoint
from tests.drafters import add_mtp, drafting, write_eagle, write_pair
from tests.engine.runtime.driving import Job, assert_matches, prompts, run, running
from tests.vision import TEXT, picture

ALGORITHMS = ("STANDALONE", "NEXTN", "EAGLE3")
CRAMPED = {"chunked_prefill_size": 13, "max_total_tokens": 96, "max_running_requests": 3}


@pytest.fixture(scope="module", params=ALGORITHMS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return folder, *write_pair(folder, request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, write_checkpoint(folder)


def held(rounds):
    return {accepted for _, accepted in rounds}


@pytest.mark.parametrize("overlap", [False, True])
def test_greedy_alone_batched_and_from_a_cached_prefix(pair, overlap, rounds, never_backing_off):
    folder, model, settings = pair
    long, other, short = prompts(45, 15, 1)
    with running(folder, overlap, **settings) as core:
        (alone,) = run(core, Job(long, max_new_tokens=30))
        scored = Job(other, max_new_tokens=0, prompt_logprobs_from=1)
        batch = run(core, Job(long + alone.tokens + other), Job(other), Job(short, max_new_tokens=25), scored)
    assert batch[0].request.cached_tokens >= 32 and len(scored.request.prompt_logprobs) == 14
    assert len(held(rounds)) >= 3
    for job in (alone, *batch[:3]):
        assert_matches(model, job)


def test_greedy_chunked_and_preempted(pair, rounds, never_backing_off):
    folder, model, settings = pair
    with running(folder, **settings, **CRAMPED) as core:
        jobs = run(core, *(Job(prompt, max_new_tokens=24) for prompt in prompts(30, 29, 15)))
        assert core.stats().used_kv_tokens == 0
    assert any(job.request.preemptions for job in jobs) and len(held(rounds)) >= 3
    for job in jobs:
        assert_matches(model, job)


def test_each_seed_samples_what_it_would_have(pair, rounds, never_backing_off):
    folder, _, settings = pair
    ways = [
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"temperature": 0.5, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
        {"temperature": 1, "logit_bias": {7: 6.0}, "stop_token_ids": frozenset([7]), "min_new_tokens": 9},
    ]
    replies = []
    for each in ({}, settings):
        with running(folder, **each) as core:
            jobs = run(core, *(Job([5, 6], max_new_tokens=24, seed=seed, **way) for seed, way in enumerate(ways)))
        replies.append([job.tokens for job in jobs])
    assert replies[0] == replies[1] and len(set(replies[0][0])) > 8
    assert replies[0][-1].index(7) >= 9 and len(held(rounds)) >= 3


def test_later_rounds_draft_what_a_new_request_would(pair, draft_logits, rounds, never_backing_off):
    """So the drafter's cache and its latest row are right, however many drafts have held."""
    folder, _, settings = pair
    (prompt,), sampled = prompts(11), {"temperature": 1, "seed": 3}
    with running(folder, **settings, disable_radix_cache=True) as core:
        (job,) = run(core, Job(prompt, max_new_tokens=60, **sampled))
        whole, logits = [accepted for drafted, accepted in rounds if drafted == 3], np.concatenate(draft_logits)
        assert len(set(whole[:-1])) >= 3
        for accepted in set(whole[:-1]):
            after = whole.index(accepted) + 1
            draft_logits.clear()
            run(core, Job(prompt + job.tokens[: sum(whole[:after]) + after], max_new_tokens=5, **sampled))
            np.testing.assert_allclose(np.concatenate(draft_logits[:3]), logits[3 * after :][:3], atol=2e-4)


def test_a_drafter_that_is_its_model_is_always_right(llama, rounds):
    folder, model = llama
    sampled = {"temperature": 1.3, "top_p": 0.9, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    with running(folder, **drafting("STANDALONE", folder), **CRAMPED) as core:
        (alone,) = run(core, Job(*prompts(14), max_new_tokens=41))
        again = Job(alone.prompt + alone.tokens[:20], max_new_tokens=22)
        jobs = run(core, again, *(Job(prompt, max_new_tokens=30, **sampled) for prompt in prompts(29, 15, seed=1)))
        # The drafter is a token ahead, which these have no page for.
        run(core, Job(*prompts(96), max_new_tokens=0), Job(*prompts(90), max_new_tokens=6))
    assert [len(output.tokens) for output in alone.outputs] == [1] + [4] * 10
    assert again.request.cached_tokens == 32 and any(job.request.preemptions for job in jobs)
    assert all(drafted == accepted for drafted, accepted in rounds)
    assert_matches(model, alone)


def test_it_backs_off_when_drafts_miss_and_as_the_batch_grows(llama, tmp_path, rounds):
    folder, model = llama
    write_checkpoint(tmp_path, "qwen3", vocab_size=316, tie_word_embeddings=True)
    with running(folder, **drafting("STANDALONE", tmp_path)) as core:
        (job,) = run(core, Job([319, 5], max_new_tokens=5 * STEPS_BETWEEN_TRIES))  # The drafter lacks that token.
    assert_matches(model, job)
    assert rounds[0] == (3, 0) and rounds[-3:] == [(1, 0)] * 3 and len(rounds) < 14
    with running(folder, **drafting("STANDALONE", folder)) as core:
        for requests, longest in ((4, 3), (5, 2), (8, 1), (9, 0)):
            rounds.clear()
            run(core, *(Job([token], max_new_tokens=7) for token in range(requests)))
            assert max(held(rounds), default=0) == longest


def test_a_model_that_looks_its_tokens_up_on_the_host(llama, tmp_path, rounds, never_backing_off):
    write_checkpoint(tmp_path, "gemma4_text", **gemma4.DECODER)
    replies = []
    for settings in ({}, drafting("STANDALONE", llama[0])):
        with running(tmp_path, **settings) as core:
            replies.append(run(core, Job(*prompts(50), temperature=8, seed=1, max_new_tokens=20))[0].tokens)
    assert replies[0] == replies[1] and held(rounds) >= {0, 3}


@pytest.fixture
def seeing(tiny, tmp_path):
    """Gives a family's checkpoint, and the settings for a drafter."""

    def write(family, algorithm):
        source = tiny(family)
        if algorithm == "STANDALONE":
            return source, {"model_path": source.folder} | drafting(algorithm, source.folder)
        if algorithm == "EAGLE3":
            write_eagle(tmp_path, block={"hidden_size": TEXT["hidden_size"]})
        else:
            add_mtp(shutil.copytree(source.folder, tmp_path, dirs_exist_ok=True), source.model)
        return source, {"model_path": source.folder} | drafting(algorithm, tmp_path)

    return write


@pytest.mark.parametrize(
    ("family", "algorithm"), [("qwen3_5", "NEXTN"), ("qwen3_vl", "EAGLE3"), ("gemma3", "STANDALONE")]
)
def test_pictures_and_grammars(seeing, family, algorithm, rounds, never_backing_off, monkeypatch):
    source, settings = seeing(family, algorithm)
    pattern = r"([a-z0-9][ -~][A-Z ]){8}"
    ways = [{"temperature": 0}, {"temperature": 0, "regex": pattern}]
    ways += [{"temperature": 9, "sampling_seed": 1, "regex": regex} for regex in (pattern, "[^a]{10}[^b]{10}[^c]{10}")]

    def replies(engine, ways):
        question = {"prompt": f"What is {source.image} this?", "image_data": picture(120, 90)}
        return [
            engine.generate(**question, sampling_params={"max_new_tokens": 26, **way})["output_ids"] for way in ways
        ]

    with source.start() as engine:
        expected = replies(engine, ways)
    with Engine(EngineConfig(**settings, max_pixels=200_000, chunked_prefill_size=20)) as engine:
        monkeypatch.setattr("engine.scheduling.masks.SLOW_SECONDS", np.inf)
        assert replies(engine, ways) == expected
        assert held(rounds[-20:]) >= {0, 1}
        monkeypatch.setattr("engine.scheduling.masks.SLOW_SECONDS", -1)
        assert replies(engine, ways[-1:]) == expected[-1:]


def test_an_mtp_layer_is_given_the_towers_features(seeing):
    source, settings = seeing("qwen3_5", "NEXTN")
    prompt, image = f"What is {source.image} this?", picture(120, 90)
    with Engine(EngineConfig(**settings, max_pixels=200_000)) as engine:
        engine.generate(prompt, {"max_new_tokens": 1}, image_data=image)
        found = engine.core.call(engine.core.runner._drafting._decoder._buffers["embedded"].clone)
    inputs = source.inputs(prompt, [image])
    types = (inputs["input_ids"] == source.model.config.image_token_id).long()
    with torch.no_grad():
        expected = source.model(**inputs, mm_token_type_ids=types, output_hidden_states=True).hidden_states[0][0, 1:]
    torch.testing.assert_close(found[: len(expected)], expected, atol=1e-4, rtol=1e-4)
