"""Launches the `adapted_linear` op: one kernel for up to eight tokens, and for more a second one after `linear`."""

import itertools
from ctypes import Structure
from dataclasses import dataclass

from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.packing import UNIT_COLUMNS
from engine.ops.cuda.epilogue import ACTIVATIONS, ActivationArgs, epilogue_of
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.linear import MOST_WARPS, OCTET, LinearArgs, LinearLauncher, plan
from engine.ops.cuda.structs import address, describe, fields
from engine.ops.interface import Linear, Norm
from engine.ops.low_rank import LowRank
from engine.ops.packed import Packed
from engine.specs.unmerged import COLUMN_RUN, MOST_PARTS, RANK_TILE

FEWEST_WARPS = 4
FUSED_RANK = 64
"""In one kernel, every block reads all of `down`. Past this rank, that would be more than its share of the base."""


class UpdateArgs(Structure):
    _fields_ = fields("x down up adapters", "tokens columns rank rows parts second third fourth normed", "eps")


class LowRankArgs(Structure):
    _fields_ = (("update", UpdateArgs), ("activation", ActivationArgs), *fields("pairs out", "out_stride"))


class AdaptedArgs(Structure):
    _fields_ = (("linear", LinearArgs), ("update", UpdateArgs), *fields("", "place"))


@dataclass(frozen=True)
class LowRankLauncher:
    kernels: Kernels
    linear: LinearLauncher
    dtype: str

    def __call__(
        self, x: Buffer, layer: Linear, update: LowRank, out: Buffer, norm: Norm | None = None, add: bool = False
    ) -> None:
        args = _describe_update(x, update, norm)
        reorders = isinstance(layer.weight, Packed) and layer.weight.order is not None
        if args.tokens <= OCTET and args.columns % UNIT_COLUMNS == 0 and args.rank <= FUSED_RANK and not reorders:
            self._together(x, layer, args, out, norm, add)
            return
        pairs = update.pairs(args.tokens) if layer.gated else None
        self.linear(x, Linear(layer.weight, layer.bias), out if pairs is None else pairs, norm, add)
        self._after(args, layer, pairs, out)

    def _together(
        self, x: Buffer, layer: Linear, update: UpdateArgs, out: Buffer, norm: Norm | None, add: bool
    ) -> None:
        kernels, bits, room = self.kernels, describe(layer.weight)[1], _shared_bytes(update, MOST_WARPS)
        shape = update.rows, update.columns, bits, update.tokens
        how = plan(*shape, norm is not None, kernels.sm_count, kernels.overlaps, room, layer.gated)
        base = self.linear.few_tokens_args(x, layer, out, norm, epilogue_of(layer, out, add), how)
        args = AdaptedArgs(linear=base, update=update, place=how.shared)
        name, grid = f"adapted_{bits}_{self.dtype}", (how.blocks, 1, 1)
        kernels.launch("low_rank", name, grid, 32 * how.warps, args, how.shared + _shared_bytes(update, how.warps))

    def _after(self, update: UpdateArgs, layer: Linear, pairs: Buffer | None, out: Buffer) -> None:
        args = LowRankArgs(
            update=update,
            activation=ACTIVATIONS[layer.activation],
            pairs=address(pairs),
            out=out.data_ptr(),
            out_stride=out.stride(0),
        )
        runs, tiles = ceil_div(update.tokens, OCTET), out.shape[1] // RANK_TILE
        warps = min(max(update.columns // COLUMN_RUN, FEWEST_WARPS), MOST_WARPS)
        # Every share repeats the first product, so there are no more than give each warp one tile.
        grid = (min(max(self.kernels.sm_count // runs, 1), ceil_div(tiles, warps)), runs, 1)
        self.kernels.launch("low_rank", f"low_rank_{self.dtype}", grid, 32 * warps, args, _shared_bytes(update, warps))


def _describe_update(x: Buffer, update: LowRank, norm: Norm | None) -> UpdateArgs:
    (tokens, columns), (_, rows, rank), parts = x.shape, update.up.shape, len(update.part_rows)
    second, third, fourth, _ = *itertools.accumulate(update.part_rows), *[rows] * (MOST_PARTS - parts)
    return UpdateArgs(
        x=x.data_ptr(),
        down=update.down.data_ptr(),
        up=update.up.data_ptr(),
        adapters=update.chosen.data_ptr(),
        tokens=tokens,
        columns=columns,
        rank=rank,
        rows=rows,
        parts=parts,
        second=second,
        third=third,
        fourth=fourth,
        normed=norm is not None,
        eps=norm.eps if norm else 0,
    )


def _shared_bytes(update: UpdateArgs, warps: int) -> int:
    """The tokens' 16-bit results of the first product; and each warp's float32 sums for a tile a part, and squares."""
    return int(OCTET * (2 * update.parts * update.rank + 4 * warps * (update.parts * RANK_TILE + 1)))
