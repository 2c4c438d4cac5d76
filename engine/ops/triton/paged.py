"""The kernels that attend over the paged cache.

A row is one query head of one token. The heads that share a KV head are adjacent rows, so one product serves them all
and a decode, whose rows are just that group, still uses the tensor cores.
"""

import triton
import triton.language as tl

from engine.ops.triton.cache import read
from engine.ops.triton.softmax import absorb, begin


@triton.jit(do_not_specialize=["tokens", "sequences", "pages", "first_sequence", "window", "parts"])
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    partial: tl.tensor,
    first_sequence: tl.tensor,
    window: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The grid is (tiles of rows x parts, KV heads, sequences).

    Decodes come with `partial`, and may split their keys into several `parts`. Each part then leaves there, as
    [sequences, heads, parts, HEAD_DIM + 1], its result and the log of its weight, for `merge`.
    """
    # Later rows see more keys. They start first, or the launch would end on them alone.
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, part, kv_head = block // parts * ROWS, block % parts, tl.program_id(1)
    sequence = sequences + 4 * (first_sequence + tl.program_id(2))
    count = tl.load(sequence + 1)
    if first_row >= count * GROUP:
        return
    length, table = tl.load(sequence + 2), pages + tl.load(sequence + 3)

    row = first_row + tl.arange(0, ROWS)
    real = row < count * GROUP
    index = tl.minimum(row // GROUP, count - 1)
    token, head = (tl.load(sequence) + index).to(tl.int64), kv_head * GROUP + row % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    present = real[:, None] & (channel < HEAD_DIM)
    q = tl.load(qkv + (token * (GROUP + 2) * KV_HEADS + head)[:, None] * HEAD_DIM + channel, present, 0.0)

    own = length - count + index
    earliest = tl.maximum(own - window + 1, 0)
    latest = tl.minimum(own + tl.load(tokens + 6 * token + 5), length - 1)
    start, stop = tl.min(earliest, 0), tl.max(latest, 0) + 1
    span = tl.cdiv(stop - start, parts * KEYS) * KEYS
    start += part * span
    stop = tl.minimum(stop, start + span)

    highest, total, result = begin(ROWS, CHANNELS)
    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        wanted = key < stop
        entry = (tl.load(table + key // PAGE, wanted, 0).to(tl.int64) * PAGE + key % PAGE) * KV_HEADS + kv_head
        k = read(keys, key_scales, entry, wanted, q.dtype, HEAD_DIM, CHANNELS)
        v = read(values, value_scales, entry, wanted, q.dtype, HEAD_DIM, CHANNELS)
        visible = (key[None, :] >= earliest[:, None]) & (key[None, :] <= latest[:, None])
        highest, total, result = absorb(q, k, v, visible, scale, highest, total, result)
    total = tl.maximum(total, 1.0)  # It is less only in a part with no keys.
    result = result / total[:, None]

    if parts == 1:
        tl.store(out + (token * GROUP * KV_HEADS + head)[:, None] * HEAD_DIM + channel, result.to(q.dtype), present)
    elif partial is not None:
        share = partial + ((tl.program_id(2) * GROUP * KV_HEADS + head) * parts + part) * (HEAD_DIM + 1)
        tl.store(share[:, None] + channel, result, present)
        tl.store(share + HEAD_DIM, highest + tl.log2(total), real)


@triton.jit(do_not_specialize=["sequences", "parts"])
def merge(
    partial: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The grid is (heads, decodes)."""
    head, sequence = tl.program_id(0), tl.program_id(1)
    if tl.load(sequences + 4 * sequence + 1) == 0:
        return
    part, channel = tl.arange(0, MOST_PARTS), tl.arange(0, CHANNELS)
    share = partial + ((sequence * HEADS + head) * parts + part) * (HEAD_DIM + 1)
    logs = tl.load(share + HEAD_DIM, part < parts, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    results = tl.load(share[:, None] + channel[None, :], (part < parts)[:, None] & (channel < HEAD_DIM)[None, :], 0.0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + (tl.load(sequences + 4 * sequence) * HEADS + head) * HEAD_DIM + channel
    tl.store(target, result.to(out.dtype.element_ty), channel < HEAD_DIM)
