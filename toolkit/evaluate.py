"""Runs a user's cases on a model and then on a smaller form of it, and says how the answers differ."""

import gc
import logging
import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from engine.api import Engine
from engine.errors import RequestError
from engine.frontend.defaults import NEUTRAL
from engine.quantize.cases import Case
from engine.text.template import load_template
from toolkit.launch import start
from toolkit.plan import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")
Chances = dict[int, float]
"""The probabilities of the likeliest tokens at one place."""

QUOTES = "\"'`*\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d"
ALTERNATIVES = 20
LEAST_CHANCE = 1e-6
"""Float32 log-probabilities cannot tell a smaller remainder from none."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt: list[int]
    tokens: list[int]
    chances: list[Chances]
    spelled: str
    """The prompt and the answer, by which another tokenizer is known to read the same ids alike."""


def evaluate(cases: list[Case], original: Plan, other: Plan | None, max_tokens: int) -> dict[str, Any]:
    """One model is in memory at a time. Both keep to the shorter context, so that either can follow the other."""
    context = min(plan.config.max_request_tokens for plan in (original, other) if plan)

    def answer_all(engine: Engine) -> list[Answer]:
        return [_answer(engine, case, max_tokens, context) for case in cases]

    def answer_and_follow(engine: Engine) -> tuple[list[Answer], list[list[Chances] | None]]:
        return answer_all(engine), [_follow(engine, case, answer) for case, answer in zip(cases, first, strict=True)]

    first = _with_engine(original, answer_all)
    rows: list[dict[str, Any]] = [
        {"line": case.line, "prompt": case.prompt, "expected": list(case.expected), "original": answer.text}
        for case, answer in zip(cases, first, strict=True)
    ]
    report: dict[str, Any] = {"original": _summary(original, cases, first), "answers": rows}
    if other is None:
        return report
    second, followed = _with_engine(other, answer_and_follow)
    for row, before, after in zip(rows, first, second, strict=True):
        row |= {"compared": after.text, "changed": before.text != after.text}
    places = [
        pair
        for answer, chances in zip(first, followed, strict=True)
        if chances
        for pair in zip(answer.chances, chances, strict=True)
    ]
    return report | {
        "compared": _summary(other, cases, second),
        "agreement": _share([not row["changed"] for row in rows]),
        "top_token_agreement": _share([_likeliest(before) == _likeliest(after) for before, after in places]),
        "kl": fmean(divergence(*pair) for pair in places) if places else None,
        "tokens": len(places),
    }


def divergence(original: Chances, other: Chances) -> float:
    """KL, with the tokens that either leaves out taken as one. That can only lower it."""
    shared = original.keys() & other.keys()
    pairs = [(original[token], other[token]) for token in shared]
    pairs.append((1 - sum(before for before, _ in pairs), max(1 - sum(after for _, after in pairs), LEAST_CHANCE)))
    return max(sum(before * math.log(before / after) for before, after in pairs if before > LEAST_CHANCE), 0.0)


def is_right(answer: str, expected: Sequence[str]) -> bool:
    """Whole answers are compared, without regard to case, spacing, or the quotes and stops around them."""

    def plain(text: str) -> str:
        words = unicodedata.normalize("NFKC", text).casefold().split()
        return " ".join(words).lstrip(QUOTES + " ").rstrip(QUOTES + " .!\u3002")

    return plain(answer) in map(plain, expected)


def _with_engine(plan: Plan, work: Callable[[Engine], T]) -> T:
    log.info("Running %s, whose quantisation is %s.", plan.target.settings.model_path, _quantization(plan))
    with start(plan) as engine:
        result = work(engine)
    del engine
    gc.collect()
    return result


def _generate(engine: Engine, case: Case, tokens: list[int], count: int, scored_from: int = -1) -> dict[str, Any]:
    sampling = NEUTRAL | {"temperature": 0, "max_new_tokens": count}
    scoring = {"return_logprob": True, "top_logprobs_num": ALTERNATIVES, "logprob_start_len": scored_from}
    try:
        reply: dict[str, Any] = engine.generate(
            None, sampling, input_ids=tokens, image_data=case.image_data() or None, **scoring
        )
    except RequestError as error:
        raise case.refusal(error) from error
    return reply


def _answer(engine: Engine, case: Case, max_tokens: int, context: int) -> Answer:
    tokenizer = engine.intake.need_tokenizer("prompt")
    prompt = case.tokenize(engine.intake, load_template(tokenizer)).tokens
    if len(prompt) >= context:
        raise case.refusal(RequestError(f"Its {len(prompt)} tokens leave no room in a context of {context}."))
    reply = _generate(engine, case, prompt, min(max_tokens, context - len(prompt)))
    tokens, meta = reply["output_ids"], reply["meta_info"]
    chances = [_chances(top) for top in meta["output_top_logprobs"]]
    return Answer(reply["text"], prompt, tokens, chances, tokenizer.decode(prompt + tokens))


def _follow(engine: Engine, case: Case, answer: Answer) -> list[Chances] | None:
    """What this model makes of each place in another's answer. None if their tokens differ."""
    tokens = answer.prompt + answer.tokens
    if engine.intake.need_tokenizer("prompt").decode(tokens) != answer.spelled:
        return None
    meta = _generate(engine, case, tokens, 0, len(answer.prompt) - 1)["meta_info"]
    scored = zip(meta["input_top_logprobs"][1:], meta["input_token_logprobs"][1:], strict=True)
    return [_chances([*top, own]) for top, own in scored]


def _chances(entries: list[list[Any]]) -> Chances:
    return {token: math.exp(logprob) for logprob, token, _ in entries}


def _likeliest(chances: Chances) -> int:
    return max(chances, key=chances.__getitem__)


def _share(outcomes: list[bool]) -> float | None:
    return outcomes.count(True) / len(outcomes) if outcomes else None


def _quantization(plan: Plan) -> str:
    """In a quantised checkpoint, --quantization governs only what that left in 16 bits."""
    return str(plan.spec.scheme or plan.config.quantization)


def _summary(plan: Plan, cases: list[Case], answers: list[Answer]) -> dict[str, Any]:
    judged = [
        is_right(answer.text, case.expected) for case, answer in zip(cases, answers, strict=True) if case.expected
    ]
    return {
        "model": plan.target.settings.model_path,
        "quantization": _quantization(plan),
        "weights_bytes": plan.sizes.weights,
        "accuracy": _share(judged),
        "judged": len(judged),
    }
