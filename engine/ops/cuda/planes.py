"""Launches the `refine` op."""

from engine.device.interface import Buffer
from engine.memory.backends import FLOAT
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.linear import LinearArgs, LinearLauncher
from engine.ops.cuda.structs import describe
from engine.ops.interface import Linear, Norm
from engine.ops.packed import Packed

WARPS_SHIFT = 3
WARPS = 1 << WARPS_SHIFT
THREADS = 32 * WARPS
BEST_BYTES = 8
"""A score and its token."""


class RefineLauncher:
    def __init__(self, kernels: Kernels, linear: LinearLauncher, dtype: str) -> None:
        self._kernels, self._linear, self._dtype = kernels, linear, dtype

    def __call__(self, x: Buffer, norm: Norm, low: Packed, logits: Buffer, sets: int | None) -> None:
        if sets:
            self._likeliest(x, norm, low, logits, sets)
        else:
            self._linear(x, Linear(low), logits, norm, add=True)

    def _likeliest(self, x: Buffer, norm: Norm, low: Packed, logits: Buffer, sets: int) -> None:
        rows, columns = x.shape
        args = LinearArgs(
            matrix=describe(low)[0],
            x=x.data_ptr(),
            norm=norm.weight.data_ptr(),
            out=logits.data_ptr(),
            out_stride=logits.stride(0),
            stage_shift=WARPS_SHIFT,
            eps=norm.eps,
        )
        grid, shared = (sets // WARPS, rows, 1), THREADS * BEST_BYTES + WARPS * FLOAT + columns * x.itemsize
        self._kernels.launch("planes", f"refine_{self._dtype}", grid, THREADS, args, shared)
