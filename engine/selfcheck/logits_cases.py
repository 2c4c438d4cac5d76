"""The check's cases for the ops on logits."""

from collections.abc import Iterator

import numpy as np

from engine.config import PAGE_SIZE
from engine.memory.packing import PLANE_BITS, REFINED_IN_A_SET, REFINED_SETS
from engine.ops.sampling import pack_row
from engine.scheduling.request import Request, SamplingParams
from engine.selfcheck.trial import Array, Cases, Result, Trial

VOCABULARY = 5000
ROW_PERIOD = 19


def sample(trial: Trial) -> Iterator[Result]:
    settings = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0, repetition_penalty=1.8),
        SamplingParams(temperature=1.3),
        SamplingParams(top_k=9, top_p=0.8, presence_penalty=1),
    ]
    logits, length = _distinct_logits(trial, len(settings)), PAGE_SIZE
    batch, slots = trial.batch([(1, length)] * len(settings))
    history, rows = np.zeros(len(settings) * length), b""
    for index, params in enumerate(settings):
        history[slots[index]] = logits[index].argsort()[-length:]  # the likeliest, so that penalties change the draw
        request = Request("check", [0] * (length // 2), params, deliver=print)
        request.seed = index
        rows += pack_row(request, first_page=index, length=length)
    draws, out = trial.ints(np.frombuffer(rows, np.int32)), trial.ints([-1] * len(settings))
    trial.ops.sample(trial.send(logits, "float32"), draws, batch, trial.ints(history), out)
    yield Result("four draws", trial.read(out))


def refine(trial: Trial) -> Iterator[Result]:
    vocabulary, columns = (REFINED_IN_A_SET + 2) * REFINED_SETS, 64
    low = trial.filled(trial.empty_packed(vocabulary, columns, PLANE_BITS), np.arange(vocabulary) % ROW_PERIOD)
    x, norm = trial.send(trial.normal(1, columns)), trial.norm(columns)
    coarse = trial.random.permutation(vocabulary)[None] / vocabulary
    for name, sets in (("the likeliest tokens", REFINED_SETS), ("every token", None)):
        logits = trial.send(coarse, "float32")
        trial.ops.refine(x, norm, low, logits, sets)
        yield Result(name, (trial.read(logits) - coarse)[:, :: ROW_PERIOD + 2].astype(np.float32))


def cap(trial: Trial) -> Iterator[Result]:
    logits = trial.send(trial.normal(2, 50), "float32")
    trial.ops.cap(logits, 1.5)
    yield Result("two rows", trial.read(logits), precision="float32")


def bias(trial: Trial) -> Iterator[Result]:
    logits = trial.send(trial.normal(2, 50), "float32")
    trial.ops.bias(logits, trial.ints([49, 0, 7]), trial.send([3, -2, 5], "float32"))
    yield Result("three tokens", trial.read(logits), precision="float32")


def mask(trial: Trial) -> Iterator[Result]:
    logits = trial.send(trial.normal(2, 300), "float32")
    trial.ops.mask(logits, trial.send(trial.random.randint(256, size=38), "uint8"))
    yield Result("tokens ruled out", np.isneginf(trial.read(logits)).astype(np.uint8))


def score(trial: Trial) -> Iterator[Result]:
    rows, alternatives = 2, 5
    values, best = trial.blank(rows, 1 + alternatives, dtype="float32"), trial.ints(np.zeros((rows, alternatives)))
    trial.ops.score(trial.send(_distinct_logits(trial, rows), "float32"), trial.ints([3, 4999]), values, best)
    yield Result("log-probabilities", trial.read(values), precision="float32")
    yield Result("likeliest tokens", trial.read(best))


def _distinct_logits(trial: Trial, rows: int) -> Array:
    """With no ties, which back ends may break in different ways."""
    return np.stack([trial.random.permutation(VOCABULARY) / 256 for _ in range(rows)])


CASES: tuple[Cases, ...] = (sample, refine, cap, bias, mask, score)
