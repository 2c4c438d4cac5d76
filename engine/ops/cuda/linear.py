"""Launches the `linear` op: one kernel for a few tokens, and a norm and the product kernel for more."""

from ctypes import Structure
from functools import cache
from typing import NamedTuple

from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.packing import TILE_ROWS, UNIT_COLUMNS
from engine.ops.cuda.epilogue import ACTIVATIONS, ADD, ADD_FLOAT, STORE, STORE_FLOAT, ActivationArgs, epilogue_of
from engine.ops.cuda.kernels import SHARED_MEMORY, Kernels
from engine.ops.cuda.product import ProductLauncher, describe_output
from engine.ops.cuda.product_int8 import RUN_TOKENS, Int8Launcher
from engine.ops.cuda.structs import MatrixView, address, describe, fields
from engine.ops.interface import Linear, Norm
from engine.ops.packed import Packed

OCTET = 8
"""Tokens in one tensor-core product."""
FEW_TOKENS = 2 * OCTET
MOST_WARPS = 16
PREFETCH_BYTES = 16 << 10
TAIL_NANOSECONDS = 5000
"""What it costs to launch a further norm and product."""


class LinearArgs(Structure):
    _fields_ = (
        ("matrix", MatrixView),
        ("activation", ActivationArgs),
        *fields(
            "x norm bias out groups choices",
            "tokens out_stride epilogue fan split_shift stage_shift slab_units prefetch",
            "eps",
        ),
    )


class NormArgs(Structure):
    _fields_ = fields("x weight order out", "columns add", "eps")


class LinearPlan(NamedTuple):
    block_tokens: int
    blocks: int
    warps: int
    split_shift: int
    stage_shift: int
    slab_units: int
    prefetch: int
    shared: int
    fuses_norm: bool


@cache
def plan(
    rows: int,
    columns: int,
    bits: int,
    tokens: int,
    normed: bool,
    sm_count: int,
    overlaps: bool,
    spared: int = 0,
    gated: bool = False,
) -> LinearPlan:
    """It leaves `spared` bytes of shared memory. `work` is a block's units, and its limits are an H200's."""
    tiles, units = ceil_div(rows, TILE_ROWS), columns // UNIT_COLUMNS
    # A few tiles more than SMs are better doubled up on some SMs than left for a second round on all.
    blocks = tiles if 2 * tiles <= 3 * sm_count and units <= 32 else min(tiles, sm_count)
    work, warps = ceil_div(tiles, blocks) * units, MOST_WARPS
    feeds_attention = normed and not gated
    if overlaps and work <= (96 if feeds_attention and tokens == 1 else 32):
        # Sixteen warps take all of an SM's registers. Fewer leave room for the next kernel to load its weights or keys.
        warps = 4 if work <= 16 and not normed else 8
    elif bits == 16 and sm_count > 64 and tiles > 32 * sm_count and tokens <= OCTET:
        warps = 4  # a head: with more rows open at once, a large GPU's memory gets slower

    def steps(shift: int) -> int:
        """A warp's units, and about two more for each tile that it finishes, or four for a shared, packed one."""
        finishing = 4 if shift and bits < 16 else 2
        return ceil_div(ceil_div(tiles, blocks), warps >> shift) * (ceil_div(units, 1 << shift) + finishing)

    prefetch = PREFETCH_BYTES if overlaps and bits > 4 and tiles > 2 * sm_count else 0
    split_shift = min(range(warps.bit_length()), key=steps)
    return lay_out(columns, bits, tokens, normed, blocks, warps, split_shift, prefetch, SHARED_MEMORY - spared)


