"""Drives the engine thread directly, below the tokenizer and the server."""

import copy
import random
import threading
from contextlib import contextmanager

import torch

from engine.config import EngineConfig
from engine.core import Core
from engine.scheduling.request import Request, SamplingParams
from tests.checkpoints import logprobs_after_each


class Job:
    def __init__(self, prompt, constraint=None, **params):
        self.prompt, self.outputs, self.done = prompt, [], threading.Event()
        params = SamplingParams(**{"temperature": 0, "max_new_tokens": 12, "logprobs": 2} | params)
        self.request = Request("job", list(prompt), params, self.deliver, constraint)

    def deliver(self, output):
        self.outputs.append(output)
        if output.finish:
            self.done.set()

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def logprobs(self):
        return [entry for output in self.outputs for entry in output.logprobs]

    @property
    def finish(self):
        return self.outputs[-1].finish


@contextmanager
def running(folder, overlap=True, **settings):
    core = Core(EngineConfig(str(folder), **{"context_length": 256, "chunked_prefill_size": 256} | settings), overlap)
    try:
        yield core
    finally:
        core.shutdown()


def run(core, *jobs):
    """Submits the jobs so that they arrive between the same two steps, and waits for them."""
    submitted = threading.Event()
    core._order(submitted.wait)
    try:
        for job in jobs:
            core.submit(job.request)
    finally:
        submitted.set()
    for job in jobs:
        assert job.done.wait(300)
    return jobs


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 300) for _ in range(length)] for length in lengths]


def expected_logprobs(model, job):
    assert job.finish.reason == "length", job.finish
    return logprobs_after_each(model, job.prompt + job.tokens)[len(job.prompt) - 1 : -1]


def assert_matches(model, job, tolerance=2e-4):
    """The job's tokens are transformers' greedy ones, with the same log-probabilities."""
    best = expected_logprobs(model, job).topk(2)
    assert job.tokens == best.indices[:, 0].tolist()
    for found in ([[entry.logprob] for entry in job.logprobs], [[v for _, v in entry.top] for entry in job.logprobs]):
        torch.testing.assert_close(torch.tensor(found), best.values[:, : len(found[0])], atol=tolerance, rtol=0)


def errors(exact, rounded, jobs):
    """Our mean distance from float32 transformers, and that of transformers' own 16-bit run, on the same tokens."""
    ours, theirs = [], []
    for job in jobs:
        tokens = torch.tensor([[token for token, _ in entry.top] for entry in job.logprobs])
        expected = expected_logprobs(exact, job).gather(1, tokens)
        ours.append(torch.tensor([[value for _, value in entry.top] for entry in job.logprobs]) - expected)
        theirs.append(expected_logprobs(rounded, job).gather(1, tokens) - expected)
    return torch.cat(ours).abs().mean().item(), torch.cat(theirs).abs().mean().item()


def assert_as_close_as_transformers(exact, jobs, dtype="bfloat16", within=2):
    ours, theirs = errors(exact, copy.deepcopy(exact).to(getattr(torch, dtype)), jobs)
    assert ours < within * theirs
