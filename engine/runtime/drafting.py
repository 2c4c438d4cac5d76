"""Runs a drafter around its model's steps.

Its caches lie in the model's pages, so reuse, preemption and rolling back need nothing of their own. After every step
it follows: one pass takes the step's tokens and all its samples, while the host is still reading those. Before the
next step the host knows which sample was the last to hold. That row gives the first draft, and a pass of one token
gives each further one. The model takes the drafts from the device, as it takes its own last samples.

A head's last slot in a reused prefix was made with the token that followed it then. If a request parts just there, its
drafts see one key that is not its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.device.context import current_device
from engine.device.interface import Buffer, Device
from engine.memory.drafter import pass_buffers, pass_host_buffers, vocabulary_buffers
from engine.memory.packing import GREEDY_SETS
from engine.memory.steps import logit_rows
from engine.models.drafter import LoadedDrafter
from engine.models.heads import Head, MtpHead
from engine.ops.interface import Shape, referred_token, sample_reference
from engine.runtime.graphs import Graphs
from engine.runtime.staging import Staging, shape_of
from engine.scheduling.request import Request
from engine.scheduling.scheduler import Work


class _Pass(NamedTuple):
    """One that has been laid out."""

    shape: Shape
    rows: int
    """Without padding."""


class DraftRunner:
    def __init__(self, drafter: LoadedDrafter, sampled: Buffer, received: NDArray[np.int32]) -> None:
        """`sampled` has a step's samples, and then room for its drafts. `received` is the host's copy of it."""
        spec, config = drafter.spec, drafter.config
        self._decoder, self._ops, self._sampled = drafter.decoder, drafter.selection.ops, sampled
        self._device = device = current_device(config)
        buffers = device.allocate(pass_buffers(spec, config))
        host = {name: device.pinned(each) for name, each in pass_host_buffers(config).items()}
        self._latest, self._received, self._drafted = buffers["latest"], received, device.event()
        self._first_place = logit_rows(config)
        self._lag = 1 - spec.lead
        """A head's slot for a token holds what it made of the next one."""
        # A draft is drawn before it is run.
        self._staging = Staging(device, buffers["words"], host["stages"], spec.decoder, draw_offset=self._lag - 1)
        self._graphs = Graphs(device, self._decoder, drafter.selection, self._staging, spec.decoder, config)
        self._vocabulary = _Vocabulary(device, drafter)
        self._following: _Pass | None = None
        self._origins: dict[Request, int] = {}
        """Adding a token's index to this gives its row in the last pass that followed."""
        self._unread: list[Work] = []

    def propose(self, step: list[Work]) -> None:
        """Queues the step's drafts. Until `read`, they are references to the device's samples."""
        drafting = sorted((work for work in step if work.draft), key=lambda work: -len(work.draft))
        self._unread = drafting
        if not drafting:
            return
        hidden, place = self._decoder.hidden, self._first_place
        for work, latest in zip(drafting, self._latest, strict=False):
            self._device.copy(hidden[self._origins[work.request] + work.certain - 1], latest)
        self._device.copy(self._latest[: len(drafting)], hidden[: len(drafting)])
        references: list[list[int]] = [[] for _ in drafting]
        longest = len(drafting[0].draft)
        for depth in range(longest):
            links = []
            for row, work in enumerate(work for work in drafting if len(work.draft) > depth):
                references[row].append(sample_reference(place + row))
                start = work.certain + depth - self._lag
                links.append(Work(work.request, start, count=1, samples=1, inputs=references[row][-1:]))
            self._draft(links, self._sampled[place : place + len(links)], is_last=depth == longest - 1)
            place += len(links)
        for work, draft in zip(drafting, references, strict=True):
            work.draft = draft
        drafts = slice(self._first_place, place)
        self._device.receive(self._sampled[drafts], self._received[drafts])
        self._drafted.record()

    def read(self) -> None:
        """Waits for the drafts, and puts them in the place of their references."""
        if self._unread:
            self._drafted.synchronize()
            for work in self._unread:
                work.draft = [referred_token(reference, self._received) for reference in work.draft]
            self._unread = []

    def keep_pictures(self, step: list[Work]) -> None:
        """While the model's `hidden` holds the step's inputs."""
        if isinstance(self._decoder, MtpHead):
            rows, first = [], 0
            for work in step:
                end = work.start + work.count
                if work.count > 1 and any(span.start < end and work.start < span.end for span in work.request.spans):
                    rows.append(slice(first, first + work.count - 1))
                first += work.count
            self._decoder.keep_pictures(rows)

    def prepare_to_follow(self, step: list[Work], places: Mapping[Request, int]) -> None:
        """Lays the pass out now, as a request may end and give its pages back before the step is sampled."""
        works = [self._following_work(work, places.get(work.request, 0)) for work in step]
        works = sorted((work for work in works if work.count), key=lambda work: work.count > 1)
        self._origins, rows = {}, 0
        for work in works:
            self._origins[work.request] = rows - work.start - self._lag
            rows += work.count
        self._following = _Pass(self._graphs.pad(shape_of(works)), rows) if works else None
        if self._following:
            self._staging.upload(works, self._following.shape, {})

    def follow(self) -> None:
        """Once the step's sampling is queued."""
        if self._following:
            if isinstance(self._decoder, Head):
                self._decoder.take_from_model(self._following.rows)
            self._run(self._following.shape)

    def _following_work(self, work: Work, place: int) -> Work:
        """A head has a row for each of the step's. A whole model has one for each token that it has not seen."""
        request = work.request
        samples = work.samples if request.params.max_new_tokens or self._lag else 0
        if self._lag:
            first, known = work.start + 1, work.certain if samples else work.certain + 1
        else:
            first, known = min(request.followed, work.certain), work.certain
        inputs = [*request.tokens[first:known], *map(sample_reference, range(place, place + samples))]
        request.followed = first + len(inputs)
        return Work(request, first - self._lag, len(inputs), samples=0, inputs=inputs)

    def _draft(self, links: list[Work], out: Buffer, is_last: bool) -> None:
        """Draws with the noise that the model's own draw will have, so that the two agree as often as they can."""
        shape, results = self._graphs.pad(shape_of(links)), self._decoder.hidden[: len(links)]
        staged = self._staging.upload(links, shape, {})
        self._ops.sample(self._vocabulary.logits(results), staged.draws, staged.batch, self._decoder.history, out)
        if not is_last:
            if isinstance(self._decoder, Head):
                self._decoder.take_own(results)
            self._run(shape)

    def _run(self, shape: Shape) -> None:
        self._decoder.embed(self._staging.batch(shape), self._sampled)
        self._graphs.run(shape)


