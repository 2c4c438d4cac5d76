"""How the scheduler's own time grows with ten times the queued requests, and with ten times the context.

It runs whole workloads with no model: each step is scheduled, and committed with made-up tokens.
Usage: python benchmarks/scheduler.py
"""

import random
import time

from engine.config import PAGE_SIZE
from engine.scheduling.pages import PagePool
from engine.scheduling.request import Request, SamplingParams
from engine.scheduling.scheduler import Scheduler

RUNNING, TOKEN_BUDGET, REPEATS = 64, 2048, 5
CASES = {
    "queued requests": ("requests", {"requests": 500, "prompt": 128, "output": 32}),
    "context": ("prompt", {"requests": 64, "prompt": 3200, "output": 128}),
    "context, shared": ("prompt", {"requests": 64, "prompt": 3200, "output": 128, "shared": True}),
    "context, drafts": ("prompt", {"requests": 4, "prompt": 3200, "output": 512, "drafts": 3}),
}
"""What is multiplied by ten, and the smaller workload."""


def run(requests: int, prompt: int, output: int, shared: bool = False, drafts: int = 0) -> tuple[float, int]:
    """The processor's seconds for the whole workload, and its steps."""
    rng, params = random.Random(0), SamplingParams(max_new_tokens=output)
    text = rng.choices(range(50_000), k=prompt)
    waiting = [
        Request(str(index), [*text, index] if shared else [index, *text], params, lambda _: None)
        for index in range(requests)
    ]
    pool = PagePool(RUNNING * ((prompt + output) // PAGE_SIZE + 2), PAGE_SIZE)
    scheduler, steps, began = Scheduler(pool, TOKEN_BUDGET, RUNNING, drafts), 0, time.process_time()
    for request in waiting:
        scheduler.add(request)
    while step := scheduler.schedule():
        steps += 1
        for work in step:
            if work.samples:  # A token that is new to the context, so that a draft's search finds nothing.
                scheduler.commit(work, [50_000 + steps] * work.samples)
    seconds = time.process_time() - began
    assert all(request.generated == output for request in waiting)
    return seconds, steps


def main() -> None:
    print("| Ten times the | From, to | Time, ms | Ratio | Time a step, µs |\n|---|---|---|---|---|")
    for name, (grown, small) in CASES.items():
        large = small | {grown: 10 * small[grown]}
        runs = [(run(**small), run(**large)) for _ in range(REPEATS)]
        (short, few), (long, many) = map(min, zip(*runs, strict=True))
        print(
            f"| {name} | {small[grown]:,}, {large[grown]:,} | {short * 1e3:.1f}, {long * 1e3:.1f} "
            f"| {long / short:.1f} | {short / few * 1e6:.0f}, {long / many * 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
