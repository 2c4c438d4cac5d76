"""The entries of a model's list of tensors: where each is in the checkpoint, its shape, and how far it may be packed.

The loader fills that list and the plan sums it. It is a tree of dictionaries and lists, whose keys are the roles that
the entries play in the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from engine.specs.layers import Activation, ExpertsSpec
from engine.specs.scheme import Format


@dataclass(frozen=True)
class TensorSpec:
    """Held as it is stored. The checkpoint may give it further leading dimensions of 1."""

    name: str
    shape: tuple[int, ...]
    exact: bool = False
    """In float32, whatever the activations' type."""


@dataclass(frozen=True)
class ScalarSpec:
    """One number, which the host keeps."""

    name: str
    otherwise: float
    """Its value with no name, or among random weights."""


@dataclass(frozen=True)
class TableSpec:
    """Stays on disk, and the host reads the rows that it needs."""

    name: str
    shape: tuple[int, int]


@dataclass(frozen=True)
class NormSpec:
    module: str
    """Empty if it has no weight."""
    size: int
    eps: float
    offset: float = 0.0
    """Added to the stored weight."""
    gain: float = 1.0
    """Then multiplies it."""
    centred: bool = False
    """A LayerNorm, with a bias, and not an RMS norm."""
    order: tuple[int, ...] = ()
    """Its channels, if it is given them in another order than they are stored in."""


class Projection(NamedTuple):
    module: str
    rows: int


@dataclass(frozen=True)
class MatrixSpec:
    """Projections of one input, fused."""

    parts: tuple[Projection, ...]
    columns: int
    gated: bool = False
    """The parts come in pairs, a gate and its partner, whose rows alternate. Otherwise they are stacked."""
    fewest_bits: Literal[4, 8, 16] = 4
    """What `--quantization` may round it to."""
    is_head: bool = False
    """It gives a decoder's logits, and so may be split into planes."""
    formats: tuple[Format | None, ...] = ()
    """In a quantised checkpoint, how its config says that the parts are stored."""
    after: NormSpec | None = None
    """A norm that feeds this and nothing else, so that a factor for each column can be moved into it."""
    extra_rows: int = 0
    """Zeros after each part."""
    extra_columns: int = 0
    row_scale: str = ""
    """A tensor that each output is multiplied by. It is folded into the rows and the bias, and then costs nothing."""
    stored_columns: tuple[int, ...] = ()
    """The further dimensions that the columns are stored in, as a convolution's are."""
    column_order: tuple[int, ...] = ()
    """The stored column that each one is, if they are not in order."""
    transposed: bool = False
    """Stored as the bare tensor `MODULE_weight`, of [columns, rows]."""
    random_gain: float = 1.0
    """What random weights are multiplied by."""

    @property
    def reworked(self) -> bool:
        """Whether its numbers are changed on the way in, so that stored codes cannot be kept."""
        return bool(self.extra_rows or self.extra_columns or self.row_scale or self.column_order)

    @property
    def shape(self) -> tuple[int, int]:
        """As it is held."""
        return sum(part.rows + self.extra_rows for part in self.parts), self.columns + self.extra_columns


@dataclass(frozen=True)
class LinearSpec:
    matrix: MatrixSpec
    bias: bool = False
    activation: Activation = "none"


@dataclass(frozen=True)
class ExpertStacks:
    """Every expert's rows, one expert after another."""

    gate_up: MatrixSpec
    down: MatrixSpec
    experts: ExpertsSpec


Entry = TensorSpec | ScalarSpec | TableSpec | NormSpec | MatrixSpec | LinearSpec | ExpertStacks
Tensors = dict[str, Any]
"""By role: an entry, further `Tensors`, or a list of either."""


def entries(tree: Any) -> Iterator[Entry]:
    if isinstance(tree, dict | list):
        branches = tree.values() if isinstance(tree, dict) else tree
        for branch in branches:
            yield from entries(branch)
    else:
        yield tree


def single(module: str, rows: int) -> tuple[Projection]:
    return (Projection(module, rows),)
