"""The one decoder that serves every native family, with its KV cache and its activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.config import PAGE_SIZE, EngineConfig
from engine.models.spec import ModelSpec
from engine.models.weights import Weights
from engine.ops.interface import Attention, Batch, Ops, Rotary


class Decoder:
    def __init__(self, spec: ModelSpec, config: EngineConfig, weights: Weights, ops: Ops) -> None:
        self.weights, self.ops = weights, ops
        device = torch.device(config.device)

        def empty(*shape: int, dtype: torch.dtype = getattr(torch, config.dtype)) -> Tensor:  # noqa: B008
            return torch.empty(shape, dtype=dtype, device=device)

        self.rotary = Rotary(
            torch.tensor(spec.rope.frequencies, dtype=torch.float32, device=device),
            torch.tensor(spec.rope.axes, dtype=torch.int32, device=device),
            spec.rope.gain,
        )
        heads = (spec.layers, 2, config.pages, PAGE_SIZE, spec.kv_heads)
        if config.kv_cache_dtype == "int8":
            cache, scales = empty(*heads, spec.head_dim, dtype=torch.int8), empty(*heads, dtype=torch.float32)
        else:
            cache, scales = empty(*heads, spec.head_dim), None
        self.attention = [
            Attention(
                keys=cache[index, 0],
                values=cache[index, 1],
                scale=spec.head_dim**-0.5,
                window=spec.windows[index],
                q_norm=layer.q_norm,
                k_norm=layer.k_norm,
                key_scales=None if scales is None else scales[index, 0],
                value_scales=None if scales is None else scales[index, 1],
            )
            for index, layer in enumerate(weights.layers)
        ]
        tokens = config.chunked_prefill_size
        self.hidden = empty(tokens, spec.hidden_size).zero_()
        """The residual stream: embeddings before `forward`, and what `logits` takes after it."""
        self._activations = (
            empty(tokens, spec.head_dim, dtype=torch.float32),
            empty(tokens, spec.qkv_size),
            empty(tokens, spec.heads * spec.head_dim),
            empty(tokens, spec.intermediate_size),
        )

    def forward(self, batch: Batch, depth: int | None = None, early: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """Runs the layers, or the first `depth` of them, over `hidden`.

        `early` pairs rows of `hidden` with what to add to them after each of the first layers.
        """
        ops = self.ops
        hidden, rotation, qkv, attended, inner = (
            buffer[: len(batch.tokens)] for buffer in (self.hidden, *self._activations)
        )
        ops.rotary(self.rotary, batch, rotation)
        for index, (layer, attention) in enumerate(zip(self.weights.layers[:depth], self.attention, strict=False)):
            ops.linear(hidden, layer.qkv, qkv, norm=layer.attention_norm)
            ops.attention(qkv, rotation, attention, batch, attended)
            ops.linear(attended, layer.output, hidden, add=True)
            ops.linear(hidden, layer.gate_up, inner, norm=layer.mlp_norm)
            ops.linear(inner, layer.down, hidden, add=True)
            for rows, features in early:
                if index < len(features):
                    rows.add_(features[index])

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.ops.linear(hidden, self.weights.head, out, norm=self.weights.norm)
