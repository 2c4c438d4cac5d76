"""Runs steps on the device. `forward` and `sample` queue a step's work; `read` waits for it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine.config import PAGE_SIZE, EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer
from engine.integers import ceil_div
from engine.memory.decoder import pool_pages
from engine.memory.packing import GREEDY_SETS, REFINED_SETS
from engine.memory.steps import SCORED_ROWS, logit_rows, runner_buffers, runner_host_buffers
from engine.ops.interface import Batch, Shape, referred_token
from engine.ops.select import Selection
from engine.runtime.drafting import DraftRunner
from engine.runtime.encoder import Encoder
from engine.runtime.graphs import Graphs
from engine.runtime.logits import Scorer, Scores, Steering
from engine.runtime.protocols import Model
from engine.runtime.staging import Staged, Staging, shape_of
from engine.scheduling.request import Finish, Request, SamplingParams, TokenLogprob
from engine.scheduling.scheduler import Work
from engine.specs.model import ModelSpec


@dataclass(slots=True)
class Flight:
    """A step that is queued on the device."""

    step: list[Work]
    staged: Staged
    places: dict[Request, int]
    """Where each request's samples start among the step's."""
    scores: Scores | None = None
    failed: dict[Request, Finish] = field(default_factory=dict)
    """Requests whose pictures could not be encoded."""

    def rows_of(self, work: Work) -> slice:
        """Among the step's logits."""
        first = self.places[work.request]
        return slice(first, first + work.samples)


