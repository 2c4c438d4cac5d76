"""The ops, and the data they work on. Each op writes its result to `out`; the reference back end defines them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from engine.config import PAGE_SIZE
from engine.device.interface import Buffer
from engine.ops.delta import Delta
from engine.ops.loading import LOADING_OPS, LoadingOps
from engine.ops.logits import LOGITS_OPS, LogitsOps
from engine.ops.low_rank import LowRank
from engine.ops.packed import Packed
from engine.ops.tower import TOWER_OPS, TowerOps
from engine.specs.layers import Activation

OPS = (
    "embed",
    "rotary",
    "linear",
    "refine",
    "adapted_linear",
    "add_norm",
    "add",
    "gather",
    "pick",
    "multiply",
    "scale",
    "clamp",
    "delta",
    "experts",
    "attention",
    "sample",
    *TOWER_OPS,
    *LOGITS_OPS,
    *LOADING_OPS,
)

NO_WINDOW = 1 << 30
"""What kernels are given as the window of a layer that has none."""
LOG2_E = math.log2(math.e)
"""Kernels scale attention scores by this, as a GPU raises 2 to a power faster than e."""

Matrix = Buffer | Packed
"""[outputs, inputs]"""
References = TypeVar("References", int, Buffer)


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Buffer | None = None
    gated: bool = False
    """Rows alternate gate, up; the output is the activated gate times up, half as wide."""
    activation: Activation = "none"
    module: str = ""
    """The name of its first part, by which adapters find it."""


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each token takes the `fan` with the highest logits."""

    gate_up: Matrix
    """Every expert's rows, one expert after another."""
    down: Matrix
    count: int
    fan: int
    renormalize: bool
    """The weights are a softmax over the chosen experts, not over all."""


@dataclass(frozen=True)
class Norm:
    weight: Buffer
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Buffer
    bias: Buffer
    eps: float


@dataclass(frozen=True)
class Rotary:
    frequencies: Buffer  # [head_dim / 2] float32
    axes: Buffer  # [head_dim / 2] int32
    gain: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention settings and its cache."""

    keys: Buffer  # [pages, PAGE_SIZE, kv_heads, head_dim]
    values: Buffer
    scale: float
    window: int | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    key_scales: Buffer | None = None
    """float32 [pages, PAGE_SIZE, kv_heads], if the cache is int8."""
    value_scales: Buffer | None = None
    borrowed: bool = False
    """An earlier layer has written this cache, and this one has only queries."""


class Shape(NamedTuple):
    """What fixes a batch's place in its buffer and its launches, and so what a graph is captured for."""

    tokens: int
    sequences: int
    decodes: int
    longest_query: int


