"""Each attention back end on the offline workload, and what prefix reuse is worth.

Usage: python benchmarks/throughput.py [BACKEND ...]
"""

import sys
import time
from functools import partial
from pathlib import Path

from apart import apart

import toolkit
from toolkit.bench.offline import Prompts, decode_rate, first_token_ms, greedy, offline_rate, typical

SHAPE = Path(__file__).parent / "shapes" / "qwen3-0.6b"
REQUESTS, SHARED_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 64, 2048, 32, 16

start = partial(toolkit.start_engine, SHAPE, load_format="dummy", skip_tokenizer_init=True, max_total_tokens=300_000)


def shared_prefix_rate(engine: toolkit.Engine, prompts: Prompts) -> float:
    """Output tokens a second. The prefix is new, so one request has to compute it."""
    prefix = prompts(SHARED_TOKENS)
    batch = [prefix + prompts(OWN_TOKENS) for _ in range(REQUESTS)]
    began = time.perf_counter()
    results = engine.generate(input_ids=batch, sampling_params=greedy(OUTPUT_TOKENS))
    return sum(len(result["output_ids"]) for result in results) / (time.perf_counter() - began)


def measure_backend(backend: str) -> str:
    with start(attention_backend=backend) as engine:
        assert engine.core.backends["attention"] == backend
        prompts = Prompts(engine.core.spec.vocab_size)
        decode = typical(partial(decode_rate, engine, prompts), 5)
        first = typical(partial(first_token_ms, engine, prompts, 2048), 5)
        engine.flush_cache()
        offline = offline_rate(engine, Prompts(engine.core.spec.vocab_size))
    return f"| {backend} | {offline:,.0f} | {decode:,.0f} | {first:.1f} |"


def measure_reuse(disabled: bool) -> float:
    with start(disable_radix_cache=disabled) as engine:
        return typical(partial(shared_prefix_rate, engine, Prompts(engine.core.spec.vocab_size)), 5)


def main(backends: list[str]) -> None:
    print("| Attention | Offline, tokens/s | One request, tokens/s | First token after 2,048, ms |\n|---|---|---|---|")
    for backend in backends:
        print(apart(measure_backend, backend), flush=True)
    rates = [apart(measure_reuse, disabled) for disabled in (False, True)]
    print(f"Shared prefix: {rates[0]:,.0f} tokens/s, {rates[1]:,.0f} without reuse: {rates[0] / rates[1]:.1f} times")


if __name__ == "__main__":
    main(sys.argv[1:] or ["cuda", "triton", "flashinfer"])
