"""What an unmerged rank-16 adapter on every projection costs Qwen3-1.7B in 4 bits, with Orin's code on few SMs.

Usage: python benchmarks/adapters.py [SMS [driver|torch]]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from apart import apart
from safetensors.numpy import save_file

import toolkit
from engine.specs.decoder_tensors import decoder_tensors
from engine.specs.model import read_spec
from engine.specs.tensors import LinearSpec, entries
from toolkit.bench.offline import Prompts, decode_rate, typical

SHAPE = Path(__file__).parent / "shapes" / "qwen3-1.7b"
RANK = 16


def write_adapter(folder: Path) -> None:
    random, tensors = np.random.default_rng(0), {}
    for layer in entries(decoder_tensors(read_spec(SHAPE))["layers"]):
        if isinstance(layer, LinearSpec):
            for module, rows in layer.matrix.parts:
                for name, shape in (("A", (RANK, layer.matrix.columns)), ("B", (rows, RANK))):
                    values = random.normal(0, 0.01, shape).astype(np.float16)
                    tensors[f"base_model.model.{module}.lora_{name}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def rates(settings: dict, lora_path: str | None = None) -> list[float]:
    with toolkit.start_engine(SHAPE, "orin", **settings) as engine:
        engine.generate = partial(engine.generate, lora_path=lora_path)
        prompts = Prompts(engine.core.spec.vocab_size)
        return [typical(partial(decode_rate, engine, prompts, requests), 3) for requests in (1, 8)]


def main(sm_count: str = "8", runtime: str = "auto") -> None:
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "quantization": "int4", "sm_count": sm_count}
    settings |= {"runtime": runtime, "max_total_tokens": 8192, "max_running_requests": 8}
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder))
        alone, adapted = apart(rates, settings), apart(rates, settings | {"lora_paths": [f"tuned={folder}"]}, "tuned")
    for label, before, after in zip(("one request", "eight requests"), alone, adapted, strict=True):
        print(f"{label:16}{before:.1f} tokens/s, and {after:.1f} with the adapter: {1 - after / before:.1%} less")


if __name__ == "__main__":
    main(*sys.argv[1:])