class HostBatch(NamedTuple):
    tokens: NDArray[np.int32]
    sequences: NDArray[np.int32]
    pages: NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """One step's layout, in int32 device tensors so that a captured graph can be replayed on new contents.

    Padding tokens have slot -1, and padding sequences have length 0.
    """

    tokens: Buffer
    """[tokens, 6]: id, cache slot, three positions, and how many later tokens it sees.

    A negative id is a `sample_reference`.
    """
    sequences: Buffer
    """[sequences, 4]: first token, token count, length with those tokens, and where its pages start in `pages`."""
    pages: Buffer
    decodes: int
    """This many leading sequences have one token each."""
    longest_query: int
    """No sequence has more tokens than this."""
    windowed: "Batch | None" = None
    """The same, with the slots and pages of the window layers, if those have their own."""
    host: HostBatch | None = None
    """If the host has a copy."""
    states: Buffer | None = None
    """[sequences, 9], if the model has recurrent layers: the slot that each starts from, or -1 for none; then up to
    four times, after how many of its tokens to save the state, in order, and in which slot. Zeros fill the row."""
    wanted: "Batch | None" = None
    """Its first sequences, if the others need only fill the caches."""

    @property
    def shape(self) -> Shape:
        return Shape(self.tokens.shape[0], self.sequences.shape[0], self.decodes, self.longest_query)

    def leading(self, tokens: int, sequences: int, longest_query: int) -> "Batch":
        """Its first sequences, which include every decode."""
        windowed = self.windowed and self.windowed.leading(tokens, sequences, longest_query)
        return Batch(
            self.tokens[:tokens], self.sequences[:sequences], self.pages, self.decodes, longest_query, windowed
        )

    def slots(self, first_page: int, length: int) -> Buffer:
        """The cache slot of each token of a sequence. This and `layout` are for the torch runtime."""
        pages = self.pages[first_page : first_page - (-length // PAGE_SIZE), None].long()
        return (pages * PAGE_SIZE + pages.new_tensor(range(PAGE_SIZE))).flatten()[:length]

    @cached_property
    def layout(self) -> list[tuple[slice, Buffer]]:
        """Each sequence's tokens and cache slots. This waits for the device."""
        return [
            (slice(first, first + count), self.slots(first_page, length))
            for first, count, length, first_page in self.sequences.tolist()
            if length
        ]


def sample_reference(place: int) -> int:
    """The id that stands for one of the last step's samples, which only the device knows yet."""
    return -1 - place


def referred_place(reference: References) -> References:
    return -1 - reference


def referred_token(reference: int, samples: NDArray[np.int32]) -> int:
    """As in the `embed` op, token 0 stands in where the logits were not numbers."""
    return max(int(samples[referred_place(reference)]), 0)


@runtime_checkable
class Planned(Protocol):
    """An `attention` op that has work to do on the host for each step."""

    def plan(self, batch: Batch) -> None:
        """Called before a graph is captured on `batch`, and before each replay."""


class Ops(TowerOps, LogitsOps, LoadingOps, Protocol):
    def embed(
        self, table: Matrix, batch: Batch, sampled: Buffer, history: Buffer, out: Buffer, gain: float = 1
    ) -> None:
        """Looks each token up, and records its id at its cache slot in `history`."""

    def rotary(self, rotary: Rotary, batch: Batch, out: Buffer) -> None:
        """`out` is float32 [tokens, head_dim]: each token's cosines, then its sines."""

    def linear(self, x: Buffer, layer: Linear, out: Buffer, norm: Norm | None = None, add: bool = False) -> None:
        """Applies `layer` to `x`, after an RMS `norm` if given. `add` adds to `out`. `out` may be float32."""

    def adapted_linear(
        self, x: Buffer, layer: Linear, update: LowRank, out: Buffer, norm: Norm | None = None, add: bool = False
    ) -> None:
        """`linear`, with each token's own `update` added before the gate. Only a gated layer may have an activation."""

    def refine(self, x: Buffer, norm: Norm, low: Packed, logits: Buffer, sets: int | None) -> None:
        """Adds a split head's `low` plane to the float32 `logits` that its high one gave for the norm of `x`.

        Given `sets`, a multiple of 8, tokens are dealt to them in turn, and each one's best `REFINED_IN_A_SET` gain.
        """

    def add_norm(self, x: Buffer, norm: Norm, out: Buffer) -> None:
        """Adds the RMS norm of `x` to `out`."""

    def add(self, x: Buffer, out: Buffer) -> None:
        """Adds `x` to `out`."""

    def gather(self, x: Buffer, rows: Buffer, out: Buffer) -> None:
        """Copies the rows of `x` that int32 `rows` names. `x` and `out` may have any stride between their rows."""

    def pick(self, x: Buffer, columns: Buffer, out: Buffer) -> None:
        """Copies the columns of `x` that int32 `columns` names."""

    def multiply(self, factors: Buffer, out: Buffer, sigmoid: bool = False) -> None:
        """Multiplies `out` by `factors` [tokens, parts, any], which may have gaps, or by their sigmoid."""

    def scale(self, x: Buffer, gain: float) -> None:
        """In place."""

    def clamp(self, x: Buffer, bounds: Sequence[float], out: Buffer, gelu: bool = False) -> None:
        """Between two `bounds`, and then through GELU's tanh form if asked. `out` may be `x`."""

    def delta(self, x: Buffer, gates: Buffer, layer: Delta, batch: Batch, out: Buffer) -> None:
        """A Gated DeltaNet between its projections. `x` has queries, keys, values and output gates."""

    def experts(self, x: Buffer, norm: Norm, logits: Buffer, layer: Experts, shared: Buffer | None) -> None:
        """Adds to `x` the weighted results of each token's experts on its norm. `logits` is float32.

        A `shared` expert's result is added too, weighted by the sigmoid of one more logit.
        """

    def attention(self, qkv: Buffer, rotation: Buffer, layer: Attention, batch: Batch, out: Buffer) -> None:
        """Norms and rotates queries and keys, caches keys and values, and attends causally. May overwrite `qkv`."""

    def sample(self, logits: Buffer, rows: Buffer, batch: Batch, history: Buffer, out: Buffer) -> None:
        """Draws a token for each row of float32 `logits`, or -1 where they are not numbers. May overwrite `logits`.

        `rows` is int32, and holds one `engine.ops.sampling.ROW` for each.
        """
