"""transformers' own decoder, as the runtime's `Decoder`. Each family's subclass adds what is particular to it."""

from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.hosted.attention import HostedStep, paged
from engine.hosted.weights import build
from engine.memory.hosted import hosted_cache_buffers
from engine.ops.interface import Batch, Ops
from engine.specs.model import ModelSpec

NEVER = -1e9
"""The logit of a token that a reply may not hold."""
PAGED_ATTENTION = "outpost_paged"
transformers.AttentionInterface.register(PAGED_ATTENTION, paged)


class HostedDecoder:
    step_class: type[HostedStep] = HostedStep

    @classmethod
    def build_parts(cls, spec: ModelSpec) -> dict[str, nn.Module]:
        """Its modules, with no weights yet, by their names in the checkpoint."""
        hosted = spec.hosted
        assert hosted
        model = build(hosted.stem, hosted.config, attn_implementation=PAGED_ATTENTION, experts_implementation="eager")
        parts = {"model": model}
        if not spec.tied_head:
            parts["lm_head"] = nn.Linear(spec.hidden_size, model.config.vocab_size, bias=False, device="meta")
        return parts

    def __init__(self, spec: ModelSpec, config: EngineConfig, ops: Ops, parts: Any) -> None:
        """`parts` has what `build_parts` gave, loaded."""
        assert spec.hosted
        self._hosted, self._ops, self._model = spec.hosted, ops, parts.model
        self._embedding: Tensor = self._model.embed_tokens.weight
        self._head = self._embedding[: self._model.config.vocab_size] if spec.tied_head else parts.lm_head.weight
        cache = current_device(config).allocate(hosted_cache_buffers(spec.hosted, config, config.pages))
        self._cache, self.history = cache["entries"], cache["history"]
        self.hidden = self._embedding.new_zeros(config.chunked_prefill_size, spec.hidden_size)

    def embed(self, batch: Batch, sampled: Tensor) -> None:
        self._ops.embed(self._embedding, batch, sampled, self.history, self.hidden[: len(batch.tokens)])

    def forward(self, batch: Batch, depth: int | None = None, early: Tensor | None = None) -> None:
        hidden = self.hidden[: len(batch.tokens)]
        step = self.step_class(self._hosted.layers, self._cache, batch.layout)
        hidden.copy_(self._run_layers(hidden, step, depth))

    def _run_layers(self, hidden: Tensor, step: HostedStep, depth: int | None, **inputs: Tensor) -> Tensor:
        """And the last norm. `inputs` are further arguments for transformers' model."""
        model, all_layers = self._model, self._model.layers
        try:
            model.layers = all_layers[:depth] if depth else all_layers
            output = model(
                inputs_embeds=hidden[None], position_ids=step.positions[None], use_cache=False, step=step, **inputs
            )
        finally:
            model.layers = all_layers
        normed: Tensor = output.last_hidden_state[0]
        return normed

    def logits(self, hidden: Tensor, out: Tensor, sets: int | None = None) -> None:
        vocabulary = len(self._head)
        out[:, :vocabulary] = F.linear(hidden, self._head)
        out[:, vocabulary:] = NEVER
        if cap := getattr(self._model.config, "final_logit_softcapping", None):
            out.div_(cap).tanh_().mul_(cap)
