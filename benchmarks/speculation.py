"""What n-gram speculation gains on a copy-heavy task, and costs in open chat. Needs real weights.

Usage: python benchmarks/speculation.py [MODEL]
"""

import sys
import time
from statistics import median

from transformers import AutoTokenizer

import toolkit

PASSAGE = (
    "The weather station on the ridge sends a report every ten minutes. Each report holds the temperature, the wind "
    "speed, the air pressure and the state of the battery. When the battery runs low, the station turns off its "
    "camera first and its heater second, so that the radio can keep working through the night. A technician visits "
    "on Monday to clean the solar panel, check the bolts on the mast and copy the log files to a laptop. If snow "
    "blocks the road, the visit is put off for a week, and the office lowers the number of reports to save power. "
    "In the past three winters the station has been silent only once, when a fox chewed through the antenna cable."
)
OPENINGS = {"copy": "The weather station", "chat": ""}
"""The reply is begun for the model: left alone, one of 135M parameters sums the passage up instead."""
TASKS = {
    "copy": [f"Repeat this passage word for word, but write Friday instead of Monday.\n\n{PASSAGE}"],
    "chat": [
        "Why is the sky blue?",
        "Suggest a weekend plan for a rainy city.",
        "Write a short story about a lighthouse keeper.",
        "How do I get better at chess?",
        "What should I know before adopting a dog?",
        "Explain inflation to a ten-year-old.",
    ],
}


def rate(engine: toolkit.Engine, prompts: list[str]) -> float:
    """Output tokens a second for one request after another, prefill included."""
    engine.flush_cache()
    began = time.perf_counter()
    replies = [engine.generate(prompt, {"temperature": 0, "max_new_tokens": 150}) for prompt in prompts]
    return sum(len(reply["output_ids"]) for reply in replies) / (time.perf_counter() - began)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    template = AutoTokenizer.from_pretrained(model).apply_chat_template
    settings = {"max_total_tokens": 4096, "max_running_requests": 8}
    with (
        toolkit.start_engine(model, **settings) as plain,
        toolkit.start_engine(model, speculative_num_draft_tokens=7, **settings) as drafting,
    ):
        for task, texts in TASKS.items():
            prompts = [
                template([{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False)
                + OPENINGS[task]
                for text in texts
            ]
            runs = [(rate(plain, prompts), rate(drafting, prompts)) for _ in range(6)][1:]
            off, on = map(median, zip(*runs, strict=True))
            print(f"{task}: {off:,.0f} tokens/s without speculation, {on:,.0f} with, {on / off:.3f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
