"""`answers`: the shares are transformers', they cost one step, and the requests behind them stay out of sight."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers

from engine.api import Engine, EngineConfig
from engine.config import PAGE_SIZE
from engine.errors import RequestError
from engine.frontend.answers import PUNCTUATION
from tests.serving import droning, held, running, wait_until, wait_until_idle
from tests.vision import data_url, picture

YES_NO = {"messages": [{"role": "user", "content": "Is it?"}], "answers": ["yes", "no"]}


def chat_prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def smol(smollm):
    with Engine(EngineConfig(smollm, context_length=256)) as engine:
        yield engine


@pytest.fixture(scope="module")
def judge(smollm):
    """Gives the probability that the text after a prompt is this, and then an end token or one of these marks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)

    @torch.no_grad()
    def probability(prompt, text, marks=PUNCTUATION):
        start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + text)
        rows = model(torch.tensor([ids]), logits_to_keep=len(ids) - start + 1).logits[0].double().softmax(-1)
        endings = [tokens[0] for tokens in map(tokenizer.encode, marks) if len(tokens) == 1]
        written = rows[:-1].gather(1, torch.tensor(ids[start:])[:, None]).prod()
        return float(written * rows[-1, [tokenizer.eos_token_id, *endings]].sum())

    return probability


@contextmanager
def counting_steps(engine):
    steps, forward = [], engine.core.runner.forward

    def counted(step):
        steps.append([work.count for work in step])
        return forward(step)

    engine.core.runner.forward = counted
    try:
        yield steps
    finally:
        del engine.core.runner.forward


@pytest.mark.parametrize(
    ("prompt", "spellings"),
    [
        (
            chat_prompt("Is ice cold? Say yes or no."),
            {"yes": ["yes", "Yes", "YES"], "no": ["no", "No", "NO"]},
        ),
        (
            "Q: Where is the Statue of Liberty?\nA:",
            {
                "New York": [" New York", " new york", " New york", " NEW YORK"],
                "new york city": [" new york city", " New york city", " New York City", " NEW YORK CITY"],
            },
        ),
        ("Q: Which letter starts a sentence?\nA:", {"a": [" a"], "A": [" A"], "b": [" b", " B"]}),
    ],
    ids=["one token", "one begins another", "case tells them apart"],
)
def test_shares_are_transformers(smol, judge, prompt, spellings):
    masses = {answer: sum(judge(prompt, text) for text in texts) for answer, texts in spellings.items()}
    expected = {answer: mass / sum(masses.values()) for answer, mass in masses.items()}
    result = smol.generate(prompt, answers=list(spellings))
    assert result["meta_info"]["answer_probabilities"] == pytest.approx(expected, rel=0.01)
    assert result["text"] == max(expected, key=expected.get)
    assert result["meta_info"]["prompt_tokens"] == len(smol.tokenizer.encode(prompt))


def test_a_point_that_leads_to_a_longer_answer_ends_nothing(smol, judge):
    prompt = chat_prompt("What is half of 3? Reply with the number.")
    one = judge(prompt, "1", [mark for mark in PUNCTUATION if mark != "."])
    found = smol.generate(prompt, answers=["1", "1.5"])["meta_info"]["answer_probabilities"]
    assert found["1"] == pytest.approx(one / (one + judge(prompt, "1.5")), rel=0.02)


def test_one_step_computes_the_prompt_once(chatter):
    prompt = chat_prompt("Is the gate open or closed? " * 12)
    length = len(chatter.tokenizer.encode(prompt))
    with counting_steps(chatter) as steps, ThreadPoolExecutor() as threads:
        with held(chatter):  # so that the engine thread finds all the requests together
            result = threads.submit(chatter.generate, prompt, answers=["open", "closed"])
            wait_until(lambda: result.done() or chatter.core._orders.qsize() >= 6)
        assert result.result()["text"] in ("open", "closed")
    (step,) = steps
    *others, first = sorted(step)
    assert len(others) == 5 and first > length and max(others) <= PAGE_SIZE + 3


def test_chat_whole_and_streamed(server):
    before = server.http.get("/metrics").text
    reply = server.openai.chat.completions.create(
        model="any", messages=YES_NO["messages"], extra_body={"answers": ["yes", "no"]}, stop="e", max_tokens=1
    )
    shares = reply.answer_probabilities
    assert list(shares) == ["yes", "no"] and sum(shares.values()) == pytest.approx(1)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (max(shares, key=shares.get), "stop")

    def stopped(text):
        return sum(float(line.split()[-1]) for line in text.splitlines() if '_total{outcome="stop"' in line)

    assert stopped(server.http.get("/metrics").text) == stopped(before) + 1
    plain = server.openai.chat.completions.create(model="any", messages=YES_NO["messages"], max_tokens=1)
    assert reply.usage.prompt_tokens == plain.usage.prompt_tokens
    (event,) = server.events("/v1/chat/completions", YES_NO)
    assert event["choices"][0]["delta"]["content"] == choice.message.content
    assert event["answer_probabilities"] == pytest.approx(shares, abs=1e-4)


