"""Measures what smaller weights and caches cost in quality, through the engine's own loader, decoder and ops.

    python benchmarks/quality.py [MODEL] [--row '{"model_path": "DIR"}'] [--row '{"kv_cache_dtype": "int8"}']

Each row is a JSON object of EngineConfig's fields, and is compared with the model's own weights in float32. The text is
Python's language reference (pydoc_data.topics, by the Python Software Foundation), read from the installed Python.
A row may also hold `"int8_arithmetic": true`, for the reference form of what the kernels do in long prefills, and
`"greedy": true`, to refine a split head as for a greedy request.
`--against` takes such an object too, in place of the model's own weights.
"""

import argparse
import json
import math
import platform
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.device.context import use_device
from engine.memory.footprint import footprint
from engine.memory.packing import GREEDY_SETS, REFINED_SETS
from engine.memory.steps import SCORED_ROWS
from engine.models.decoder import MOST_REFINED_SETS, NativeDecoder
from engine.models.weights import load_weights
from engine.ops.interface import Batch
from engine.ops.packed import Packed
from engine.ops.reference.rounded import rounded_linear
from engine.ops.select import select_ops
from engine.specs.hub import ModelSource
from engine.specs.model import read_spec
from engine.text.tokenizer import Tokenizer

LENGTH = 512
SCORED = slice(LENGTH // 2 - 1, LENGTH - 1)
"""The positions that predict a window's second half."""


def read_windows(folder: str, count: int) -> Tensor:
    """Spread evenly over the reference. Some topics repeat others' paragraphs, which are taken once."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    tokens = Tokenizer(folder).encode("\n\n".join(paragraphs), add_special_tokens=False)
    return torch.tensor([tokens[index * len(tokens) // count :][:LENGTH] for index in range(count)])


def in_int8(exact, x, layer, out, norm=None, add=False):
    """Every packed matrix but the head, which is more than the kernels round."""
    is_head = out.shape[0] < LENGTH
    linear = rounded_linear if isinstance(layer.weight, Packed) and not is_head else exact
    linear(x, layer, out, norm, add)


def logprobs(
    config: EngineConfig, windows: Tensor, int8_arithmetic: bool = False, sets: int = REFINED_SETS
) -> list[Tensor]:
    """[scored tokens, vocabulary] for each window."""
    spec, results = read_spec(config.model_path), []
    with use_device(config):
        ops = select_ops(config, spec).ops
        if int8_arithmetic:
            ops.linear = partial(in_int8, ops.linear)
        decoder = NativeDecoder(spec, config, load_weights(spec, config), ops)
        index = torch.arange(LENGTH, dtype=torch.int32, device=config.device)
        for window in windows:
            tokens = torch.stack((window.to(index), index, index, index, index, 0 * index), 1)
            batch = Batch(tokens, index.new_tensor([[0, LENGTH, LENGTH, 0]]), index, 0, LENGTH)
            decoder.embed(batch, index)
            decoder.forward(batch)
            logits = torch.empty(LENGTH // 2, spec.vocab_size, device=config.device)
            step = SCORED_ROWS if "cuda" in config.backends else LENGTH
            step = MOST_REFINED_SETS // sets if config.output_head == "split" else step
            for hidden, out in zip(decoder.hidden[SCORED].split(step), logits.split(step), strict=True):
                decoder.logits(hidden, out, sets)
            results.append(logits.log_softmax(1).cpu())
    return results


def perplexity(scores: list[Tensor], windows: Tensor) -> float:
    chosen = [rows.gather(1, window[LENGTH // 2 :, None]) for rows, window in zip(scores, windows, strict=True)]
    return math.exp(-torch.cat(chosen).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--row", action="append", type=json.loads, help="Default: int8 and int4 on load.")
    parser.add_argument("--against", type=json.loads, default={})
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    folder = str(ModelSource(arguments.model).fetch())
    base = EngineConfig(folder, context_length=LENGTH, max_total_tokens=LENGTH, chunked_prefill_size=LENGTH)
    windows = read_windows(folder, arguments.windows)
    expected = logprobs(replace(base, **arguments.against), windows)
    original = perplexity(expected, windows)
    print(f"{len(windows)} windows of Python {platform.python_version()}'s reference; perplexity {original:.3f}\n")
    print("| Settings | Weights in 16-bit engine, MB | Mean KL | Perplexity | Same top token |\n|---|---|---|---|---|")
    for row in arguments.row or [{"quantization": "int8"}, {"quantization": "int4"}]:
        fields = dict(row)
        int8_arithmetic = fields.pop("int8_arithmetic", False)
        sets = GREEDY_SETS if fields.pop("greedy", False) else REFINED_SETS
        config = replace(base, **fields)
        if read_spec(config.model_path).scheme and "quantization" not in row:
            config = replace(config, quantization="int8")  # as `toolkit serve` does
        found = logprobs(config, windows, int8_arithmetic, sets)
        kl = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(expected, found, strict=True)]).mean()
        same = torch.cat([p.argmax(1) == q.argmax(1) for p, q in zip(expected, found, strict=True)]).float().mean()
        size = footprint(read_spec(config.model_path), replace(config, dtype="float16")).weights
        change = perplexity(found, windows) / original - 1
        print(f"| {json.dumps(row)} | {size / 1e6:.1f} | {kl:.4f} | {change:+.2%} | {same:.2%} |", flush=True)


if __name__ == "__main__":
    main()
