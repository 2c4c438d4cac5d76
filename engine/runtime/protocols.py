"""What the runtime asks of a model, be it native or hosted."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from engine.device.interface import Buffer
from engine.models.adapters import AdaptedOps
from engine.models.drafter import LoadedDrafter
from engine.ops.interface import Batch
from engine.specs.vision import Form


class Decoder(Protocol):
    hidden: Buffer
    """[tokens, width]: what `embed` writes, `forward` works on in place, and `logits` takes rows of."""

    def embed(self, batch: Batch, sampled: Buffer) -> None:
        """Looks each token up, and records its id in `history`. `sampled` has the last step's tokens."""

    @property
    def history(self) -> Buffer:
        """int32: the id of the token in each cache slot."""

    def forward(self, batch: Batch, depth: int | None = None, early: Buffer | None = None) -> None:
        """Runs the layers, or the first `depth` of them.

        `early` is [layers, tokens or more, width]: what pictures add to `hidden` after each of the first layers.
        """

    def logits(self, hidden: Buffer, out: Buffer, sets: int | None = None) -> None:
        """`out` is float32 [rows, vocabulary]. Given the `refine` op's `sets`, unlikely tokens' may be rough."""


class Tower(Protocol):
    def room_for(self, height: int, width: int) -> int:
        """How many pieces of this many pixels go through at once. At least 1."""

    def encode(self, pieces: NDArray[Any], form: Form) -> Buffer:
        """From [pieces, frames, height, width, 3] to [pieces, 1 + early layers, tokens, the decoder's width].

        The result is contiguous, and the next call may overwrite it.
        """

    def are_finite(self, features: Buffer) -> list[bool]:
        """For each piece of what `encode` gave. Waits for the device."""


class Model(NamedTuple):
    """What a runner is given."""

    decoder: Decoder
    tower: Tower | None
    weights_bytes: int
    adapters: AdaptedOps | None = None
    drafter: LoadedDrafter | None = None