class Runner:
    """At most one step may be sampled and unread."""

    def __init__(self, spec: ModelSpec, config: EngineConfig, selection: Selection, model: Model) -> None:
        self.ops, self.decoder, self.weights_bytes = selection.ops, model.decoder, model.weights_bytes
        self._adapters = model.adapters
        self.encoder = Encoder(spec, config, model.tower) if model.tower else None
        self.device = device = current_device(config)
        buffers = device.allocate(runner_buffers(spec, config))
        host = {name: device.pinned(each) for name, each in runner_host_buffers(config).items()}
        self._sampled_from, self._logits, self._unsteered = (
            buffers["sampled_from"],
            buffers["logits"],
            buffers["unsteered"],
        )
        self._sampled, self._received = buffers["sampled"], host["received"]
        self._staging = Staging(device, buffers["words"], host["stages"], spec)
        self._steering, self._scorer = Steering(device, self.ops, buffers), Scorer(device, self.ops, logit_rows(config))
        reads_every_row = model.drafter and model.drafter.spec.head
        self._borrows = spec.borrowing > 0 and not reads_every_row
        self._looks_tokens_up = spec.layer_inputs_size > 0
        self._head_is_split = config.output_head == "split"
        self._drafting = DraftRunner(model.drafter, self._sampled, self._received) if model.drafter else None
        self._done = device.event()
        self._places: dict[Request, int] = {}
        self._warm_up(spec, config)
        early = self.encoder.early if self.encoder and config.tp_size == 1 else None  # Other ranks are sent copies.
        self._graphs = Graphs(device, self.decoder, selection, self._staging, spec, config, early)

    def forward(self, step: list[Work]) -> Flight:
        """Queues everything up to the logits."""
        # Decodes lead, and the longest comes first, or attention would end on it alone.
        step.sort(key=lambda work: (work.count > 1, self._only_caches(work), -work.start))
        if self._drafting:
            self._drafting.propose(step)
            if self._looks_tokens_up:
                self.read_drafts()
        wanted = [work for work in step if not self._only_caches(work)]
        shape = self._graphs.pad(shape_of(step)) if len(wanted) == len(step) else shape_of(step)
        flight = self._embed(step, shape)
        early = self.encoder.splice(step, self.decoder.hidden, flight.failed) if self.encoder else None
        if self._drafting:
            self._drafting.keep_pictures(step)
        if len(wanted) == len(step):
            self._run_layers(shape, early)
        else:
            batch, (tokens, sequences, _, longest) = flight.staged.batch, shape_of(wanted)
            self.decoder.forward(replace(batch, wanted=batch.leading(tokens, sequences, longest)), early=early)
        first = 0
        for work in step:
            if work.request.params.prompt_logprobs_from is not None:
                self._score_prompt(work, first)
            first += work.count
        self._head(flight)
        if self._drafting:
            self._drafting.prepare_to_follow(step, flight.places)
        return flight

    def read_drafts(self) -> None:
        """Waits for those of the step that was queued last, if a drafter makes them."""
        if self._drafting:
            self._drafting.read()

    def sample(self, flight: Flight, masks: Mapping[Request, Sequence[bytes]]) -> None:
        staged, count = flight.staged, flight.staged.count
        if count:
            logits, sampled = self._logits[:count], self._sampled[:count]
            wanted = [request.params.logprobs for request in flight.places if request.params.logprobs is not None]
            changed = self._steer(flight, masks)
            self.ops.sample(logits, staged.draws, staged.batch, self.decoder.history, sampled)
            self.device.receive(sampled, self._received[:count])
            if wanted:
                for rows in changed:
                    self.device.copy(self._unsteered[rows], self._logits[rows])
                flight.scores = self._scorer.queue(logits, sampled, max(wanted))
        self._places = flight.places
        self._done.record()
        if self._drafting:
            self._drafting.follow()

    def read(self, flight: Flight) -> Iterator[tuple[Work, list[int], list[TokenLogprob] | None]]:
        self._done.synchronize()
        tokens = self._received[: flight.staged.count].tolist()
        for work in flight.step:
            if work.samples:
                rows = flight.rows_of(work)
                wanted, logprobs = work.request.params.logprobs, None
                if flight.scores and wanted is not None:
                    logprobs = flight.scores.read(rows, tokens[rows], wanted)
                yield work, tokens[rows], logprobs

    def _steer(self, flight: Flight, masks: Mapping[Request, Sequence[bytes]]) -> list[slice]:
        """Applies biases and masks. Returns the rows whose own logits it has kept, as they are changed and scored."""
        kept = []
        for work in flight.step:
            request, params = work.request, work.request.params
            steered = params.logit_bias or request.generated < params.min_new_tokens or request in masks
            if work.samples and params.logprobs is not None and (steered or params.penalised):
                kept.append(rows := flight.rows_of(work))
                self.device.copy(self._logits[rows], self._unsteered[rows])
            if work.samples and steered:
                self._steering.apply(self._logits[flight.rows_of(work)], request, masks.get(request, ()))
        return kept

    def _only_caches(self, work: Work) -> bool:
        """Whether the layers that borrow their caches can skip it."""
        scored = work.request.params.prompt_logprobs_from is not None
        return self._borrows and work.count > 1 and not (work.samples or scored)

    def _embed(self, step: list[Work], shape: Shape) -> Flight:
        staged = self._staging.upload(step, shape, self._places)
        if self._adapters:
            self._adapters.choose(step, shape.tokens)
        if self._looks_tokens_up:
            self._wait_for_samples(staged.batch)
        self.decoder.embed(staged.batch, self._sampled)
        places, count = {}, 0
        for work in step:
            if work.samples:
                places[work.request] = count
                count += work.samples
        return Flight(step, staged, places)

    def _wait_for_samples(self, batch: Batch) -> None:
        """Puts the last step's in the place of their references, in the host's copy of the batch."""
        assert batch.host
        ids = batch.host.tokens[:, 0]
        unread = {row: token for row, token in enumerate(ids.tolist()) if token < 0}
        if unread:
            self._done.synchronize()
        for row, reference in unread.items():
            ids[row] = referred_token(reference, self._received)

    def _run_layers(self, shape: Shape, early: Buffer | None) -> None:
        self._graphs.run(shape, early)

    def _head(self, flight: Flight) -> None:
        staged = flight.staged
        if staged.count:
            if staged.sources is None:
                rows = self.decoder.hidden[: staged.count]
            else:
                rows = self._sampled_from[: staged.count]
                self.ops.gather(self.decoder.hidden, staged.sources, rows)
            sets = _sets_to_refine(flight.places) if self._head_is_split else None
            self.decoder.logits(rows, self._logits[: staged.count], sets)

    def _score_prompt(self, work: Work, first: int) -> None:
        """Scores the prompt tokens that follow those of `work`, whose rows begin at `first`. Waits for the device."""
        request, end = work.request, min(work.start + work.count + 1, work.request.prompt_length)
        while (index := request.next_to_score) is not None and index < end:
            tokens, alternatives = request.tokens[index : min(index + SCORED_ROWS, end)], request.params.logprobs or 0
            logits = self._logits[: len(tokens)]
            self.decoder.logits(self.decoder.hidden[first + index - 1 - work.start :][: len(tokens)], logits)
            request.prompt_logprobs += self._scorer.wait_for(logits, tokens, alternatives)

    def _warm_up(self, spec: ModelSpec, config: EngineConfig) -> None:
        """Runs the steps that need the most memory. One layer of each kind will do, as each frees what it took."""
        length = config.max_request_tokens
        params = SamplingParams(top_k=2, repetition_penalty=1.1, logprobs=1)
        longest = Request("warm-up", [0] * length, params, deliver=print)
        longest.pages.extend(range(ceil_div(length, PAGE_SIZE)))
        longest.window_pages.extend(page % max(pool_pages(spec, config)["window"], 1) for page in longest.pages)
        count = min(config.chunked_prefill_size, length)
        samples = min(count, logit_rows(config))
        step = [Work(longest, length - count, count, samples)]
        flight = self._embed(step, Shape(count, 1, 0, count))
        self.decoder.forward(flight.staged.batch, depth=spec.telling_depth)
        self._head(flight)
        self.sample(flight, {})
        list(self.read(flight))


def _sets_to_refine(requests: Collection[Request]) -> int | None:
    """Of a split head. None is every token."""
    if not all(request.takes_likely_tokens for request in requests):
        return None
    take_the_best = all(each.params.temperature == 0 and not each.params.penalised for each in requests)
    return GREEDY_SETS if take_the_best else REFINED_SETS
