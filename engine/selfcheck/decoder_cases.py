"""The check's cases for a decoder's ops. Their sizes are chosen to reach every kernel."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from engine.config import PAGE_SIZE
from engine.ops.cuda.cached_attention import CACHED_HEAD_DIMS
from engine.ops.interface import Attention, Experts, Linear, Rotary, sample_reference
from engine.ops.low_rank import LowRank
from engine.selfcheck.trial import BITS, Cases, Result, Trial, repeated

TOKEN_PERIOD, COLUMN_PERIOD = 7, 19
"""Primes, so that no two tiles of a kernel hold the same values."""
ROWS_FOR_EACH_SM = 256
"""With as many, the product kernel takes its large blocks."""


def embed(trial: Trial) -> Iterator[Result]:
    for bits in BITS:
        table = trial.matrix(np.arange(40), 128, bits)
        batch, _ = trial.batch([(3, 3)], ids=[sample_reference(1), 39, 5])
        history, out = trial.ints([0] * PAGE_SIZE), trial.blank(3, 128)
        trial.ops.embed(table, batch, trial.ints([3, 8]), history, out, 1.5)
        yield Result(f"{bits} bits", trial.read(out))
        yield Result(f"{bits} bits, history", trial.read(history))
    trial.ops.embed(trial.filled(trial.empty_planes(40, 128), np.arange(40)), batch, trial.ints([3, 8]), history, out)
    yield Result("two planes", trial.read(out))


def rotary(trial: Trial) -> Iterator[Result]:
    for head_dim in (64, 128, 256):
        pairs, (batch, _) = np.arange(head_dim // 2), trial.batch([(2, 30_000)])
        frequencies = np.ldexp(1 - pairs % 8 / 16, -(pairs // 8))
        out = trial.blank(2, head_dim, dtype="float32")
        trial.ops.rotary(Rotary(trial.send(frequencies, "float32"), trial.ints(pairs % 3), gain=1.2), batch, out)
        yield Result(f"heads of {head_dim}", trial.read(out), precision="float32")


def linear(trial: Trial) -> Iterator[Result]:
    many_rows = ROWS_FOR_EACH_SM * trial.sm_count
    for bits in BITS:
        yield _product(trial, bits, 1, 208, 256, "norm gated")
        yield _product(trial, bits, 11, 208, 256, "bias add")
        yield _product(trial, bits, 12, 48, 4096, "bias gated")  # Blocks share the columns.
        yield _product(trial, bits, 30, many_rows, 64, "norm float")
        yield _product(trial, bits, 100, many_rows, 64, "bias add")
        yield _product(trial, bits, 520, 48, 64, "gated")  # for cuBLAS, where that is used
    yield _product(trial, 4, 100, 2 * many_rows, 128, "norm bias gated")
    for bits in (8, 4):  # in int8 arithmetic, where that is used
        yield _product(trial, bits, 128, max(many_rows, 512), 512, "norm bias")._replace(precision="bfloat16")


def _product(trial: Trial, bits: int, tokens: int, rows: int, columns: int, description: str) -> Result:
    features = description.split()
    gated, add = "gated" in features, "add" in features
    rows_of_an_output = 2 if gated else 1
    pattern = np.arange(rows) % (rows_of_an_output * COLUMN_PERIOD)
    bias = trial.send(trial.normal(2 * COLUMN_PERIOD)[pattern]) if "bias" in features else None
    layer = Linear(trial.matrix(pattern, columns, bits), bias, gated, "silu" if gated else "none")
    x = trial.send(repeated(trial.normal(TOKEN_PERIOD, columns), tokens, columns))
    shape, period = (tokens, rows // rows_of_an_output), (TOKEN_PERIOD, COLUMN_PERIOD)
    if add:
        out = trial.send(repeated(trial.normal(*period), *shape))
    else:
        out = trial.blank(*shape, dtype="float32" if "float" in features else None)
    trial.ops.linear(x, layer, out, trial.norm(columns) if "norm" in features else None, add)
    return Result(f"{bits} bits, {tokens} tokens, {description}", trial.read(out), period)


def adapted_linear(trial: Trial) -> Iterator[Result]:
    for bits in BITS:
        yield _adapted(trial, bits, tokens=3, part_rows=(32, 32))
    yield _adapted(trial, 4, tokens=3, part_rows=(48, 16, 16))
    yield _adapted(trial, 16, tokens=9, part_rows=(32, 32))
    yield _adapted(trial, 16, tokens=9, part_rows=(48, 16, 16))


def _adapted(trial: Trial, bits: int, tokens: int, part_rows: tuple[int, ...]) -> Result:
    rows, columns, rank, gated = sum(part_rows), 192, 16, len(part_rows) == 2
    layer = Linear(trial.matrix(np.arange(rows), columns, bits), None, gated, "silu" if gated else "none")
    down, up = trial.normal(2, len(part_rows) * rank, columns) / 16, trial.normal(2, rows, rank) / 4
    chosen = trial.ints([2, 0, 1, 1, 0, 2, 2, 1, 1])
    update = LowRank(trial.send(down), trial.send(up), part_rows, chosen, trial.blank(tokens * rows))
    x, out = trial.send(trial.normal(tokens, columns)), trial.blank(tokens, rows // 2 if gated else rows)
    trial.ops.adapted_linear(x, layer, update, out, trial.norm(columns))
    return Result(f"{bits} bits, {tokens} tokens, {len(part_rows)} parts", trial.read(out))


def add_norm(trial: Trial) -> Iterator[Result]:
    x, out = (trial.send(trial.normal(2, 264)) for _ in range(2))
    trial.ops.add_norm(x, trial.norm(264), out)
    yield Result("two rows", trial.read(out))


def add(trial: Trial) -> Iterator[Result]:
    period = TOKEN_PERIOD, COLUMN_PERIOD
    x, out = (trial.send(repeated(trial.normal(*period), 9, 264)) for _ in range(2))
    trial.ops.add(x, out)
    yield Result("nine rows", trial.read(out), period)


def gather(trial: Trial) -> Iterator[Result]:
    x, out = trial.send(trial.normal(9, 80)), trial.blank(3, 64)
    trial.ops.gather(x[:, 8:72], trial.ints([8, 0, 3]), out)
    yield Result("three rows", trial.read(out))


def experts(trial: Trial) -> Iterator[Result]:
    count, fan, width, inner, period = 4, 2, 128, 64, (TOKEN_PERIOD, COLUMN_PERIOD)
    down_rows = np.arange(count)[:, None] * COLUMN_PERIOD + np.arange(width) % COLUMN_PERIOD
    for bits in BITS:
        gate_up = trial.matrix(np.arange(count * 2 * inner), width, bits)
        layer = Experts(gate_up, trial.matrix(down_rows.flatten(), inner, bits), count, fan, renormalize=True)
        for tokens in (2, 20):
            ranks = np.stack([trial.random.permutation(count) for _ in range(TOKEN_PERIOD)])
            logits = trial.send(repeated(ranks / 2, tokens, count), "float32")
            x = trial.send(repeated(trial.normal(*period) / 4, tokens, width))
            trial.ops.experts(x, trial.norm(width), logits, layer, None)
            yield Result(f"{bits} bits, {tokens} tokens", trial.read(x), period)


def attention(trial: Trial) -> Iterator[Result]:
    """Two decodes and a prefill. The values repeat along a head, and so the results do."""
    sequences, heads, kv_heads, period = [(1, 400), (1, 3), (40, 70)], 4, 2, 5
    tokens = sum(count for count, _ in sequences)
    for head_dim in trial.head_dims:
        batch, slots = trial.batch(sequences)
        past = np.concatenate([each[:-count] for each, (count, _) in zip(slots, sequences, strict=True)])
        cache = np.full((2, len(batch.pages) * PAGE_SIZE, kv_heads, head_dim), np.nan, np.float32)
        cache[0, past] = trial.normal(len(past), kv_heads, head_dim)
        cache[1, past] = repeated(trial.normal(len(past), kv_heads, period), len(past), kv_heads, head_dim)
        keys, values = (trial.send(part.reshape(-1, PAGE_SIZE, kv_heads, head_dim)) for part in cache)
        layer = Attention(keys, values, 1.3 * head_dim**-0.5, None, trial.norm(head_dim), trial.norm(head_dim))

        new_values = repeated(trial.normal(tokens, kv_heads, period), tokens, kv_heads, head_dim)
        qkv = np.concatenate((trial.normal(tokens, heads + kv_heads, head_dim), new_values), 1)
        angles = trial.normal(tokens, head_dim // 2)
        rotation = trial.send(np.concatenate((np.cos(angles), np.sin(angles)), 1), "float32")
        out = trial.blank(tokens, heads * head_dim)
        trial.ops.attention(trial.send(qkv.reshape(tokens, -1)), rotation, layer, batch, out)
        found = trial.read(out).reshape(tokens, heads, head_dim)
        yield Result(f"heads of {head_dim}", found, (tokens, heads, period))
        if head_dim in CACHED_HEAD_DIMS and CACHED_HEAD_DIMS[-1] in trial.head_dims:
            queries = trial.send(trial.normal(tokens, heads * head_dim))
            trial.ops.attention(queries, rotation, replace(layer, k_norm=None, borrowed=True), batch, out)
            found = trial.read(out).reshape(tokens, heads, head_dim)
            yield Result(f"heads of {head_dim}, borrowed", found, (tokens, heads, period))


CASES: tuple[Cases, ...] = (embed, rotary, linear, adapted_linear, add_norm, add, gather, experts, attention)
