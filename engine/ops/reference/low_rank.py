"""The op of adapters. It never reads the device's memory on the host, so a graph can replay it."""

import torch
from torch import Tensor

from engine.ops.interface import Linear, Norm
from engine.ops.low_rank import LowRank
from engine.ops.reference.decoder import ACTIVATIONS, DecoderReference


class LowRankReference(DecoderReference):
    def adapted_linear(
        self, x: Tensor, layer: Linear, update: LowRank, out: Tensor, norm: Norm | None = None, add: bool = False
    ) -> None:
        results = update.pairs(len(x)) if layer.gated else out
        self.linear(x, Linear(layer.weight, layer.bias), results, norm, add)
        if norm:
            wide = x.float()
            x = (wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()).to(x.dtype)
        parts = (results[:, 0::2], results[:, 1::2]) if layer.gated else results.split(list(update.part_rows), 1)
        for number, (down, up) in enumerate(zip(update.down, update.up, strict=True), 1):
            low = torch.where(update.chosen[: len(x), None] == number, x @ down.T, 0)
            for part, own, rows in zip(parts, low.chunk(len(parts), 1), up.split(list(update.part_rows)), strict=True):
                part += own @ rows.T
        if layer.gated:
            torch.mul(ACTIVATIONS[layer.activation](parts[0]), parts[1], out=out)