def lay_out(
    columns: int,
    bits: int,
    tokens: int,
    normed: bool,
    blocks: int,
    warps: int,
    split_shift: int,
    prefetch: int,
    room: int,
) -> LinearPlan:
    """Fits a block's input into `room` bytes of shared memory, as kernels/linear.cu arranges it."""
    block_tokens = OCTET if tokens <= OCTET else FEW_TOKENS
    units = columns // UNIT_COLUMNS
    fixed = warps * block_tokens * 64 + tokens * (64 if bits == 16 else 16)
    fuses_norm = normed and fixed + 2 * (tokens + 1) * columns <= room
    slab_units = ceil_div(units, ceil_div(units, (room - fixed) // (2 * UNIT_COLUMNS * tokens)))
    stage_shift = min(max(warps // tokens, 1), 8).bit_length() - 1
    shared = fixed + 2 * (tokens * slab_units * UNIT_COLUMNS + (columns if fuses_norm else 0))
    return LinearPlan(block_tokens, blocks, warps, split_shift, stage_shift, slab_units, prefetch, shared, fuses_norm)


class LinearLauncher:
    def __init__(self, kernels: Kernels, buffers: dict[str, Buffer], dtype: str) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._normed = buffers["normed"]
        self._normed_view = self._normed
        self.product = ProductLauncher(kernels, buffers, dtype)
        self._cublas = None
        self._int8: Int8Launcher | None = None
        if "wide" in buffers and kernels.overlaps:  # From SM90, cuBLAS has faster instructions than ours.
            from engine.ops.cuda.cublas import CublasLauncher

            self._cublas = CublasLauncher(kernels, buffers, dtype)
        elif "rounded" in buffers:
            self._int8 = Int8Launcher(kernels, buffers, dtype)

    def __call__(self, x: Buffer, layer: Linear, out: Buffer, norm: Norm | None = None, add: bool = False) -> None:
        weight, kernels = layer.weight, self._kernels
        (rows, columns), tokens = weight.shape, x.shape[0]
        bits, order = (weight.bits, weight.order) if isinstance(weight, Packed) else (16, None)
        epilogue = epilogue_of(layer, out, add)
        int8 = self._int8_for(rows, columns, bits, tokens, epilogue)
        room = self._normed.shape[0] // columns if norm or order is not None else tokens
        room = min(room, int8.room(columns)) if int8 else room
        room = min(room, tokens - self._tail(rows, columns, bits, tokens, epilogue))
        if tokens > room:
            for start in range(0, tokens, room):
                self(x[start : start + room], layer, out[start : start + room], norm, add)
            return
        if order is not None:
            x, norm = self.prepare(x, norm, order), None
        if self._cublas and epilogue != ADD_FLOAT and self._cublas.is_faster(layer, bits, tokens, add):
            self._cublas(self.prepare(x, norm), layer, out, add)
            return

        splits_a_pair = epilogue in (STORE, ADD) and (rows % 2 or out.stride(0) % 2 or out.data_ptr() % 4)
        if tokens <= FEW_TOKENS and columns % UNIT_COLUMNS == 0 and not splits_a_pair:
            normed = norm is not None
            how = plan(rows, columns, bits, tokens, normed, kernels.sm_count, kernels.overlaps, gated=layer.gated)
            # Past one octet, the product kernel is faster unless the whole input fits shared memory.
            if tokens <= OCTET or how.slab_units * UNIT_COLUMNS >= columns:
                args = self.few_tokens_args(x, layer, out, norm, epilogue, how)
                name = f"linear_{bits}_{how.block_tokens}_{self._dtype}"
                kernels.launch("linear", name, (how.blocks, 1, 1), 32 * how.warps, args, how.shared)
                return
        matrix, output = describe(weight)[0], describe_output(out, rows, epilogue, layer.activation, layer.bias)
        if int8:
            int8(x, matrix, bits, output, norm)
        else:
            self.product(self.prepare(x, norm), matrix, bits, output)

    def _int8_for(self, rows: int, columns: int, bits: int, tokens: int, epilogue: int) -> Int8Launcher | None:
        """Logits, which are in float32, never take it."""
        if self._int8 is None or tokens <= FEW_TOKENS or epilogue in (STORE_FLOAT, ADD_FLOAT):
            return None
        otherwise = self.product.plan(rows, columns, bits, tokens).nanoseconds
        return self._int8 if self._int8.is_faster(rows, columns, bits, tokens, otherwise) else None

    def _tail(self, rows: int, columns: int, bits: int, tokens: int, epilogue: int) -> int:
        """The tokens past the last whole run in int8, if they are faster apart than in a run that is mostly empty."""
        tail = tokens % RUN_TOKENS
        if not (tail and (int8 := self._int8_for(rows, columns, bits, tokens - tail, epilogue))):
            return 0
        shape, plan = (rows, columns, bits), self.product.plan
        apart = int8.time(*shape, tokens - tail) + plan(*shape, tail).nanoseconds + TAIL_NANOSECONDS
        together = min(int8.time(*shape, tokens), plan(*shape, tokens).nanoseconds)
        return tail if apart < together else 0

    def few_tokens_args(
        self, x: Buffer, layer: Linear, out: Buffer, norm: Norm | None, epilogue: int, how: LinearPlan
    ) -> LinearArgs:
        """Launches the norm, unless the kernel will do it."""
        if not how.fuses_norm:
            x, norm = self.prepare(x, norm), None
        return LinearArgs(
            matrix=describe(layer.weight)[0],
            x=x.data_ptr(),
            norm=address(norm.weight if norm else None),
            bias=address(layer.bias),
            out=out.data_ptr(),
            tokens=x.shape[0],
            out_stride=out.stride(0),
            epilogue=epilogue,
            activation=ACTIVATIONS[layer.activation],
            fan=1,
            split_shift=how.split_shift,
            stage_shift=how.stage_shift,
            slab_units=how.slab_units,
            prefetch=how.prefetch,
            eps=norm.eps if norm else 0,
        )

    def add_norm(self, x: Buffer, norm: Norm, out: Buffer) -> None:
        args = NormArgs(
            x=x.data_ptr(),
            weight=norm.weight.data_ptr(),
            out=out.data_ptr(),
            columns=x.shape[1],
            add=True,
            eps=norm.eps,
        )
        self._launch_norm(x.shape[0], args)

    def prepare(self, x: Buffer, norm: Norm | None, order: Buffer | None = None) -> Buffer:
        """`x` normed, and with its columns in the weights' order."""
        if norm is None and order is None:
            return x
        if self._normed_view.shape != x.shape:  # On a slow host, a view costs as much as a launch.
            self._normed_view = self._normed[: x.shape[0] * x.shape[1]].view(*x.shape)
        out = self._normed_view
        args = NormArgs(
            x=x.data_ptr(),
            weight=address(norm.weight if norm else None),
            order=address(order),
            out=out.data_ptr(),
            columns=x.shape[1],
            eps=norm.eps if norm else 0,
        )
        self._launch_norm(x.shape[0], args)
        return out

    def _launch_norm(self, tokens: int, args: NormArgs) -> None:
        self._kernels.launch("elementwise", f"norm_{self._dtype}", (tokens, 1, 1), 256, args)
