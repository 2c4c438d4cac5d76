"""The kernels that write the paged cache and read it. In int8, each head of each token has its own scale."""

import triton
import triton.language as tl


# A batch's tables lie anywhere in one buffer: specialising on their alignment would compile again as its size varies.
@triton.jit(do_not_specialize=["tokens", "q_norm", "k_norm"])
def rotate_and_write(
    qkv: tl.tensor,
    rotation: tl.tensor,
    tokens: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A block takes `ROWS` heads of one token, be they queries, keys or values. The norms and scales may be None."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(tokens + 6 * token + 1).to(tl.int64)
    if slot < 0:
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    is_query = head < HEADS
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    is_value = (head >= HEADS + KV_HEADS) & (head < HEADS + 2 * KV_HEADS)
    pair = tl.arange(0, PAIRS)[None, :]
    inside = pair < HEAD_DIM // 2

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pair
    present = (head < HEADS + 2 * KV_HEADS) & inside
    first = tl.load(source, present, 0.0).to(tl.float32)
    second = tl.load(source + HEAD_DIM // 2, present, 0.0).to(tl.float32)
    if q_norm is not None:
        first, second = _norm(first, second, is_query, q_norm, q_eps, pair, HEAD_DIM)
    if k_norm is not None:
        first, second = _norm(first, second, is_key, k_norm, k_eps, pair, HEAD_DIM)
    cos = tl.load(rotation + token * HEAD_DIM + pair, inside, 0.0)
    sin = tl.load(rotation + token * HEAD_DIM + HEAD_DIM // 2 + pair, inside, 0.0)
    low = tl.where(is_value, first, first * cos - second * sin).to(qkv.dtype.element_ty)
    high = tl.where(is_value, second, second * cos + first * sin).to(qkv.dtype.element_ty)

    tl.debug_barrier()  # Several warps may hold one element, and all must have read it before one overwrites it.
    tl.store(source, low, is_query & inside)
    tl.store(source + HEAD_DIM // 2, high, is_query & inside)
    entry = slot * KV_HEADS + head - HEADS
    _write(keys, key_scales, entry, is_key, low, high, pair, HEAD_DIM)
    _write(values, value_scales, entry - KV_HEADS, is_value, low, high, pair, HEAD_DIM)


@triton.jit
def read(
    cache: tl.tensor,
    scales: tl.tensor,
    entry: tl.tensor,
    wanted: tl.tensor,
    dtype: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """[entries, CHANNELS]. An entry is one head of one slot. The rest are zeros: unused cache may hold NaN."""
    channel = tl.arange(0, CHANNELS)[None, :]
    heads = tl.load(cache + entry[:, None] * HEAD_DIM + channel, wanted[:, None] & (channel < HEAD_DIM), 0.0)
    if scales is not None:
        heads = (heads.to(tl.float32) * tl.load(scales + entry, wanted, 0.0)[:, None]).to(dtype)
    return heads


@triton.jit
def _norm(
    first: tl.tensor,
    second: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    pair: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The RMS norm of the `chosen` rows, each given as two halves."""
    factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_DIM + eps)[:, None]
    low = tl.load(weight + pair, pair < HEAD_DIM // 2, 0.0).to(tl.float32)
    high = tl.load(weight + HEAD_DIM // 2 + pair, pair < HEAD_DIM // 2, 0.0).to(tl.float32)
    return tl.where(chosen, first * factor * low, first), tl.where(chosen, second * factor * high, second)


@triton.jit
def _write(
    cache: tl.tensor,
    scales: tl.tensor,
    entry: tl.tensor,
    chosen: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    pair: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    if scales is not None:
        first, second = low.to(tl.float32), high.to(tl.float32)
        sizes = tl.maximum(tl.abs(first), tl.abs(second))
        # No code is NaN, so the scale must carry it.
        sizes = tl.where(tl.abs(first) + tl.abs(second) >= 0, sizes, float("inf"))
        scale = tl.maximum(tl.max(sizes, 1), 1e-20)[:, None] / 127
        tl.store(scales + entry, scale, chosen)
        low, high = tl.floor(first / scale + 0.5).to(tl.int8), tl.floor(second / scale + 0.5).to(tl.int8)
    target = cache + entry * HEAD_DIM + pair
    tl.store(target, low, chosen & (pair < HEAD_DIM // 2))
    tl.store(target + HEAD_DIM // 2, high, chosen & (pair < HEAD_DIM // 2))
