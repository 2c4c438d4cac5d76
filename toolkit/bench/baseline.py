"""Times transformers' own `generate` on the same model, device and type."""

import time
from typing import Any

import torch
import transformers

from engine.config import EngineConfig
from toolkit.bench.offline import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts


class _Clock:
    """A streamer: `generate` hands it the prompt, and then each token once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


class Baseline:
    def __init__(self, config: EngineConfig) -> None:
        dtype, auto = getattr(torch, config.dtype), transformers.AutoModelForCausalLM
        self._model: Any
        if config.load_format == "dummy":
            with torch.device(config.device):
                self._model = auto.from_config(transformers.AutoConfig.from_pretrained(config.model_path), dtype=dtype)
        else:
            self._model = auto.from_pretrained(config.model_path, dtype=dtype)
        self._model.to(config.device).eval()
        self._model.generation_config = transformers.GenerationConfig()  # greedy, and with no end token
        # On a GPU, `generate` compiles the decode step when its cache is static.
        self._cache = "static" if config.device == "cuda" else "dynamic"
        self.method = "static cache, compiled" if config.device == "cuda" else "dynamic cache"

    def decode_rate(self, prompts: Prompts) -> float:
        prompt, clock = torch.tensor([prompts(PROMPT_TOKENS)], device=self._model.device), _Clock()
        self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=OUTPUT_TOKENS,
            cache_implementation=self._cache,
            streamer=clock,
        )
        return (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])
