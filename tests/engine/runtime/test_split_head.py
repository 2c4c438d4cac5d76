"""`--output-head split` reads less, and gives what the whole head gives."""

import pytest

from engine.config import EngineConfig
from engine.memory.packing import GREEDY_SETS, REFINED_SETS
from engine.models.weights import load_weights
from engine.specs.model import read_spec
from tests.checkpoints import write_checkpoint
from tests.drafters import write_pair
from tests.engine.runtime.driving import Job, prompts, run, running
from tests.quantized import write_gptq

VOCABULARY = 12_000
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SMALL = {"context_length": 64, "chunked_prefill_size": 40, "max_total_tokens": 128, "quantization": "int8"}


class EveryNinetyNinth:
    def mask(self):
        return sum(1 << token for token in range(0, VOCABULARY, 99)).to_bytes(VOCABULARY // 8, "little")

    def advance(self, token):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    write_checkpoint(folder, "qwen2", **SHAPE, vocab_size=VOCABULARY, tie_word_embeddings=False)
    return folder


def whole_and_split(folder, make_job, **settings):
    jobs = []
    for head in ("whole", "split"):
        with running(folder, **SMALL | settings, output_head=head) as core:
            jobs += run(core, make_job())
    return jobs


@pytest.mark.parametrize(
    ("params", "reads_little"),
    [
        ({}, True),
        ({"repetition_penalty": 1.3, "presence_penalty": 1.5}, True),
        ({"temperature": 0.7, "top_k": 20, "seed": 1}, True),
        ({"temperature": 1.5, "seed": 1}, False),
        ({"frequency_penalty": -2}, False),
        ({"logit_bias": dict.fromkeys(range(100, 200), 50)}, False),
        pytest.param({"constraint": EveryNinetyNinth()}, False, id="mask"),
        ({"logprobs": 0}, False),
    ],
    ids=str,
)
def test_replies_are_the_same(folder, params, reads_little):
    whole, split = whole_and_split(folder, lambda: Job(*prompts(9), **{"logprobs": None} | params))
    assert split.tokens == whole.tokens and len(split.tokens) == 12
    assert split.request.takes_likely_tokens == reads_little


@pytest.mark.parametrize("tied", [True, False])
def test_logprobs_take_both_planes(tmp_path, tied):
    write_checkpoint(tmp_path, "qwen2", **SHAPE, vocab_size=VOCABULARY, tie_word_embeddings=tied)
    found, expected = (
        [entry.logprob for entry in job.request.prompt_logprobs + job.logprobs]
        for job in whole_and_split(tmp_path, lambda: Job(*prompts(20), prompt_logprobs_from=1))
    )
    assert len(found) == 31 and found == pytest.approx(expected, abs=1e-4)


def test_a_step_reads_little_only_if_it_is_small_and_all_its_requests_allow(folder, monkeypatch):
    def choices(*jobs):
        made.clear()
        run(core, *jobs)
        return made

    def plain(**params):
        return Job(*prompts(3), max_new_tokens=1, logprobs=None, **params)

    made = []
    with running(folder, **SMALL, output_head="split") as core:
        monkeypatch.setattr(core.runner.ops, "refine", lambda *given: made.append(given[-1]))
        assert choices(*(plain() for _ in range(8))) == [GREEDY_SETS]
        assert choices(plain(), plain(repetition_penalty=1.1)) == [REFINED_SETS]
        assert choices(*(plain(temperature=0.7) for _ in range(4))) == [REFINED_SETS]
        assert choices(*(plain(temperature=0.7) for _ in range(5))) == [None]
        assert choices(plain(), Job(*prompts(5), max_new_tokens=1)) == [None]


def test_stored_codes_stay_whole(tmp_path):
    write_gptq(tmp_path, write_checkpoint(tmp_path, "qwen2", **SHAPE), lm_head=True, bits=8, group_size=64)
    head = load_weights(read_spec(tmp_path), EngineConfig(str(tmp_path), **SMALL, output_head="split")).head
    assert (head.weight.bits, head.weight.low) == (8, None)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "NEXTN", "EAGLE3"])
def test_with_a_drafter(tmp_path, algorithm):
    _, settings = write_pair(tmp_path, algorithm)
    whole, split = whole_and_split(tmp_path, lambda: Job(*prompts(9), max_new_tokens=40, logprobs=None), **settings)
    assert split.tokens == whole.tokens and len(split.outputs) == len(whole.outputs) < 40


@pytest.mark.gpu
def test_on_a_gpu(folder, gpu_runtime):
    whole, split = whole_and_split(folder, lambda: Job(*prompts(9), max_new_tokens=4, logprobs=None), **gpu_runtime)
    assert split.tokens == whole.tokens


@pytest.mark.slow
def test_on_the_emulator(tmp_path, emulated_gpu):
    write_checkpoint(tmp_path, "qwen2", **SHAPE, vocab_size=1000, tie_word_embeddings=True)
    whole, split = whole_and_split(tmp_path, lambda: Job(*prompts(9), max_new_tokens=4, logprobs=None), **emulated_gpu)
    assert split.tokens == whole.tokens
