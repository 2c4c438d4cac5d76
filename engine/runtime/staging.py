"""Lays a scheduled step out as one run of int32 words, and sends it to the device in one copy."""

from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.config import PAGE_SIZE
from engine.device.interface import Buffer, Device
from engine.memory.steps import DRAW_WORDS, SEQUENCE_WORDS, STATE_SAVES, STATE_WORDS, TOKEN_WORDS
from engine.ops.interface import Batch, HostBatch, Shape, sample_reference
from engine.ops.sampling import pack_row
from engine.scheduling.request import Request, StateUse
from engine.scheduling.scheduler import Work
from engine.specs.model import ModelSpec

PADDING_TOKEN = array("i", (0, -1, 0, 0, 0, 0))
PADDING_SEQUENCE = array("i", (0, 0, 0, 0))
KEPT_VIEWS = 128
"""The first shapes to be laid out are those of the graphs, which recur."""

Words = TypeVar("Words", Buffer, NDArray[np.int32])


def shape_of(step: list[Work]) -> Shape:
    counts = [work.count for work in step]
    return Shape(sum(counts), len(step), counts.count(1), max(counts, default=0))


@dataclass(slots=True)
class Staged:
    batch: Batch
    draws: Buffer
    """A row for the `sample` op for each token to sample."""
    count: int
    sources: Buffer | None
    """The token that each is sampled after; None if that is every token."""


class Staging:
    def __init__(
        self, device: Device, words: Buffer, stages: NDArray[np.int32], spec: ModelSpec, draw_offset: int = 0
    ) -> None:
        """Steps go to `words` through each of the pinned `stages` in turn.

        A row's draw is for the token after it, or for one that is `draw_offset` further on.
        """
        self._device, self._words, self._hosts = device, words, deque(stages)
        self._draw_offset = draw_offset
        self._tables = 2 if spec.pooled_window else 1
        self._state_words = STATE_WORDS if spec.recurrent else 0
        self._views: dict[tuple[int, int], list[tuple[Buffer, Buffer, Buffer]]] = {}
        self.uploaded: NDArray[np.int32] | None = None
        """The last step's words, unless another rank has replaced them on the device."""

    def words(self, count: int) -> Buffer:
        return self._words[:count]

    def batch(self, shape: Shape) -> Batch:
        if (views := self._views.get(shape[:2])) is None:
            views = self._split(self._words, shape)
            if len(self._views) < KEPT_VIEWS:
                self._views[shape[:2]] = views
        hosts = (
            [None] * 2 if self.uploaded is None else [HostBatch(*table) for table in self._split(self.uploaded, shape)]
        )
        windowed = Batch(*views[1], shape.decodes, shape.longest_query, host=hosts[1]) if self._tables > 1 else None
        states = None
        if self._state_words:
            states = _rows(self._words[: shape.sequences * STATE_WORDS], STATE_WORDS)
        return Batch(*views[0], shape.decodes, shape.longest_query, windowed, hosts[0], states)

    def _split(self, words: Words, shape: Shape) -> list[tuple[Words, Words, Words]]:
        """The tokens, sequences and pages of each table."""
        token_words = shape.tokens * TOKEN_WORDS
        table_words = token_words + shape.sequences * SEQUENCE_WORDS
        tables_start = shape.sequences * self._state_words
        pages_start = tables_start + self._tables * table_words
        tables = []
        for start in range(tables_start, pages_start, table_words):
            tokens, sequences = words[start : start + token_words], words[start + token_words : start + table_words]
            tables.append((_rows(tokens, TOKEN_WORDS), _rows(sequences, SEQUENCE_WORDS), words[pages_start:]))
        return tables

    def upload(self, step: list[Work], shape: Shape, unread: Mapping[Request, int]) -> Staged:
        """`unread` gives each request's place among the last step's samples."""
        words, pages, draws, sources = (array("i") for _ in range(4))
        tokens = first_page = 0
        for work in step:
            tokens += work.count
            for back in reversed(range(work.samples)):
                sources.append(tokens - 1 - back)
                draws.frombytes(pack_row(work.request, first_page, work.start + work.count - back + self._draw_offset))
            first_page += len(work.request.pages)
        if self._state_words:
            _add_states(words, step, shape)
        _add_table(words, pages, step, [work.request.pages for work in step], shape, unread)
        if self._tables > 1:
            _add_table(words, pages, step, [work.request.window_pages for work in step], shape, unread)
        words += pages + draws + sources
        self.uploaded = np.frombuffer(words, np.int32)

        self._hosts.rotate()
        host = self._hosts[0][: len(words)]
        host[:] = self.uploaded
        self._device.upload(host, self._words[: len(words)])
        sources_start = len(words) - len(sources)
        return Staged(
            self.batch(shape),
            self._words[sources_start - len(sources) * DRAW_WORDS : sources_start],
            len(sources),
            self._words[sources_start : len(words)] if len(sources) < tokens else None,
        )


def _rows(words: Words, width: int) -> Words:
    return words.reshape(-1, width) if isinstance(words, np.ndarray) else words.view(-1, width)


def _add_states(words: "array[int]", step: list[Work], shape: Shape) -> None:
    uses = [work.request.state_use for work in step] + [StateUse()] * (shape.sequences - len(step))
    for source, saves in uses:
        words.append(source)
        for save in (*saves, *[(0, 0)] * (STATE_SAVES - len(saves))):
            words.extend(save)


def _add_table(
    words: "array[int]",
    pages: "array[int]",
    step: list[Work],
    held: "list[array[int]]",
    shape: Shape,
    unread: Mapping[Request, int],
) -> None:
    """Appends a table's tokens and sequences to `words`, and the pages `held` by each request to `pages`."""
    sequences, tokens = array("i"), 0
    for work, own in zip(step, held, strict=True):
        request, end = work.request, work.start + work.count
        if (ids := work.inputs) is None:
            known = work.start < len(request.tokens)
            ids = request.tokens[work.start : end] if known else [sample_reference(unread[request])]
        _add_tokens(words, request, own, work.start, [*ids, *work.draft])
        sequences.extend((tokens, work.count, end, len(pages)))
        tokens += work.count
        pages.extend(own)
    words += PADDING_TOKEN * (shape.tokens - tokens) + sequences + PADDING_SEQUENCE * (shape.sequences - len(step))


def _add_tokens(words: "array[int]", request: Request, pages: "array[int]", start: int, ids: list[int]) -> None:
    if len(ids) == 1 and start >= request.prompt_length:
        slot = pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE
        position = start + request.position_offset
        words.extend((ids[0], slot, position, position, position, 0))
        return
    index = np.arange(start, start + len(ids))
    table = np.zeros((len(ids), TOKEN_WORDS), np.int32)
    table[:, 0] = ids
    table[:, 1] = np.array(pages)[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
    table[:, 2:5] = index[:, None] + request.position_offset
    if request.positions is not None:
        given = request.positions[start : start + len(ids)]
        table[: len(given), 2:5] = given
    for span in request.spans:
        if span.two_way:
            inside = (span.start <= index) & (index < span.end)
            table[inside, 5] = span.end - 1 - index[inside]
    words.frombytes(table.tobytes())
