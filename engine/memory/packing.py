"""How many bits each matrix is held in, and the arrays that then hold it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.config import EngineConfig
from engine.memory.buffers import Buffers, BufferSpec
from engine.specs.model import ModelSpec
from engine.specs.scheme import Format
from engine.specs.tensors import MatrixSpec

TILE_ROWS, UNIT_COLUMNS = 16, 64
"""Packed weights lie in units of this shape, each of which one warp feeds to the tensor cores."""
SMALLEST_GROUP = 16
"""The columns of a unit that one lane holds."""
ROUNDED_SPAN = 128
"""In int8 arithmetic, so many columns of a token share a scale."""
SLAB_ELEMENTS = 1 << 21
"""Weights are loaded, and unpacked by the reference ops, this many at a time."""
SLAB_COPIES, ROUNDED_SLAB_COPIES = 3, 6
"""The float32 copies of a slab that exist while it is loaded, and while it is also rounded."""
PLANE_BITS = 4
REFINED_SETS, REFINED_IN_A_SET = 768, 8
"""The rows of a split head's low plane that a token reads. With 4,096 of them, SmolLM2-135M's KL is about 0.005."""
GREEDY_SETS = 128
"""So many serve where only the best token matters."""


class Packing(NamedTuple):
    bits: int
    group: int
    """The columns that share a scale."""


INT4 = Packing(4, 32)
INT8 = Packing(8, 64)
"""It also stands in for any stored format that the packed layout cannot hold."""


def packing(config: EngineConfig, matrix: MatrixSpec, stored: Sequence[Format | None] | None = None) -> Packing | None:
    """None if the matrix is held in the activations' type. `stored` is what the files show, if they have been read.

    A quantised checkpoint's integer codes are kept as they are wherever the layout can hold them, and what its maker
    spared never goes below 8 bits.
    """
    stored, columns = matrix.formats if stored is None else stored, matrix.shape[1]
    if matrix.fewest_bits == 16 or columns % UNIT_COLUMNS or (config.quantization == "none" and not any(stored)):
        return None
    integers = [form for form in stored if form and form.layout != "fp8"]
    if len(integers) == len(stored) and len({form.bits for form in integers}) == 1:
        largest_power_of_two = columns & -columns
        group = math.gcd(largest_power_of_two, *(form.group for form in integers))
        if group >= SMALLEST_GROUP:
            return Packing(integers[0].bits, group)
    return INT4 if config.quantization == "int4" and matrix.fewest_bits == 4 and not stored else INT8


def is_split(config: EngineConfig, matrix: MatrixSpec, stored: Sequence[Format | None] | None = None) -> bool:
    """Into two planes. Stored codes never are: they may not use all 8 bits, and the high plane would say too little."""
    wanted = matrix.is_head and config.output_head == "split"
    return wanted and not any(matrix.formats if stored is None else stored) and packing(config, matrix, stored) == INT8


def packs(spec: ModelSpec, config: EngineConfig) -> bool:
    """Whether any matrix may be packed."""
    return config.quantization != "none" or spec.scheme is not None


def packed_buffers(rows: int, columns: int, bits: int, group: int, dtype: str) -> Buffers:
    tiles, groups = math.ceil(rows / TILE_ROWS), columns // group
    return {
        "codes": BufferSpec((tiles, columns // UNIT_COLUMNS, TILE_ROWS * UNIT_COLUMNS * bits // 8), "uint8"),
        "scales": BufferSpec((tiles, groups, TILE_ROWS), dtype),
        "zeros": BufferSpec((tiles, groups, TILE_ROWS * bits // 8), "uint8"),
    }


def plane_buffers(rows: int, columns: int, group: int, dtype: str) -> Buffers:
    plane = packed_buffers(rows, columns, PLANE_BITS, group, dtype)
    return plane | {f"low_{name}": part for name, part in plane.items()}


def slab_rows(columns: int) -> int:
    """Whole tiles, also for each half of a gated matrix."""
    return max(SLAB_ELEMENTS // columns // (2 * TILE_ROWS), 1) * 2 * TILE_ROWS
