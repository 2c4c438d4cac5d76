"""Launches the attention ops."""

from ctypes import Structure
from typing import NamedTuple

from engine.config import PAGE_SIZE
from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.backends import ATTENTION_PARTS
from engine.ops.cuda.cached_attention import CACHED_HEAD_DIMS, launch_cached
from engine.ops.cuda.kernels import Kernels
from engine.ops.cuda.structs import address, fields
from engine.ops.interface import LOG2_E, NO_WINDOW, Attention, Batch

HEAD_DIMS = (64, 128, 256, 512)
VARLEN_HEAD_DIMS = (64, 80, 128)
LARGEST_DOUBLED_HEAD = 80
"""With larger heads, a warp has no registers for the scores of 32 query rows."""
LARGEST_GROUP = 16
WARP_PAGES = {64: 3, 128: 2, 256: 1, 512: 1}
"""By the size of a head, the pages that a warp takes before a decode is split. Merging blocks costs a microsecond."""


class AttentionArgs(Structure):
    _fields_ = fields(
        "qkv rotation q_norm k_norm keys values key_scales value_scales tokens sequences pages out parts counters",
        "heads kv_heads window first part_pages token_parts qkv_stride",
        "scale eps",
    )


class VarlenArgs(Structure):
    _fields_ = fields("q k v out starts", "q_stride k_stride v_stride out_stride head_dim causal", "scale")


class DecodePlan(NamedTuple):
    parts: int
    warps: int
    part_pages: int


def plan_decode(pairs: int, head_dim: int, sm_count: int) -> DecodePlan:
    """`pairs` counts sequences times KV heads. Lengths are unknown here, so the kernel leaves spare parts idle."""
    if pairs <= sm_count:
        # Latency counts.
        warps = 640 // head_dim
        parts = min(min(sm_count, ATTENTION_PARTS) // pairs, 32)
        return DecodePlan(parts, warps, part_pages=WARP_PAGES[head_dim] * warps)
    # Bandwidth counts. Blocks shrink until all fit the GPU at once, down to five an SM, so that one's start and end
    # hide behind the others.
    warps = 4 if pairs <= 2 * sm_count else 3 if pairs <= 4 * sm_count else 2
    return DecodePlan(1, max(warps * 128 // head_dim, 2), part_pages=1)


def plan_block_warps(rows: int, others: int, sm_count: int) -> int:
    """Blocks of 128 query rows read the keys half as often as blocks of 64, if there are enough to fill the GPU."""
    return 8 if rows > 64 and rows * others >= 4 * 128 * sm_count else 4


def _tile_bytes(rows: int, head_dim: int) -> int:
    return 2 * rows * (head_dim + 8)


class AttentionLauncher:
    def __init__(self, kernels: Kernels, buffers: dict[str, Buffer], dtype: str) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._parts, self._counters = buffers["attention_parts"], buffers["attention_counters"]

    def paged(self, qkv: Buffer, rotation: Buffer, layer: Attention, batch: Batch, out: Buffer) -> None:
        kernels, (kv_heads, head_dim) = self._kernels, layer.keys.shape[2:]
        heads, decodes, suffix = out.shape[1] // head_dim, batch.decodes, f"{head_dim}_{self._dtype}"
        prefills = batch.sequences.shape[0] - decodes
        decode = plan_decode(max(decodes, 1) * kv_heads, head_dim, kernels.sm_count)
        args = AttentionArgs(
            qkv=qkv.data_ptr(),
            rotation=rotation.data_ptr(),
            q_norm=address(layer.q_norm.weight if layer.q_norm else None),
            k_norm=address(layer.k_norm.weight if layer.k_norm else None),
            keys=layer.keys.data_ptr(),
            values=layer.values.data_ptr(),
            key_scales=address(layer.key_scales),
            value_scales=address(layer.value_scales),
            tokens=batch.tokens.data_ptr(),
            sequences=batch.sequences.data_ptr(),
            pages=batch.pages.data_ptr(),
            out=out.data_ptr(),
            parts=self._parts.data_ptr(),
            counters=self._counters.data_ptr(),
            heads=heads,
            kv_heads=kv_heads,
            window=layer.window or NO_WINDOW,
            first=decodes,
            part_pages=decode.part_pages,
            scale=layer.scale * LOG2_E,
            eps=layer.q_norm.eps if layer.q_norm else 0,
        )
        if layer.borrowed or head_dim == CACHED_HEAD_DIMS[-1]:
            launch_cached(kernels, args, layer, batch, self._dtype)
            return
        if prefills:
            grid = (qkv.shape[0] - decodes, ceil_div(heads + 2 * kv_heads, 8), 1)
            kernels.launch("prefill_attention", f"rotate_and_cache_{suffix}", grid, 256, args)
            rows = batch.longest_query * heads // kv_heads
            warps = plan_block_warps(rows, kv_heads, kernels.sm_count)
            grid = (kv_heads, ceil_div(rows, 16 * warps), prefills)
            kernels.launch(
                "prefill_attention",
                f"prefill_attention_{suffix}",
                grid,
                32 * warps,
                args,
                _tile_bytes(256 if head_dim <= 128 else 128, head_dim),
            )
        if decodes:
            shared = 8 * head_dim + _tile_bytes(LARGEST_GROUP + 2 + 4 * PAGE_SIZE * decode.warps, head_dim)
            grid = (decode.parts, kv_heads, decodes)
            # It reads the cache before it waits, and may share pages that this step's prefills are writing.
            kernels.launch(
                "decode_attention",
                f"decode_attention_{suffix}",
                grid,
                32 * decode.warps,
                args,
                shared,
                early=not prefills,
            )

    def varlen(
        self, q: Buffer, k: Buffer, v: Buffer, starts: Buffer, longest: int, out: Buffer, causal: bool = False
    ) -> None:
        (_, heads, head_dim), runs = q.shape, starts.shape[0] - 1
        if (
            head_dim % 8
            or head_dim > VARLEN_HEAD_DIMS[-1]
            or any((x.stride(1), x.stride(2)) != (head_dim, 1) for x in (q, k, v, out))
        ):
            raise ValueError(f"varlen_attention needs adjacent heads of a multiple of 8 up to 128, not {q.shape}")
        padded = next(size for size in VARLEN_HEAD_DIMS if size >= head_dim)
        args = VarlenArgs(
            q=q.data_ptr(),
            k=k.data_ptr(),
            v=v.data_ptr(),
            out=out.data_ptr(),
            starts=starts.data_ptr(),
            q_stride=q.stride(0),
            k_stride=k.stride(0),
            v_stride=v.stride(0),
            out_stride=out.stride(0),
            head_dim=head_dim,
            causal=causal,
            scale=head_dim**-0.5 * LOG2_E,
        )
        block_rows = 16 * plan_block_warps(longest, heads * runs, self._kernels.sm_count)
        warp_rows = 32 if block_rows > 64 and padded <= LARGEST_DOUBLED_HEAD else 16
        grid = (ceil_div(longest, block_rows), heads, runs)
        shared = _tile_bytes(128 if longest <= 64 else 256, padded)  # one tile of keys needs no second stage
        name = f"varlen_attention_{padded}_{warp_rows}_{self._dtype}"
        self._kernels.launch("varlen_attention", name, grid, 32 * block_rows // warp_rows, args, shared)