class _Vocabulary:
    """Gives a drafter's logits the places that its tokens have in the model, and rules the other tokens out."""

    def __init__(self, device: Device, drafter: LoadedDrafter) -> None:
        self._device, self._ops, self._decoder = device, drafter.selection.ops, drafter.decoder
        self._spec, self._buffers = drafter.spec, device.allocate(vocabulary_buffers(drafter.spec))
        allowed = np.zeros(self._spec.vocab_size, bool)
        allowed[drafter.tokens] = True
        device.upload(np.packbits(allowed, bitorder="little"), self._buffers["allowed"])
        self._ops.mask(self._buffers["logits"], self._buffers["allowed"])
        if self._spec.has_map:
            device.upload(drafter.tokens, self._buffers["token_map"])

    def logits(self, hidden: Buffer) -> Buffer:
        logits = self._buffers["logits"][: len(hidden)]
        if not self._spec.has_map:
            self._decoder.logits(hidden, logits[:, : self._spec.drafted_tokens], GREEDY_SETS)
            return logits
        own = self._buffers["own_logits"][: len(hidden)]
        self._decoder.logits(hidden, own, GREEDY_SETS)
        self._device.zero(logits)
        self._ops.mask(logits, self._buffers["allowed"])
        for row, values in enumerate(own):
            self._ops.bias(logits[row : row + 1], self._buffers["token_map"], values)
        return logits
