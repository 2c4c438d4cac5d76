"""Lays a scheduled step out as one run of int32 words, and sends it to the device in one copy."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.config import PAGE_SIZE, EngineConfig
from engine.footprint import staging_words
from engine.ops.interface import Batch
from engine.ops.sampling import ROW, pack_row
from engine.scheduling.request import Request
from engine.scheduling.scheduler import Work

PADDING_TOKEN = array("i", (0, -1, 0, 0, 0))
PADDING_SEQUENCE = array("i", (0, 0, 0, 0))


class Shape(NamedTuple):
    """What fixes a batch's place in the buffer and its launches, and so what a graph is captured for."""

    tokens: int
    sequences: int
    decodes: int
    longest_query: int


@dataclass(slots=True)
class Staged:
    batch: Batch
    draws: Tensor
    """A row for the `sample` op for each token to sample."""
    count: int
    sources: Tensor | None
    """The token that each is sampled after; None if that is every token."""


class Staging:
    def __init__(self, config: EngineConfig) -> None:
        words = staging_words(config)
        self._device = torch.zeros(words, dtype=torch.int32, device=config.device)
        # Two, because the copy for one step may still be queued while the next is laid out.
        self._hosts = [torch.empty(words, dtype=torch.int32, pin_memory=config.device == "cuda") for _ in range(2)]
        self._views: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def batch(self, shape: Shape) -> Batch:
        if (views := self._views.get(shape[:2])) is None:
            tokens, sequences, pages = self._device.tensor_split(
                (5 * shape.tokens, 5 * shape.tokens + 4 * shape.sequences)
            )
            views = tokens.view(-1, 5), sequences.view(-1, 4), pages
            if shape.decodes == shape.tokens:  # the shapes of decode steps recur, and are few
                self._views[shape[:2]] = views
        return Batch(*views, shape.decodes, shape.longest_query)

    def upload(self, step: list[Work], shape: Shape, unread: Mapping[Request, int]) -> Staged:
        """`unread` gives each request's place among the last step's samples."""
        tokens, sequences, pages, sources, draws = (array("i") for _ in range(5))
        count = 0
        for work in step:
            request, end = work.request, work.start + work.count
            ids = [*request.tokens[work.start : end]]
            if len(ids) + len(work.draft) < work.count:
                ids.append(-1 - unread[request])
            _add_tokens(tokens, request, work.start, [*ids, *work.draft])
            sequences.extend((count, work.count, end, len(pages)))
            count += work.count
            for back in reversed(range(work.samples)):
                sources.append(count - 1 - back)
                draws.frombytes(pack_row(request, len(pages), end - back))
            pages.extend(request.pages)
        words = tokens + PADDING_TOKEN * (shape.tokens - count)
        words += sequences + PADDING_SEQUENCE * (shape.sequences - len(step)) + pages + draws + sources

        self._hosts.reverse()
        host = self._hosts[0][: len(words)]
        host.numpy()[:] = words
        self._device[: len(words)].copy_(host, non_blocking=True)
        split = len(words) - len(sources)
        return Staged(
            self.batch(shape),
            self._device[split - len(sources) * ROW.size // 4 : split],
            len(sources),
            self._device[split : len(words)] if len(sources) < count else None,
        )


def _add_tokens(words: "array[int]", request: Request, start: int, ids: list[int]) -> None:
    if len(ids) == 1 and start >= request.prompt_length:
        slot = request.pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE
        position = start + request.position_offset
        words.extend((ids[0], slot, position, position, position))
        return
    index = np.arange(start, start + len(ids))
    table = np.empty((len(ids), 5), np.int32)
    table[:, 0] = ids
    table[:, 1] = np.array(request.pages)[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
    table[:, 2:] = index[:, None] + request.position_offset
    if request.positions is not None:
        given = request.positions[start : start + len(ids)]
        table[: len(given), 2:] = given
    words.frombytes(table.tobytes())
