"""The engine thread: it owns the scheduler and the device, and takes orders from any other thread.

The host stays off the critical path by working a step ahead. It queues step N+1's forward pass, which takes step N's
tokens straight from the device, and only then reads step N. Sampling for N+1 is queued last, so a grammar can see
token N without stalling the device.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

from engine.config import PAGE_SIZE, EngineConfig
from engine.device.context import is_out_of_memory, use_device
from engine.errors import OutpostError, RequestError
from engine.memory.decoder import pool_pages, state_slots
from engine.models.whisper import Whisper
from engine.ops.select import Selection, select_ops
from engine.runtime import native
from engine.runtime.encoder import Encoder
from engine.runtime.runner import Flight, Runner
from engine.runtime.vectors import Embedder, SentenceEmbedder, load_embedder
from engine.scheduling.caches import KindOfCache
from engine.scheduling.drafts import NO_TOKEN, DeviceDrafts
from engine.scheduling.masks import masks_along
from engine.scheduling.pages import PagePool
from engine.scheduling.request import Finish, Request
from engine.scheduling.scheduler import Scheduler, Work
from engine.scheduling.states import StatePool
from engine.scheduling.windows import WindowPool
from engine.specs.drafter import read_drafter
from engine.specs.model import ModelSpec, read_spec
from engine.specs.shares import share_spec

log = logging.getLogger(__name__)

T = TypeVar("T")

STOPPED = Finish("abort", message="The engine has stopped.", status=503)
_MASK_POLL_SECONDS = 0.0005
"""The pause while every running request waits for its mask."""
LESS_MEMORY = "Free some memory, or lower --memory, --max-total-tokens or --chunked-prefill-size."


@dataclass(frozen=True)
class Stats:
    running_requests: int
    queued_requests: int
    used_kv_tokens: int
    cached_kv_tokens: int


class Core:
    def __init__(self, config: EngineConfig, overlap: bool | None = None) -> None:
        """Returns once the model is loaded. Steps `overlap` on a GPU; on a CPU that would only delay each token."""
        self.config = config
        self.spec = read_spec(config.model_path)
        self.drafter = read_drafter(self.spec, config)
        self.backends: dict[str, str] = {}
        self.weights_bytes = 0
        self.encoder: Encoder | None = None
        self.runner: Runner | None = None
        self.embedder: Embedder | SentenceEmbedder | None = None
        """A model of vectors has this in place of a runner. Both are for `call`."""
        self.whisper: Whisper | None = None
        """And a model of speech has this."""
        self.failure: BaseException | None = None
        self.busy_since: float | None = None
        self._overlap = config.device == "cuda" if overlap is None else overlap
        self._pool = PagePool(config.pages, PAGE_SIZE, reuse=not config.disable_radix_cache)
        self._scheduler = Scheduler(
            self._pool,
            config.chunked_prefill_size,
            config.max_running_requests,
            config.speculative_num_draft_tokens,
            _further_caches(self.spec, config, self._pool),
            last_token_apart=self.spec.borrowing > 0,
            drafts=DeviceDrafts(self.drafter.lead) if self.drafter else None,
        )
        self._seeds = random.Random(config.random_seed)
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._gate = threading.Lock()  # no order is queued after the thread has taken its last
        self._stopped = False
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(loaded,), name="engine", daemon=True)
        self._thread.start()
        loaded.result()

    def submit(self, request: Request) -> None:
        wanted, limit = request.prompt_length + request.params.max_new_tokens, self.config.max_request_tokens
        if not request.tokens:
            raise RequestError("The prompt is empty.", "input_ids")
        if wanted > limit:
            raise RequestError(
                f"The prompt and its output need {wanted} tokens; the limit is {limit}.", "max_new_tokens"
            )
        whole = max((span.end - span.start for span in request.spans if span.two_way), default=0)
        if whole > self.config.chunked_prefill_size:
            raise RequestError(
                f"This model takes a picture's {whole} tokens at once: raise --chunked-prefill-size to that.",
                "image_data",
            )
        request.seed = self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
        if not self._order(lambda: self._scheduler.add(request)):
            raise RequestError(STOPPED.message, status=503)

    def abort(self, request: Request, finish: Finish | None = None) -> None:
        """Ends a submitted request, unless it has ended."""
        self._order(lambda: self._scheduler.abort(request, finish or Finish("abort", message="Aborted.")))

    def flush_cache(self) -> bool:
        """Empties the prefix and picture caches, unless requests are running or queued."""
        flushed: Future[bool] = Future()

        def flush() -> None:
            if idle := not (self._scheduler.running or self._scheduler.queued):
                self._scheduler.forget()
                if self.encoder:
                    self.encoder.cache.clear()
            flushed.set_result(idle)

        return self._order(flush) and flushed.result()

    def call(self, work: Callable[[], T]) -> T:
        """Does `work` on the engine thread, between steps, and waits for it."""
        outcome: Future[T] = Future()

        def obey() -> None:
            self.busy_since = time.monotonic()
            try:
                outcome.set_result(work())
            except Exception as error:
                short = is_out_of_memory(error)
                outcome.set_exception(RequestError(f"Memory ran out. {LESS_MEMORY}", status=503) if short else error)

        if not self._order(obey):
            raise RequestError(STOPPED.message, status=503)
        return outcome.result()

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._pool
        return Stats(len(scheduler.running), scheduler.queued, pool.held * PAGE_SIZE, len(pool.idle) * PAGE_SIZE)

    def shutdown(self, timeout: float = 10) -> None:
        """Aborts every request and frees the device. A step that is stuck is left behind after `timeout` seconds."""
        self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _order(self, order: Callable[[], object]) -> bool:
        with self._gate:
            if not self._stopped:
                self._orders.put(order)
            return not self._stopped

    def _stop(self) -> None:
        with self._gate:
            self._stopped = True
            self._orders.put(lambda: None)  # wakes the thread

    def _run(self, loaded: "Future[None]") -> None:
        finish = STOPPED
        try:
            with use_device(self.config), ExitStack() as ranks:
                self._load(ranks)
                loaded.set_result(None)
                self._serve()
                if self.failure:
                    raise self.failure
        except BaseException as error:
            if not loaded.done():
                short = is_out_of_memory(error)
                loaded.set_exception(
                    OutpostError(f"Memory ran out while loading: {error}", LESS_MEMORY) if short else error
                )
                return
            log.exception("The engine failed")
            self.failure = error
            finish = Finish("abort", message=f"The engine failed: {error}", status=500)
        self._stop()
        self._obey()
        self.encoder = self.runner = self.embedder = self.whisper = None
        for request in self._scheduler.requests():
            self._scheduler.abort(request, finish)

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        self._stop()

    def _load(self, ranks: ExitStack) -> None:
        selection = select_ops(self.config, share_spec(self.spec, self.config.tp_size))
        for name, reason in selection.lost.items():
            log.warning("Slower ops stand in for the %s back end. %s", name, reason)
        self.backends = selection.backends
        if self.spec.generates:
            self.runner = self._start_runner(selection, ranks)
            self.encoder, self.weights_bytes = self.runner.encoder, self.runner.weights_bytes
        elif self.spec.transcribes:
            self.whisper = Whisper(self.spec, self.config, selection.ops)
            self.weights_bytes = self.whisper.weights_bytes
        else:
            self.embedder = load_embedder(self.spec, self.config, selection.ops)
            self.encoder, self.weights_bytes = self.embedder.encoder, self.embedder.weights_bytes

    def _start_runner(self, selection: Selection, ranks: ExitStack) -> Runner:
        spec, config = self.spec, self.config
        if config.tp_size > 1:
            from engine.parallel.ranks import lead  # Jetson's torch may lack torch.distributed

            return ranks.enter_context(lead(spec, config, selection, self._fail))
        if spec.hosted:
            from engine.hosted import load_model  # transformers' models take seconds to import

            return Runner(spec, config, selection, load_model(spec, config, selection.ops))
        return Runner(spec, config, selection, native.load_model(spec, config, selection.ops, drafter=self.drafter))

    def _obey(self) -> None:
        while not self._orders.empty():
            self._orders.get()()

    def _serve(self) -> None:
        flight: Flight | None = None
        while not self._stopped:
            if not (flight or self._scheduler.running or self._scheduler.queued):
                self.busy_since = None
                self._orders.get()()
            self.busy_since = time.monotonic()
            self._obey()
            if runner := self.runner:
                step = self._scheduler.schedule()
                if self._scheduler.running and not (step or flight):
                    time.sleep(_MASK_POLL_SECONDS)
                flight = self._step(runner, step, flight)
                if flight and (not self._overlap or any(work.draft for work in flight.step)):
                    flight = self._step(runner, [], flight)

    def _step(self, runner: Runner, step: list[Work], last: Flight | None) -> Flight | None:
        """Queues `step`, and reads the one before it."""
        flight = None
        with self._surviving_shortage(step):
            flight = runner.forward(step) if step else None
        if flight and flight.failed:
            for request, finish in flight.failed.items():
                self._scheduler.abort(request, finish)
            self._scheduler.forget()  # their pages were published without their pictures
        if last:
            for result in runner.read(last):
                self._scheduler.commit(*result)
        if flight:
            with self._surviving_shortage(step):
                runner.read_drafts()
                runner.sample(flight, self._masks(flight))
                return flight
        return None

    @contextmanager
    def _surviving_shortage(self, step: list[Work]) -> Iterator[None]:
        """Running out of memory fails the step's requests, and nothing else."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.error("Memory ran out during a step: %s", error)
            for work in step:
                self._scheduler.abort(
                    work.request, Finish("abort", message=f"Memory ran out. {LESS_MEMORY}", status=503)
                )
            self._scheduler.forget()  # some of the step's pages were published and never written

    def _masks(self, flight: Flight) -> dict[Request, list[bytes]]:
        masks = {}
        for work in flight.step:
            request = work.request
            if work.samples and request.constraint and not request.finished:
                try:
                    masks[request] = masks_along(request, work.draft)
                except RequestError as error:
                    self._scheduler.abort(request, Finish("abort", message=error.cause, status=error.status))
                    continue
                # What is sampled with no mask must be void.
                checked = len(masks[request]) - 1
                work.draft = [*work.draft[:checked], *[NO_TOKEN] * (len(work.draft) - checked)]
        return masks


def _further_caches(spec: ModelSpec, config: EngineConfig, pool: PagePool) -> list[KindOfCache]:
    caches: list[KindOfCache] = []
    if spec.pooled_window:
        caches.append(WindowPool(pool_pages(spec, config)["window"], spec.pooled_window, pool))
    if spec.recurrent:
        caches.append(StatePool(state_slots(config), pool))
    return caches
