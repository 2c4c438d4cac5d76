"""Products through cuBLAS, where its Hopper instructions beat our kernel. Only the torch runtime imports this.

No graph covers a long prefill, so there the host must keep ahead of the GPU. Each view of a tensor costs it a few
microseconds: `as_strided` makes in one call what slicing, reshaping and transposing would in three.
"""

from ctypes import Structure

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.memory.packing import TILE_ROWS, UNIT_COLUMNS
from engine.ops.cuda.epilogue import ACTIVATIONS, ActivationArgs
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.structs import MatrixView, describe_slab, fields
from engine.ops.interface import Linear, Matrix
from engine.ops.packed import Packed
from engine.ops.reference.decoder import ACTIVATIONS as TORCH_ACTIVATIONS

OUR_TOKENS = {16: 32, 8: 128, 4: 320}
"""By bits, the most tokens at which our kernels are faster. Going through cuBLAS costs a packed weight four more
bytes, written and read back in 16 bits, and the host more launches."""


class GateArgs(Structure):
    _fields_ = (("activation", ActivationArgs), *fields("pairs out", "columns out_stride"))


class UnpackArgs(Structure):
    _fields_ = (("matrix", MatrixView), *fields("out"))


class CublasLauncher:
    def __init__(self, kernels: Kernels, buffers: dict[str, Tensor], dtype: str) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._wide, self._unpacked = buffers["wide"], buffers["unpacked"]
        if self._wide.is_cuda:  # Its first use may come while a graph is captured, when it can make no handle.
            torch.cuda.current_blas_handle()

    def is_faster(self, layer: Linear, bits: int, tokens: int, add: bool) -> bool:
        """It adds as it multiplies, which leaves no place for an activation."""
        return tokens > OUR_TOKENS[bits] and not (add and layer.activation != "none")

    def __call__(self, x: Tensor, layer: Linear, out: Tensor, add: bool) -> None:
        (rows, columns), tokens = layer.weight.shape, x.shape[0]
        room = self._wide.shape[0] // tokens if layer.gated else rows
        if isinstance(layer.weight, Packed):
            room = min(room, self._unpacked.shape[0] // columns)
        step = rows
        if room < rows:  # equal slabs, in whole tiles of cuBLAS's own where they fit
            whole = 256 if room >= 1024 else TILE_ROWS
            step = ceil_div(ceil_div(rows, ceil_div(rows, room // whole * whole)), whole) * whole
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            weight, bias, y = self._transposed(layer.weight, start, stop), layer.bias, out
            if bias is not None and step < rows:
                bias = bias[start:stop]
            if layer.gated:
                y = self._wide.as_strided((tokens, stop - start), (stop - start, 1))
            elif step < rows:
                y = out[:, start:stop]
            if add:
                (y if bias is None else y.add_(bias)).addmm_(x, weight)
            elif bias is not None:
                torch.addmm(bias, x, weight, out=y)
            elif y.dtype == x.dtype:
                torch.mm(x, weight, out=y)
            else:
                torch.mm(x, weight, y.dtype, out=y)
            if layer.gated:
                width = (stop - start) // 2
                args = GateArgs(
                    pairs=y.data_ptr(),
                    out=out.data_ptr() + start // 2 * out.itemsize,
                    columns=width,
                    out_stride=out.stride(0),
                    activation=ACTIVATIONS[layer.activation],
                )
                self._kernels.launch(
                    "elementwise", f"gate_{self._dtype}", (tokens, ceil_div(width, 2048), 1), 256, args
                )
            else:
                TORCH_ACTIVATIONS[layer.activation](y)

    def _transposed(self, weight: Matrix, start: int, stop: int) -> Tensor:
        """Some rows, in 16 bits."""
        rows, columns = stop - start, weight.shape[1]
        if not isinstance(weight, Packed):
            return (weight if rows == weight.shape[0] else weight[start:stop]).T
        out = self._unpacked.as_strided((columns, rows), (1, columns))
        args = UnpackArgs(matrix=describe_slab(weight, start, stop), out=out.data_ptr())
        grid = (ceil_div(rows, TILE_ROWS), ceil_div(columns, 8 * UNIT_COLUMNS), 1)
        self._kernels.launch("elementwise", f"unpack_{weight.bits}_{self._dtype}", grid, 256, args)
        return out
