"""Runs one op of a back end on random data, and compares the result with the reference op's."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from engine.config import PAGE_SIZE
from engine.errors import OutpostError
from engine.ops.interface import Attention, Batch, Experts, Linear, Matrix, Norm, Ops, Rotary
from engine.ops.low_rank import LowRank
from engine.ops.packed import Packed
from engine.ops.reference import ReferenceOps
from engine.ops.reference.loading import empty_packed, round_to_nearest
from engine.ops.reference.rounded import rounded_linear
from engine.ops.sampling import pack_row
from engine.scheduling.request import Request, SamplingParams
from engine.specs.layers import Activation

REFERENCE = ReferenceOps()


@dataclass
class Comparison:
    """Each method raises OutpostError on a mismatch. Outputs and unused cache start as NaN, so misuse shows."""

    ops: Ops
    dtype: torch.dtype
    device: str

    def __post_init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)

    def embed(self, tokens: int, rows: int, columns: int, bits: int = 16) -> None:
        table, batch = self._matrix(rows, columns, bits), self._batch([(tokens, tokens)], padding=1)
        batch.tokens[:tokens, 0] = self._ints([-2, rows - 1, *range(5, rows, 7)][:tokens])
        results = []
        for ops in (self.ops, REFERENCE):
            history, out = self._ints([0] * PAGE_SIZE * len(batch.pages)), self._nans(tokens + 1, columns)
            ops.embed(table, batch, self._ints([3, 8]), history, out, 1.5)
            results.append((out, history))
        self._compare("embed", results[0][0], results[1][0])
        self._require(torch.equal(results[0][1], results[1][1]), "embed", "other ids")

    def rotary(self, tokens: int, head_dim: int) -> None:
        pairs, batch = head_dim // 2, self._batch([(tokens, tokens)])
        batch.tokens[:, 2:5] = torch.randint(100_000, (tokens, 3), generator=self._random)
        frequencies = 1e6 ** -(torch.arange(pairs, device=self.device) / pairs)
        rotary = Rotary(frequencies, self._ints([pair % 3 for pair in range(pairs)]), gain=1.2)
        found, expected = self._nans(2, tokens, head_dim).float()
        self.ops.rotary(rotary, batch, found)
        REFERENCE.rotary(rotary, batch, expected)
        self._compare("rotary", found, expected, torch.float32)

    def linear(self, tokens: int, rows: int, columns: int, bits: int = 16, group: int = 32, features: str = "") -> None:
        """`features` may name: int8, norm, bias, order, strided, an activation, and gated or any of add and float."""
        weight = self._matrix(rows, columns, bits, group)
        if "order" in features and isinstance(weight, Packed):
            weight = replace(weight, order=self._ints(torch.randperm(columns, generator=self._random).tolist()))
        named = [name for name in get_args(Activation) if name in features.split()]
        activation = named[0] if named else "silu" if "gated" in features else "none"
        layer = Linear(weight, self._normal(rows) if "bias" in features else None, "gated" in features, activation)
        norm = Norm(1 + self._normal(columns) / 4, 1e-2) if "norm" in features else None
        x = self._normal(tokens, columns) * (1 + self._normal(tokens, 1).abs())
        width, margin = rows // 2 if layer.gated else rows, 8 if "strided" in features else 0
        found = self._normal(tokens, margin + width)
        if "add" not in features:
            found[:, margin:] = torch.nan
        found = found.float() if "float" in features else found
        expected = found.clone()
        self.ops.linear(x, layer, found[:, margin:], norm, "add" in features)
        reference = rounded_linear if "int8" in features else REFERENCE.linear
        reference(x, layer, expected[:, margin:], norm, "add" in features)
        self._compare("linear", found, expected)

    def adapted_linear(self, bits, chosen, part_rows, columns, rank, gate="none"):
        """A layer of several parts follows a norm, one of one part is added, and one with a `gate` is gated."""
        tokens, rows, count, gated = len(chosen), sum(part_rows), max(*chosen, 1), gate != "none"
        layer = Linear(self._matrix(rows, columns, bits), self._normal(rows), gated, gate)
        down = self._normal(count, len(part_rows) * rank, columns).mul_(columns**-0.5)
        up = self._normal(count, rows, rank).mul_(rank**-0.5)
        norm = Norm(1 + self._normal(columns) / 4, 1e-2) if len(part_rows) > 1 else None
        x, before, results = self._normal(tokens, columns).mul_(3), self._normal(tokens, rows), []
        for ops in (self.ops, REFERENCE):
            update = LowRank(down, up, part_rows, self._ints(chosen), self._nans(tokens * rows))
            results.append(self._nans(tokens, rows // 2 if gated else rows) if norm else before.clone())
            ops.adapted_linear(x, layer, update, results[-1], norm, add=norm is None)
        self._compare("adapted_linear", *results)

    def add_norm(self, tokens: int, columns: int) -> None:
        x, norm, found = (
            3 * self._normal(tokens, columns),
            Norm(self._normal(columns), 1e-2),
            self._normal(tokens, columns),
        )
        expected = found.clone()
        self.ops.add_norm(x, norm, found)
        REFERENCE.add_norm(x, norm, expected)
        self._compare("add_norm", found, expected)

    def experts(
        self, tokens: int, count: int, fan: int, width: int, inner: int, bits: int = 16, shared: bool = False
    ) -> None:
        stacks = self._matrix(count * 2 * inner, width, bits), self._matrix(count * width, inner, bits)
        layer, norm = Experts(*stacks, count, fan, renormalize=not shared), Norm(2 + self._normal(width) / 4, 1e-2)
        logits = torch.randn(tokens, count + shared, generator=self._random).to(self.device)
        logits[:, 1] += 2  # a favourite, whose choices fill several groups
        found, result = self._normal(tokens, width) / 4, self._normal(tokens, width) if shared else None
        expected = found.clone()
        self.ops.experts(found, norm, logits, layer, result)
        REFERENCE.experts(expected, norm, logits, layer, result)
        self._compare("experts", found, expected)

    def attention(
        self,
        sequences: Sequence[tuple[int, int]],
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int | None = None,
        features: str = "",
    ) -> None:
        """`sequences` gives new tokens and total length, decodes first. `features`: norm, int8, padded, ahead."""
        batch = self._batch(sequences, padding=2 * ("padded" in features))
        real = sum(count for count, _ in sequences)
        if "ahead" in features:  # a two-way span in the last sequence, short of its ends
            span = sequences[-1][0] - 4
            batch.tokens[real - 2 - span : real - 2, 5] = self._ints(range(span - 1, -1, -1))
        qkv = self._normal(len(batch.tokens), (heads + 2 * kv_heads) * head_dim)
        angles = self._normal(len(qkv), head_dim // 2).float()
        rotation = torch.cat((angles.cos(), angles.sin()), 1)
        cache = self._nans(2, len(batch.pages), PAGE_SIZE, kv_heads, head_dim)
        for tokens, slots in batch.layout:
            past = slots[: tokens.start - tokens.stop]
            cache.flatten(1, 2)[:, past] = self._normal(2, len(past), kv_heads, head_dim)
        state = [cache]
        if "int8" in features:
            state = [
                (40 * cache.nan_to_num()).clamp(-127, 127).to(torch.int8),
                0.02 + cache[..., 0].float().abs() / 100,
            ]
        norms = [Norm(1 + self._normal(head_dim) / 4, 1e-2) if "norm" in features else None for _ in range(2)]
        results = []
        for ops in (self.ops, REFERENCE):
            (keys, values), *scales = (part.clone() for part in state)
            layer = Attention(keys, values, 1.3 * head_dim**-0.5, window, norms[0], norms[1], *itertools.chain(*scales))
            out = self._nans(len(qkv), heads * head_dim)
            ops.attention(qkv.clone(), rotation, layer, batch, out)
            stored = torch.stack((keys, values)) * (scales[0][..., None] if scales else 1)
            results.append((out[:real], stored.nan_to_num(7).flatten(0, 2)))
        for found, expected in zip(*results, strict=True):
            self._compare("attention", found, expected, torch.bfloat16 if "int8" in features else None)

    def varlen_attention(self, lengths: Sequence[int], heads: int, head_dim: int) -> None:
        q, k, v = self._normal(sum(lengths), 3, heads, head_dim).unbind(1)
        starts = self._ints([0, *itertools.accumulate(lengths)])
        found, expected = self._nans(2, *q.shape)
        self.ops.varlen_attention(q, k, v, starts, max(lengths), found)
        REFERENCE.varlen_attention(q, k, v, starts, max(lengths), expected)
        self._compare("varlen_attention", found, expected)

    def sample(self, settings: Sequence[SamplingParams], vocabulary: int, logits: Tensor | None = None) -> list[int]:
        logits = 2 * self._normal(len(settings), vocabulary).float() if logits is None else logits.to(self.device)
        length, rows = 40, bytearray()
        batch = self._batch([(1, length)] * len(settings))
        history = self._ints([0] * PAGE_SIZE * len(batch.pages))
        for index, (params, (_, slots)) in enumerate(zip(settings, batch.layout, strict=True)):
            likeliest = logits[index].nan_to_num().topk(12).indices.int()  # so that penalties change the draw
            history[slots] = likeliest[torch.randint(12, (length,), generator=self._random)]
            request = Request("check", [0] * 25, params, deliver=print)
            request.seed = index
            rows += pack_row(request, int(batch.sequences[index, 3]), length)
        draws = torch.frombuffer(rows, dtype=torch.int32).to(self.device)
        found, expected = self._ints([-7] * len(settings)), self._ints([-7] * len(settings))
        self.ops.sample(logits.clone(), draws, batch, history, found)
        REFERENCE.sample(logits.clone(), draws, batch, history, expected)
        self._require(torch.equal(found, expected), "sample", f"{found.tolist()}, not {expected.tolist()}")
        return found.tolist()

    def _batch(self, sequences: Sequence[tuple[int, int]], padding: int = 0) -> Batch:
        """Pages are scattered, and padded as for a graph."""
        needed = [-(-length // PAGE_SIZE) for _, length in sequences]
        pages = random.Random(0).sample(range(sum(needed)), sum(needed))
        tokens: list[list[int]] = []
        rows = []
        for (count, length), first in zip(sequences, itertools.accumulate([0, *needed]), strict=False):
            rows.append([len(tokens), count, length, first])
            for index in range(length - count, length):
                tokens.append(
                    [0, pages[first + index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE, index, index, index, 0]
                )
        counts = [count for count, _ in sequences]
        return Batch(
            self._ints(tokens + [[0, -1, 0, 0, 0, 0]] * padding),
            self._ints(rows + [[0] * 4] * padding),
            self._ints(pages),
            decodes=counts.count(1) + padding * (max(counts) == 1),
            longest_query=max(counts) + padding,
        )

    def _matrix(self, rows: int, columns: int, bits: int, group: int = 32) -> Matrix:
        weight = self._normal(rows, columns).mul_(columns**-0.5)
        if bits == 16:
            return weight
        packed = empty_packed(rows, columns, bits, group, self.dtype, weight.device)
        packed.store(*round_to_nearest(weight, bits, group, self.dtype))
        return packed

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.device, self.dtype)

    def _nans(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)

    def _ints(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _compare(self, op: str, found: Tensor, expected: Tensor, precision: torch.dtype | None = None) -> None:
        """No value may be off by more than a few roundings of its row's largest."""
        found, expected = found.float().flatten(1), expected.float().flatten(1)
        error = float(((found - expected).abs().amax(1) / expected.abs().amax(1)).max())
        self._require(error <= 5 * torch.finfo(precision or self.dtype).eps + 1e-6, op, f"an error of {error:.2g}")

    def _require(self, holds: bool, op: str, instead: str) -> None:
        if not holds:
            raise OutpostError(
                f"The {op} op does not match the reference in {self.dtype}: it gave {instead}.",
                "Build the kernels again with `toolkit build`. If it persists, report it with `toolkit env`.",
            )
