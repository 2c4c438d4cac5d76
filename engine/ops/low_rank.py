"""Adapters' updates to a linear layer, for the `adapted_linear` op."""

from dataclasses import dataclass

from engine.device.interface import Buffer


@dataclass(frozen=True)
class LowRank:
    """Every adapter's update to one linear layer, whose parts each have their own. Zeros fill what one lacks."""

    down: Buffer  # [adapters, parts * rank, inputs]
    """If a norm comes first, its weight is folded into this."""
    up: Buffer  # [adapters, outputs, rank], one part after another
    part_rows: tuple[int, ...]
    chosen: Buffer
    """int32: the adapter of each of the step's tokens, counted from 1, or 0 for none."""
    room: Buffer
    """For a gated layer's results before the gate."""

    def pairs(self, tokens: int) -> Buffer:
        """In `room`: columns that alternate gate and up."""
        rows = self.up.shape[1]
        return self.room[: tokens * rows].view(tokens, rows)
