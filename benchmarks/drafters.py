"""What a round of drafts costs in plain steps, and how many tokens it gives, for one request in open chat.

Usage: python benchmarks/drafters.py MODEL ALGORITHM [SETTING=VALUE ...]

The settings are `start_engine`'s. With random weights (load_format=dummy) every round drafts in full, as if its drafts
held, and only the cost means anything:

    python benchmarks/drafters.py benchmarks/shapes/qwen3.5-2b NEXTN load_format=dummy skip_tokenizer_init=true \
        quantization=int4 recipe=orin sm_count=8
    python benchmarks/drafters.py HuggingFaceTB/SmolLM2-1.7B-Instruct STANDALONE \
        speculative_draft_model_path=HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
import time
from itertools import pairwise
from queue import SimpleQueue
from statistics import mean
from typing import NamedTuple

from apart import apart
from speculation import TASKS
from transformers import AutoTokenizer

import toolkit
from engine.scheduling import drafts
from engine.scheduling.request import Output, Request, SamplingParams

QUESTIONS, TOKENS, RANDOM_PROMPT = TASKS["chat"][:4], 64, list(range(100, 140))
SIZES = {"max_total_tokens": 1024, "max_running_requests": 8}


class Round(NamedTuple):
    tokens: list[int]
    seconds: float


def reply(engine: toolkit.Engine, prompt: list[int]) -> list[Round]:
    """Each step after the prefill. On a CPU the time is the process's own, which others hardly disturb."""
    clock = time.process_time if engine.config.device == "cpu" else time.perf_counter
    stops = frozenset(engine.intake.end_tokens if engine.config.load_format == "auto" else ())
    arrived: SimpleQueue[tuple[Output, float]] = SimpleQueue()
    params = SamplingParams(max_new_tokens=TOKENS, temperature=0, stop_token_ids=stops)
    engine.core.submit(Request("benchmark", list(prompt), params, lambda output: arrived.put((output, clock()))))
    steps = [arrived.get()]
    while not steps[-1][0].finish:
        steps.append(arrived.get())
    return [Round(output.tokens, ended - began) for (_, began), (output, ended) in pairwise(steps)]


def replies(model: str, prompts: list[list[int]], settings: dict[str, str]) -> list[list[Round]]:
    if settings.get("load_format") == "dummy":
        drafts.LEAST_CHANCE = 0
    with toolkit.start_engine(model, **SIZES | settings) as engine:
        if engine.config.device == "cuda":
            reply(engine, RANDOM_PROMPT)  # loads the kernels that no graph holds
        return [reply(engine, prompt) for prompt in prompts]


def chat_prompts(model: str) -> list[list[int]]:
    template = AutoTokenizer.from_pretrained(model).apply_chat_template
    turns = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [template(each, add_generation_prompt=True, return_dict=False) for each in turns]


def main(model: str, algorithm: str, *pairs: str) -> None:
    settings = dict(pair.split("=", 1) for pair in pairs)
    is_random = settings.get("load_format") == "dummy"
    prompts = [RANDOM_PROMPT] * len(QUESTIONS) if is_random else chat_prompts(model)
    without = {name: value for name, value in settings.items() if not name.startswith("speculative_")}
    (plain,) = apart(replies, model, prompts[:1], without)
    drafted = apart(replies, model, prompts, settings | {"speculative_algorithm": algorithm})

    rounds = [each for one in drafted for each in one]
    step, cost = mean(each.seconds for each in plain), mean(each.seconds for each in rounds)
    print(f"A plain step takes {1000 * step:.2f} ms, and a round {1000 * cost:.2f}: {cost / step:.2f} steps.")
    if not is_random:
        gain = mean(len(each.tokens) for each in rounds)
        print(f"A round gives {gain:.2f} tokens, over {len(rounds)} rounds: {gain * step / cost:.2f} times as fast.")
        first, second = ([token for each in one for token in each.tokens] for one in (plain, drafted[0]))
        print(f"The first reply is {'the same' if first == second else 'not the same'} without drafts.")


if __name__ == "__main__":
    main(*sys.argv[1:])
