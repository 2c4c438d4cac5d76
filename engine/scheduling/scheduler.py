"""Decides what each step computes.

A request holds some tokens and has computed some. Each step spends a token budget closing that gap, and a request
whose gap closes samples a token. Chunked prefill, mixed batches, prefix reuse (start with some computed), preemption
(go back to none) and speculation (add guessed tokens to the gap) are all cases of this.

The next step may be scheduled while one step is still unread, so a request may hold a token that only the device
knows. A step with drafts must be read first: how many tokens it gained is not known until then.
"""

import heapq
import math
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count as counter

from engine.config import DRAFT_STEP_TOKENS
from engine.scheduling.caches import KindOfCache
from engine.scheduling.drafts import NO_TOKEN, ContextDrafts, DraftSource
from engine.scheduling.pages import PagePool
from engine.scheduling.request import Finish, Output, Request, TokenLogprob

WORTH_A_STEP = 32
"""So many tokens cost a layer about what reading its weights once more does."""

NOT_A_NUMBER = Finish(
    "abort", message="The model's output was not a number. If it runs in float16, try --dtype bfloat16.", status=500
)


@dataclass(slots=True)
class Work:
    """One request's share of a step: `count` tokens from index `start`, the draft among them."""

    request: Request
    start: int
    count: int
    samples: int
    """Tokens are sampled after this many of the last ones."""
    draft: Sequence[int] = ()
    inputs: Sequence[int] | None = None
    """In a drafter's pass, what stands in the place of the request's tokens."""

    @property
    def certain(self) -> int:
        """The index at which the draft begins."""
        return self.start + self.count - len(self.draft)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        token_budget: int,
        max_running: int,
        max_draft: int = 0,
        others: Sequence[KindOfCache] = (),
        last_token_apart: bool = False,
        drafts: DraftSource | None = None,
    ) -> None:
        """`others` are the model's further caches, which find their contents by the ordinary pages of `pool`.

        With `last_token_apart`, a long prefill leaves its last token to the next step: the rest then skip some layers.
        """
        self.last_token_apart = last_token_apart
        self.pool = pool
        self.caches: list[KindOfCache] = [pool, *others]
        self.token_budget = token_budget
        self.max_running = min(max_running, token_budget)  # so that every running request advances in every step
        self.max_draft = max_draft
        self.running: list[Request] = []  # by rank
        self.queued = 0
        self._waiting: list[tuple[float, int, Request]] = []  # a heap; finished entries leave when they surface
        self._tickets = counter()
        self._drafts = drafts or ContextDrafts()

    def add(self, request: Request) -> None:
        """The request's prompt and output must fit the pool on their own, and each two-way span the budget."""
        heapq.heappush(self._waiting, (request.rank, next(self._tickets), request))
        self.queued += 1

    def requests(self) -> list[Request]:
        return self.running + [request for *_, request in self._waiting if not request.finished]

    def schedule(self) -> list[Work]:
        for cache in self.caches:
            cache.begin_step()
        step: list[Work] = []
        budget, running = self.token_budget, len(self.running)
        for index, request in enumerate(self.running):
            if request.unread and request.generated + request.unread >= request.params.max_new_tokens:
                continue  # its last token is on the way
            if request.is_ready and not request.is_ready(request):
                continue
            if not self._make_room(request):
                break
            step.append(self._take(request, budget - (len(self.running) - index - 1)))
            budget -= step[-1].count
        # After a preemption, a newcomer would only cause the next one. And if a span found no room in the budget,
        # newcomers could keep it waiting for good.
        if len(self.running) == running and all(work.count for work in step):
            while budget and (newcomer := self._admit()):
                step.append(self._take(newcomer, budget))
                budget = budget - step[-1].count if step[-1].samples else 0
        step = [work for work in step if work.count]
        if self.max_draft and step:
            self._add_drafts(step)
        return step

    def commit(self, work: Work, sampled: list[int], logprobs: list[TokenLogprob] | None = None) -> None:
        """Takes what the device sampled for `work`, and delivers what the request gained."""
        request, params = work.request, work.request.params
        request.unread -= 1
        if request.finished:
            return
        gained: list[int] = []
        finish = None
        if request.prompt_logprobs and not request.generated and _has_nan(request.prompt_logprobs):
            sampled = [NO_TOKEN]
        elif params.max_new_tokens == 0:  # Only its prompt was to be scored.
            sampled, finish = [], Finish("length")
        for token in sampled:
            if token < 0:
                self.forget()  # its pages may hold the cause
                finish = NOT_A_NUMBER
                break
            gained.append(token)
            request.tokens.append(token)
            if token in params.stop_token_ids:
                finish = Finish("stop", token)
            elif request.generated >= params.max_new_tokens:
                finish = Finish("length")
            # What was sampled after a wrong guess is void.
            if finish or len(gained) > len(work.draft) or token != work.draft[len(gained) - 1]:
                break
        request.gained = gained
        if work.draft:
            accepted = max(len(gained) - 1, 0)
            request.computed = work.certain + accepted
            for cache in self.caches:
                request.computed = cache.roll_back(request, request.computed)
            self._drafts.report(request, len(work.draft), accepted)
        if request.pages and finish is not NOT_A_NUMBER:
            self.pool.publish(request, min(request.computed, len(request.tokens) - 1))
        if finish:
            self._retire(request)
        request.deliver(Output(gained, logprobs and logprobs[: len(gained)], finish))

    def abort(self, request: Request, finish: Finish) -> None:
        if not request.finished:
            self._retire(request)
            request.deliver(Output([], None, finish))

    def forget(self) -> None:
        """Nothing that is cached may be reused."""
        for cache in self.caches:
            cache.forget()

    def _take(self, request: Request, budget: int) -> Work:
        start = request.computed
        gap = len(request.tokens) + request.unread - start
        if self.last_token_apart and gap > WORTH_A_STEP:
            budget = min(budget, gap - 1)
        end = start + min(gap, budget)
        for span in request.spans:
            if span.two_way and span.start < end < span.end:
                end = max(span.start, start)
        work = Work(request, start, end - start, samples=1 if gap <= budget else 0)
        request.computed = end
        request.unread += work.samples
        self._hold(work)
        return work

    def _hold(self, work: Work) -> None:
        for cache in self.caches:
            cache.hold(work.request, work.start, work.start + work.count)

    def _release(self, request: Request) -> None:
        for cache in reversed(self.caches):
            cache.release(request)

    def _room_for(self, request: Request) -> int:
        """The tokens that its pages must cover."""
        most = request.prompt_length + request.params.max_new_tokens
        return min(len(request.tokens) + request.unread + self._drafts.lead, most)

    def _make_room(self, request: Request) -> bool:
        """Preempts the worst-ranked requests until this one's next token fits. False if it had to go itself."""
        while not self.pool.grow(request, self._room_for(request)):
            victim = self.running.pop()
            self._release(victim)
            victim.computed = 0
            victim.preemptions += 1
            self.add(victim)
            if victim is request:
                return False
        return True

    def _admit(self) -> Request | None:
        while self._waiting and self._waiting[0][-1].finished:
            heapq.heappop(self._waiting)
        if not self._waiting or len(self.running) >= self.max_running:
            return None
        request = self._waiting[0][-1]
        # A token is sampled or scored from the output at the token before it, so that one is always computed.
        reused = (request.next_to_score or len(request.tokens)) - 1
        for cache in self.caches:
            if (reusable := cache.reusable(request, reused)) is None:
                return None
            reused = reusable
        if not self.pool.admit(request, reused, self._room_for(request)):
            return None
        heapq.heappop(self._waiting)
        self.queued -= 1
        insort(self.running, request, key=lambda other: other.rank)
        request.computed = request.followed = reused
        if not request.preemptions:
            request.cached_tokens = reused
        return request

    def _add_drafts(self, step: list[Work]) -> None:
        spare = min(DRAFT_STEP_TOKENS, self.token_budget) - sum(work.count for work in step)
        longest = min(self.max_draft, self._drafts.share(spare, len(step)))
        for work in step:
            request = work.request
            unknown = work.start + work.count - len(request.tokens)  # 1 if its last token is still on the device
            count = min(spare, longest, request.params.max_new_tokens - request.generated - unknown - 1)
            prefills = work.count > 1 and work.start < request.prompt_length
            if count < 1 or prefills or not work.samples:
                continue
            draft = self._drafts.propose(request, unknown, count)
            if draft and self.pool.grow(request, request.computed + len(draft) + self._drafts.lead):
                work.draft = draft
                work.count += len(draft)
                work.samples += len(draft)
                spare -= len(draft)
                self._hold(work)
        self._drafts.end_step(work.request for work in step if work.samples)

    def _retire(self, request: Request) -> None:
        request.finished = True
        self._drafts.release(request)
        if request.pages:
            self.running.remove(request)
            self._release(request)
        else:
            self.queued -= 1


def _has_nan(scores: Sequence[TokenLogprob]) -> bool:
    return any(math.isnan(score.logprob) for score in scores)
