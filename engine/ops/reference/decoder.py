"""The ops of a decoder's layers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.memory.packing import REFINED_IN_A_SET, slab_rows
from engine.ops.interface import Attention, Batch, Experts, Linear, Matrix, Norm, Rotary, referred_place
from engine.ops.packed import Packed
from engine.specs.layers import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": partial(F.silu, inplace=True),
    "gelu": torch.ops.aten.gelu_,
    "gelu_pytorch_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "quick_gelu": lambda x: F.silu(x.mul_(1.702), inplace=True).div_(1.702),
}
"""In place."""


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype) * norm.weight


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x: [tokens, heads, head_dim]. Channel i pairs with channel i + head_dim / 2."""
    (first, second), (cos, sin) = x.chunk(2, -1), rotation[:, None].chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def _share(stack: Matrix, index: int, count: int) -> Matrix:
    start, stop = (stack.shape[0] // count * each for each in (index, index + 1))
    return stack.slab(start, stop) if isinstance(stack, Packed) else stack[start:stop]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None) -> Tensor:
    """All are [tokens, heads, head_dim]."""
    # Each KV head is a batch of its own. With `enable_gqa`, torch 2.8 on a CPU would hold all the scores at once.
    q = q.transpose(0, 1).unflatten(0, (k.shape[1], -1))
    k, v = (part.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for part in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).flatten(0, 1).transpose(0, 1)


class _Cache:
    """A layer's keys or values by slot. In int8, each head of each token has its own scale."""

    def __init__(self, pages: Tensor, scales: Tensor | None) -> None:
        self.heads = pages.flatten(0, 1)
        self.scales = None if scales is None else scales.flatten(0, 1)[..., None]

    def write(self, slots: Tensor, heads: Tensor) -> None:
        if self.scales is not None:
            self.scales[slots] = scales = heads.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / 127
            heads = (heads / scales).round().to(torch.int8)
        self.heads.index_copy_(0, slots, heads)

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        heads = self.heads.index_select(0, slots)
        return heads if self.scales is None else (heads * self.scales[slots]).to(dtype)


class DecoderReference:
    def embed(
        self, table: Matrix, batch: Batch, sampled: Tensor, history: Tensor, out: Tensor, gain: float = 1
    ) -> None:
        ids, slots = batch.tokens[:, 0], batch.tokens[:, 1]
        ids = torch.where(ids < 0, sampled[referred_place(ids).clamp(min=0)].clamp(min=0), ids)
        history[slots[slots >= 0]] = ids[slots >= 0]
        torch.mul(table.lookup(ids) if isinstance(table, Packed) else table[ids], gain, out=out)

    def rotary(self, rotary: Rotary, batch: Batch, out: Tensor) -> None:
        angles = batch.tokens[:, 2:][:, rotary.axes] * rotary.frequencies
        torch.mul(torch.cat((angles.cos(), angles.sin()), -1), rotary.gain, out=out)

    def linear(self, x: Tensor, layer: Linear, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
        x, weight = rms_norm(x, norm), layer.weight
        if isinstance(weight, Packed):
            x = x if weight.order is None else x[:, weight.order]
            step = slab_rows(weight.shape[1])
            y = x.new_empty(len(x), weight.rows)
            for row in range(0, weight.rows, step):
                y[:, row : row + step] = self.slab_product(x, weight.slab(row, row + step))
            y = y if layer.bias is None else y.add_(layer.bias)
        else:
            y = F.linear(x, weight, layer.bias)
        activate = ACTIVATIONS[layer.activation]
        y = activate(y[:, 0::2].contiguous()).mul_(y[:, 1::2]) if layer.gated else activate(y)
        if add:
            out.add_(y)
        else:
            out.copy_(y)

    def slab_product(self, x: Tensor, slab: Packed) -> Tensor:
        return F.linear(x, slab.unpack())

    def refine(self, x: Tensor, norm: Norm, low: Packed, logits: Tensor, sets: int | None) -> None:
        rows, vocabulary = logits.shape
        gains = logits.new_empty(rows, vocabulary)
        self.linear(x, Linear(low), gains, norm)
        if sets:
            dealt = F.pad(logits, (0, -vocabulary % sets), value=-torch.inf).view(rows, -1, sets)
            ranks = dealt.argsort(dim=1, descending=True, stable=True).argsort(dim=1).flatten(1)
            gains[ranks[:, :vocabulary] >= REFINED_IN_A_SET] = 0
        logits += gains

    def add_norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.add_(rms_norm(x, norm))

    def add(self, x: Tensor, out: Tensor) -> None:
        out.add_(x)

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x[rows])

    def pick(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        torch.index_select(x, 1, columns, out=out)

    def multiply(self, factors: Tensor, out: Tensor, sigmoid: bool = False) -> None:
        out.view(factors.shape).mul_(factors.float().sigmoid() if sigmoid else factors)

    def scale(self, x: Tensor, gain: float) -> None:
        x.mul_(gain)

    def clamp(self, x: Tensor, bounds: Sequence[float], out: Tensor, gelu: bool = False) -> None:
        low, high = bounds
        ACTIVATIONS["gelu_pytorch_tanh" if gelu else "none"](torch.clamp(x, low, high, out=out))

    def experts(self, x: Tensor, norm: Norm, logits: Tensor, layer: Experts, shared: Tensor | None) -> None:
        weights, chosen = logits[:, : layer.count].softmax(-1).topk(layer.fan)
        weights = weights / weights.sum(-1, keepdim=True) if layer.renormalize else weights
        normed, total = rms_norm(x, norm), x.to(torch.float32, copy=True)
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate_up, down = (_share(stack, expert, layer.count) for stack in (layer.gate_up, layer.down))
            inner, result = x.new_empty(len(tokens), down.shape[1]), x.new_empty(len(tokens), x.shape[1])
            self.linear(normed[tokens], Linear(gate_up, gated=True, activation="silu"), inner)
            self.linear(inner, Linear(down), result)
            total[tokens] += weights[tokens, ranks, None] * result
        x.copy_(total if shared is None else total.addcmul_(logits[:, -1:].sigmoid(), shared))

    def attention(self, qkv: Tensor, rotation: Tensor, layer: Attention, batch: Batch, out: Tensor) -> None:
        keys, values = _Cache(layer.keys, layer.key_scales), _Cache(layer.values, layer.value_scales)
        kv_heads, head_dim = layer.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, head_dim)
        q = rotate(rms_norm(heads[:, : out.shape[1] // head_dim], layer.q_norm), rotation)
        if not layer.borrowed:
            k, v = rotate(rms_norm(heads[:, -2 * kv_heads : -kv_heads], layer.k_norm), rotation), heads[:, -kv_heads:]
            for tokens, slots in batch.layout:
                fresh = slots[tokens.start - tokens.stop :]
                keys.write(fresh, k[tokens])
                values.write(fresh, v[tokens])
        for tokens, slots in batch.layout:
            count, mask = tokens.stop - tokens.start, None
            if layer.window:
                slots = slots[-(layer.window + count - 1) :]
            if count > 1:
                keys_at = torch.arange(len(slots), device=qkv.device)
                own = keys_at[-count:, None]
                mask = keys_at <= own + batch.tokens[tokens, 5:]
                mask = mask.logical_and_(keys_at > own - layer.window) if layer.window else mask
            seen = keys.read(slots, q.dtype), values.read(slots, q.dtype)
            out[tokens] = attend(q[tokens], *seen, mask, layer.scale).flatten(1)