def test_a_batch_has_a_result_for_each_prompt(server):
    def ask(text):
        return server.http.post("/generate", json={"text": text, "answers": ["red", "dark green"]}).json()

    for found, text in zip(ask(["Sky:", "Grass"]), ["Sky:", "Grass"], strict=True):
        alone = ask(text)["meta_info"]["answer_probabilities"]
        assert found["meta_info"]["answer_probabilities"] == pytest.approx(alone, rel=1e-3)


def test_a_picture_is_encoded_once_and_its_positions_carry_on(seeing_server):
    engine, image = seeing_server.engine, data_url(picture(140, 112, seed=20))
    prompt = "<|vision_start|><|image_pad|><|vision_end|>the\n"
    encoded = engine.core.encoder.encoded
    with counting_steps(engine) as steps:
        shares = engine.generate(prompt, image_data=image, answers=["1", "2"])["meta_info"]["answer_probabilities"]
    assert engine.core.encoder.encoded == encoded + 1 and len(steps) <= 2

    def mass(answer):
        fields = {"image_data": image, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
        marks = [tokens for tokens in map(engine.tokenizer.encode, PUNCTUATION) if len(tokens) == 1]
        endings = {*engine.intake.end_tokens, *(tokens[0] for tokens in marks)}
        sampling = {"max_new_tokens": 1, "temperature": 0, "logit_bias": dict.fromkeys(endings, 100)}
        meta = engine.generate(prompt + answer, sampling, **fields)["meta_info"]
        after = {token: value for value, token, _ in [*meta["output_top_logprobs"][0], *meta["output_token_logprobs"]]}
        ends = torch.tensor([after[token] for token in endings & after.keys()]).exp().sum()
        return float(torch.tensor(meta["input_token_logprobs"][-1][0]).exp() * ends)

    assert shares["1"] == pytest.approx(mass("1") / (mass("1") + mass("2")), rel=1e-3)


def test_a_thought_that_the_template_opens_is_closed(chatter, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{{ messages[0].content }}{# </think> #}<think>\n")
    prompts, prepare = [], chatter.intake.tokenize
    chatter.intake.tokenize = lambda query, *rest: prompts.append(query.prompt) or prepare(query, *rest)
    try:
        with running(chatter, chat_template=str(template), reasoning_parser="deepseek-r1") as server:
            message = server.http.post("/v1/chat/completions", json=YES_NO).json()["choices"][0]["message"]
    finally:
        del chatter.intake.tokenize
    assert prompts == ["Is it?<think>\n\n</think>\n\n"] and message["content"] in ("yes", "no")


def test_superseded_and_late_calls_end_whole(server):
    def ask(**fields):
        return server.http.post("/v1/chat/completions", json=YES_NO | {"stream_key": "gate"} | fields).status_code

    with droning(server.engine) as hurry, ThreadPoolExecutor() as threads:
        body = {"text": "Hi", "stream_key": "gate", "sampling_params": {"max_new_tokens": 2000}}
        threads.submit(server.http.post, "/generate", json=body)
        wait_until(lambda: server.engine.dispatcher.generated_tokens and server.engine.core.stats().running_requests)
        stale = threads.submit(ask)
        wait_until(lambda: server.engine.admission.replaceable("gate"))
        assert (ask(deadline_ms=1500), stale.result()) == (408, 409)
        server.engine.dispatcher.abort_named(None)
        hurry.set()
    wait_until_idle(server.engine)
    assert ask() == 200


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"answers": ["yes"]}, "at least 2"),
        ({"answers": "yes,no"}, "valid list"),
        ({"answers": ["yes", " "]}, "blank"),
        ({"answers": ["yes", " yes"]}, "the same"),
        ({"n": 2}, "leave n out"),
        ({"logprobs": True}, "log-probabilities"),
        ({"response_format": {"type": "json_object"}}, "exclude each other"),
    ],
)
def test_refusals(server, change, words):
    response = server.http.post("/v1/chat/completions", json=YES_NO | change)
    assert response.status_code == 400 and words in response.text


def test_answers_must_fit_the_context(smol):
    with pytest.raises(RequestError, match="longest of the answers"):
        smol.generate(input_ids=[100] * 250, answers=["one two three four five six seven", "no"])
