"""Loads any OpenAI-compatible server with streamed chats, and times them as its clients would."""

import logging
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from engine.errors import OutpostError, RequestError
from toolkit.client import Client

log = logging.getLogger(__name__)

PERCENTILES = (50, 90, 99)
LATENCIES = {"first_token_ms": "first token", "per_token_ms": "each later token", "latency_ms": "whole reply"}
_WORDS = ("the", "red", "van", "left", "by", "gate", "at", "night", "and", "a", "dog", "ran", "to", "our", "door")
"""One token each, in any common vocabulary."""


@dataclass(frozen=True)
class Timing:
    first_token_ms: float
    latency_ms: float
    prompt_tokens: int
    output_tokens: int

    @property
    def per_token_ms(self) -> float | None:
        return (self.latency_ms - self.first_token_ms) / (self.output_tokens - 1) if self.output_tokens > 1 else None


def load_server(
    client: Client, model: str | None, requests: int, concurrency: int, input_tokens: int, output_tokens: int
) -> dict[str, Any]:
    body = {"model": model or client.first_model(), "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    # One short request warms the server up, and shows whether it takes `ignore_eos`, which is not OpenAI's.
    try:
        _time(client, body | {"max_tokens": 1}, input_tokens)
    except RequestError as error:
        if "ignore_eos" not in error.cause:
            raise
        log.warning("The server refuses ignore_eos, so replies may be shorter than --output-tokens.")
        del body["ignore_eos"]

    def attempt(_: int) -> Timing | str:
        try:
            return _time(client, body, input_tokens)
        except OutpostError as error:
            return error.cause

    results = []
    began = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        for result in pool.map(attempt, range(requests)):
            results.append(result)
            if len(results) % max(requests // 4, 1) == 0:
                log.info("%d of %d requests", len(results), requests)
    seconds = time.perf_counter() - began
    timings = [result for result in results if isinstance(result, Timing)]
    generated = sum(timing.output_tokens for timing in timings)
    return {
        "url": client.url,
        "model": body["model"],
        "concurrency": concurrency,
        "completed": len(timings),
        "failed": requests - len(timings),
        "errors": dict(Counter(result for result in results if isinstance(result, str))),
        "prompt_tokens": sum(timing.prompt_tokens for timing in timings),
        "output_tokens": generated,
        "requests_per_second": len(timings) / seconds,
        "output_tokens_per_second": generated / seconds,
        **{name: percentiles([getattr(timing, name) for timing in timings]) for name in LATENCIES},
    }


def percentiles(values: list[float | None]) -> dict[str, float]:
    """By nearest rank, so each is a time that some request really took."""
    ordered = sorted(value for value in values if value is not None)
    return {f"p{share}": ordered[(share * len(ordered) - 1) // 100] for share in PERCENTILES if ordered}


def _time(client: Client, body: dict[str, Any], input_tokens: int) -> Timing:
    # Unseeded, or a second run would be answered from the server's prefix cache.
    messages = [{"role": "user", "content": " ".join(random.choices(_WORDS, k=input_tokens))}]
    usage: dict[str, int] = {}
    began, first, pieces = time.perf_counter(), None, 0
    for chunk in client.chat(body | {"messages": messages}):
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            if any(value for name, value in (choice.get("delta") or {}).items() if name != "role"):
                first, pieces = first or time.perf_counter(), pieces + 1
    ended = time.perf_counter()
    counts = usage.get("prompt_tokens", input_tokens), usage.get("completion_tokens", pieces)
    return Timing(((first or ended) - began) * 1000, (ended - began) * 1000, *counts)
