"""Attention over one tile of keys at a time, which the paged and the varlen kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """Every GPU gets the same tiles, so they fit the 99 KiB of shared memory that the smallest gives a block."""

    rows: int
    keys: int
    channels: int
    warps: int


def plan_tile(head_dim: int, decode: bool = False) -> Tile:
    """A tensor-core product is at least 16 by 16. Wide heads get fewer rows, so that their sums stay in registers."""
    channels = max(1 << (head_dim - 1).bit_length(), 16)
    keys = 64 if channels <= 128 else 32
    if decode:
        return Tile(16, keys, channels, warps=4)
    return Tile(128, keys, channels, warps=8) if channels <= 128 else Tile(64, keys, channels, warps=4)


@triton.jit
def begin(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's highest score, sum of weights and weighted sum of values.

    The highest starts finite, so that a row which sees none of a tile's keys never subtracts infinity from itself.
    """
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, CHANNELS], tl.float32)


@triton.jit
def absorb(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a tile of keys and values to what `begin` made. `scale` includes log2(e)."""
    scores = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - raised[:, None])
    fade = tl.exp2(highest - raised)
    return raised, total * fade + tl.sum(weights, 1), tl.dot(weights.to(v.dtype), v, result * fade[:, None])
