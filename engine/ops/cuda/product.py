"""Launches the product kernel for many tokens, and chooses its blocks."""

import itertools
import math
from ctypes import Structure
from functools import cache
from typing import NamedTuple

from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.packing import SMALLEST_GROUP, TILE_ROWS, UNIT_COLUMNS
from engine.ops.cuda.epilogue import ACTIVATIONS, STORE_FLOAT, ActivationArgs
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.structs import MatrixView, address, fields
from engine.specs.layers import Activation

THREADS, JOIN_THREADS = 128, 256
VECTOR_BYTES = 16
BAND_BYTES = 1 << 20
"""So much of the input stays in an Orin's L2 while the weights stream through it."""
NARROWEST_BAND = 256
"""Tokens. With fewer, reading the weights again for each band costs more than reading a band's input again."""

MOST_SPLITS = 16
JOIN_NANOSECONDS, PARTIAL_NANOSECONDS = 1500, 0.1
"""What joining splits costs: once, and for each partial sum that falls to an SM."""
BUSY_BLOCKS, IDLE_BLOCKS = 2, 0.75
"""An SM is busy only while it has so many blocks, and loses the time of so many at the start and the end."""


class OutputArgs(Structure):
    _fields_ = (("activation", ActivationArgs), *fields("bias out", "rows stride epilogue aligned"))


class ProductArgs(Structure):
    _fields_ = (("matrix", MatrixView), ("output", OutputArgs), *fields("x groups choices", "tokens runs fan splits"))


class JoinArgs(Structure):
    _fields_ = (("output", OutputArgs), *fields("partials", "stride splits"))


