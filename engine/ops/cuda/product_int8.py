"""Launches the product of packed weights and many tokens on the int8 tensor cores."""

from ctypes import Structure

from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.packing import ROUNDED_SPAN, TILE_ROWS, UNIT_COLUMNS
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.product import THREADS, OutputArgs, Shape
from engine.ops.cuda.structs import MatrixView, address, fields
from engine.ops.interface import Norm

RUN_TOKENS = 128
SHAPES = {4: Shape(128, RUN_TOKENS, 3, 475), 8: Shape(128, RUN_TOKENS, 2, 540)}
"""Their times include rounding the input."""
SPAN_BYTES = RUN_TOKENS * (ROUNDED_SPAN + 4)
"""A run's values in one span, and their scales."""
TOKEN_BYTES = 8
"""What the kernels keep of each token besides."""
ROUNDING_WARPS = 8
NARROWEST = 512
"""With fewer rows or columns, rounding the input costs what it saves."""


class RoundedArgs(Structure):
    _fields_ = (
        ("matrix", MatrixView),
        ("output", OutputArgs),
        *fields("x norm spans of_tokens row_scales", "tokens", "eps"),
    )


class Int8Launcher:
    def __init__(self, kernels: Kernels, buffers: dict[str, Buffer], dtype: str) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._rounded, self._row_scales = buffers["rounded"], buffers["row_scales"]

    def room(self, columns: int) -> int:
        """The most tokens of one call."""
        return self._rounded.shape[0] // (_run_bytes(columns) + RUN_TOKENS * TOKEN_BYTES) * RUN_TOKENS

    def is_faster(self, rows: int, columns: int, bits: int, tokens: int, nanoseconds: float) -> bool:
        """Than a product in 16 bits that takes so long."""
        if bits not in SHAPES or tokens <= RUN_TOKENS // 2 or min(rows, columns) < NARROWEST:
            return False
        if rows > self._row_scales.shape[0] or not self.room(columns):
            return False
        return self.time(rows, columns, bits, tokens) < nanoseconds

    def time(self, rows: int, columns: int, bits: int, tokens: int) -> float:
        return SHAPES[bits].time(rows, columns // UNIT_COLUMNS, tokens, self._kernels.sm_count)

    def __call__(self, x: Buffer, matrix: MatrixView, bits: int, output: OutputArgs, norm: Norm | None) -> None:
        tokens, shape, launch = x.shape[0], SHAPES[bits], self._kernels.launch
        runs, spans = ceil_div(tokens, RUN_TOKENS), self._rounded.data_ptr()
        args = RoundedArgs(
            matrix=matrix,
            output=output,
            x=x.data_ptr(),
            norm=address(norm.weight if norm else None),
            spans=spans,
            of_tokens=spans + runs * _run_bytes(matrix.columns),
            row_scales=self._row_scales.data_ptr(),
            tokens=tokens,
            eps=norm.eps if norm else 0,
        )
        blocks = ceil_div(tokens + ceil_div(matrix.rows, TILE_ROWS), ROUNDING_WARPS)
        launch("product_int8", f"round_input_{bits}_{self._dtype}", (blocks, 1, 1), 32 * ROUNDING_WARPS, args)
        shared = shape.stages * (SPAN_BYTES + ROUNDED_SPAN // UNIT_COLUMNS * shape.unit_bytes(bits))
        grid = shape.grid(matrix.rows, matrix.columns, runs)
        launch("product_int8", f"product_int8_{bits}_{self._dtype}", grid, THREADS, args, shared)


def _run_bytes(columns: int) -> int:
    return ceil_div(columns, ROUNDED_SPAN) * SPAN_BYTES
