"""Runs the vision tower for the pieces of pictures that a step computes, and hands their features to the decoder."""

import logging
from collections.abc import Iterator

import numpy as np

from engine.config import EngineConfig
from engine.device.context import current_device, is_out_of_memory
from engine.device.interface import Buffer
from engine.media.prompt import Piece
from engine.memory.tower import encoder_buffers
from engine.runtime.features import FeatureCache
from engine.runtime.protocols import Tower
from engine.scheduling.request import Finish, Request
from engine.scheduling.scheduler import Work
from engine.specs.model import ModelSpec
from engine.specs.vision import Form

log = logging.getLogger(__name__)

NOT_A_NUMBER = Finish(
    "abort",
    message="The vision tower's output was not a number. If it runs in float16, try --dtype bfloat16.",
    status=500,
)


class Encoder:
    def __init__(self, spec: ModelSpec, config: EngineConfig, tower: Tower) -> None:
        self.tower, self._device = tower, current_device(config)
        buffers = self._device.allocate(encoder_buffers(spec, config))
        self.cache = FeatureCache(self._device, buffers["cache"])
        self.early = buffers["additions"] if len(buffers["additions"]) else None
        """What the decoder is to add to the step's rows in its early layers. It is zero but for pictures' rows."""
        self._early_rows = 0
        self.encoded = 0
        """How many pieces have been through the tower."""

    def splice(self, step: list[Work], hidden: Buffer, failed: dict[Request, Finish]) -> Buffer | None:
        """Writes the features of the step's pictures over their placeholders' embeddings in `hidden`.

        Returns `early`, unless it is all zero. A request that goes into `failed` must still run this step, since
        others may be sharing the pages of the text before its picture.
        """
        self._clear_early()
        wanted: dict[bytes, Piece] = {}
        uses: dict[bytes, list[tuple[slice, slice]]] = {}
        for piece, rows, part in _touched(step):
            wanted[piece.digest] = piece
            uses.setdefault(piece.digest, []).append((rows, part))
        for digest, features in self.features(list(wanted.values())):
            if isinstance(features, Finish):
                # Also a request that did not touch the piece: it may share pages that another was to compute.
                holders = (work.request for work in step if any(span.digest == digest for span in work.request.spans))
                failed |= dict.fromkeys(holders, features)
                continue
            for rows, part in uses[digest]:
                self._device.copy(features[0, part], hidden[rows])
                if self.early is not None:
                    self._early_rows = max(self._early_rows, rows.stop)
                    for level, added in zip(features[1:], self.early, strict=True):
                        self._device.copy(level[part], added[rows])
        return self.early if self._early_rows else None

    def _clear_early(self) -> None:
        if self.early is not None and self._early_rows:
            for added in self.early:
                self._device.zero(added[: self._early_rows])
            self._early_rows = 0

    def features(self, pieces: list[Piece]) -> Iterator[tuple[bytes, Buffer | Finish]]:
        """Each piece's digest, and its features or why it has none. The next piece's may overwrite them."""
        missing: dict[tuple[tuple[int, ...], Form], list[Piece]] = {}
        for piece in pieces:
            if (features := self.cache.get(piece.digest)) is None:
                missing.setdefault((piece.pixels.shape, piece.form), []).append(piece)
            else:
                yield piece.digest, features
        for ((_, height, width, _), _), alike in missing.items():
            count = self.tower.room_for(height, width)
            for start in range(0, len(alike), count):
                batch = alike[start : start + count]
                for piece, outcome in zip(batch, self._encode(batch), strict=True):
                    if not isinstance(outcome, Finish):
                        self.cache.put(piece.digest, outcome)
                    yield piece.digest, outcome

    def _encode(self, pieces: list[Piece]) -> list[Buffer | Finish]:
        self.encoded += len(pieces)
        try:
            features = self.tower.encode(np.stack([piece.pixels for piece in pieces]), pieces[0].form)
            sound = self.tower.are_finite(features)  # the one wait for the device
        except Exception as error:  # A fault of the device itself will also stop the next step, and so the engine.
            log.exception("The vision tower failed")
            if is_out_of_memory(error):
                message = "Memory ran out in the vision tower. Free some, or lower max_pixels."
                return [Finish("abort", message=message, status=503)] * len(pieces)
            return [Finish("abort", message=f"The vision tower failed: {error}", status=500)] * len(pieces)
        if not all(sound):
            log.error(NOT_A_NUMBER.message)
        return [each if fine else NOT_A_NUMBER for each, fine in zip(features, sound, strict=True)]


def _touched(step: list[Work]) -> Iterator[tuple[Piece, slice, slice]]:
    """Each piece that the step computes some of, with those of the step's rows and which of its tokens they are."""
    first = 0
    for work in step:
        for span in work.request.spans:
            start, end = max(span.start, work.start), min(span.end, work.start + work.count)
            if start < end and isinstance(span, Piece):
                shift, own = first - work.start, span.first - span.start
                yield span, slice(start + shift, end + shift), slice(start + own, end + own)
        first += work.count