class Shape(NamedTuple):
    """A block, as kernels/product.cu lists them."""

    rows: int
    tokens: int
    stages: int
    nanoseconds: int
    """What a busy SM of an H200 takes for 64 columns. Only the ratios matter."""
    turn: int = 1
    """A block's units of 64 columns must be a multiple of this."""

    def shared(self, bits: int) -> int:
        return self.stages * (self.tokens * UNIT_COLUMNS * 2 + self.unit_bytes(bits))

    def unit_bytes(self, bits: int) -> int:
        groups = 0 if bits == 16 else UNIT_COLUMNS // SMALLEST_GROUP
        return self.rows * (UNIT_COLUMNS * bits + groups * (16 + bits)) // 8

    def suits(self, units: int, splits: int = 1) -> bool:
        return self.turn == 1 or units % (self.turn * splits) == 0

    def patches(self, rows: int, tokens: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(tokens, self.tokens)

    def time(self, rows: int, units: int, tokens: int, sm_count: int, splits: int = 1) -> float:
        blocks = ceil_div(self.patches(rows, tokens) * splits, sm_count)
        return (blocks + IDLE_BLOCKS) * (ceil_div(units, splits) + 1) * self.nanoseconds

    def grid(self, rows: int, token_bytes: int, runs: int, splits: int = 1) -> tuple[int, int, int]:
        bands = ceil_div(runs, max(BAND_BYTES // token_bytes, NARROWEST_BAND) // self.tokens)
        return ceil_div(runs, bands), ceil_div(rows, self.rows), bands * splits


class ProductPlan(NamedTuple):
    nanoseconds: float
    shape: Shape
    splits: int
    """So many blocks share the columns."""


SHAPES = {
    4: (Shape(128, 16, 4, 165), Shape(128, 32, 4, 225), Shape(128, 64, 4, 340), Shape(256, 64, 2, 605, turn=2)),
    8: (Shape(128, 16, 3, 220), Shape(128, 32, 3, 270), Shape(128, 64, 3, 380)),
    16: (Shape(128, 16, 3, 280), Shape(128, 32, 3, 320), Shape(128, 64, 3, 380)),
}


@cache
def plan(rows: int, columns: int, bits: int, tokens: int, sm_count: int, room: int) -> ProductPlan:
    """The fastest whose partial sums fit `room`."""
    units, partials = ceil_div(columns, UNIT_COLUMNS), tokens * _partial_stride(rows)

    def nanoseconds(shape: Shape, splits: int) -> float:
        joining = JOIN_NANOSECONDS + PARTIAL_NANOSECONDS * splits * partials / sm_count if splits > 1 else 0
        return shape.time(rows, units, tokens, sm_count, splits) + joining

    most_splits = max(min(MOST_SPLITS, units // 2, room // partials), 1)
    choices = itertools.product(SHAPES[bits], range(1, most_splits + 1))
    plans = (
        ProductPlan(nanoseconds(shape, splits), shape, splits)
        for shape, splits in choices
        if shape.suits(units, splits) and (splits == 1 or shape.patches(rows, tokens) < BUSY_BLOCKS * sm_count)
    )
    return min(plans)


@cache
def shape_for_groups(rows: int, columns: int, bits: int, group_size: int) -> Shape:
    units = columns // UNIT_COLUMNS
    fitting = [shape for shape in SHAPES[bits] if shape.tokens >= group_size and shape.suits(units)]
    return min(fitting, key=lambda shape: ceil_div(rows, shape.rows) * shape.nanoseconds)


def shared_to_spread(blocks: int, kernels: Kernels) -> int:
    """Blocks that start early crowd onto the first SMs to come free. With so many bytes each, an SM holds its share."""
    share = ceil_div(blocks, kernels.sm_count)
    return kernels.sm_shared // (share + 1)  # The driver adds some to each, so one more block does not fit.


def describe_output(
    out: Buffer, rows: int, epilogue: int, activation: Activation, bias: Buffer | None = None
) -> OutputArgs:
    start, stride = out.data_ptr(), out.stride(0)
    return OutputArgs(
        activation=ACTIVATIONS[activation],
        bias=address(bias),
        out=start,
        rows=rows,
        stride=stride,
        epilogue=epilogue,
        aligned=start % VECTOR_BYTES == 0 and stride * out.itemsize % VECTOR_BYTES == 0,
    )


def _partial_stride(rows: int) -> int:
    return ceil_div(rows, TILE_ROWS) * TILE_ROWS


class ProductLauncher:
    def __init__(self, kernels: Kernels, buffers: dict[str, Buffer], dtype: str) -> None:
        self._kernels, self._dtype, self._partials = kernels, dtype, buffers["product_partials"]

    def plan(self, rows: int, columns: int, bits: int, tokens: int) -> ProductPlan:
        return plan(rows, columns, bits, tokens, self._kernels.sm_count, self._partials.shape[0])

    def __call__(self, x: Buffer, matrix: MatrixView, bits: int, output: OutputArgs) -> None:
        tokens, rows, kernels = x.shape[0], matrix.rows, self._kernels
        _, shape, splits = self.plan(rows, matrix.columns, bits, tokens)
        runs = ceil_div(tokens, shape.tokens)
        args = ProductArgs(matrix=matrix, output=output, x=x.data_ptr(), tokens=tokens, runs=runs, splits=splits)
        if splits == 1:
            self.launch(args, bits, shape)
            return
        partials, stride = self._partials.data_ptr(), _partial_stride(rows)
        args.output = OutputArgs(out=partials, rows=rows, stride=stride, epilogue=STORE_FLOAT, aligned=True)
        self.launch(args, bits, shape)
        join = JoinArgs(output=output, partials=partials, stride=stride, splits=splits)
        grid = (ceil_div(rows, 2 * JOIN_THREADS), tokens, 1)
        kernels.launch("product", f"join_{self._dtype}", grid, JOIN_THREADS, join)

    def launch(self, args: ProductArgs, bits: int, shape: Shape) -> None:
        grid = shape.grid(args.matrix.rows, 2 * args.matrix.columns, args.runs, args.splits)
        name = f"product_{bits}_{shape.rows}x{shape.tokens}_{self._dtype}"
        shared = shape.shared(bits)
        if self._kernels.overlaps:
            shared = max(shared, shared_to_spread(math.prod(grid), self._kernels))
        self._kernels.launch("product", name, grid, THREADS, args, shared)
