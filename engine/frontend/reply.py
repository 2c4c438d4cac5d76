"""Carries one request's outputs from the engine thread to its reader, as text.

Both threads share the GIL, so the engine thread does the least it can: it gathers outputs and seldom wakes the reader,
who takes all that has been handed over. Only stop strings are sought on the engine thread, so that a request ends on
time however slow its reader is.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.frontend.query import Query
from engine.media.prompt import Prompt
from engine.scheduling.request import Finish, Output, Request, SamplingParams, TokenLogprob
from engine.text.detokenizer import Detokenizer, Scanner
from engine.text.reasoning import ReasoningSplitter
from engine.text.tokenizer import Tokenizer

MIN_WAKE_SECONDS = 0.01
"""Tokens that come faster than this share an event."""


@dataclass(slots=True)
class Delta:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: Finish | None = None

    def extend(self, more: "Delta | Output", text: str) -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs or ()
        self.text += text
        self.finish = self.finish or more.finish


def _ignore(_: object) -> None:
    pass


class Reply:
    on_end: Callable[["Reply", Finish], None]
    """Tells the dispatcher, which sets it. It runs on any thread."""

    def __init__(self, query: Query, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self.wake: Callable[[Reply], None] = _ignore
        """Tells the reader that `read` has something. The job sets it, and it runs on any thread."""
        self.on_begin: Callable[[], None] | None = None
        """Called once, with its first output or its end."""
        self.query = query
        self.media = prompt.media
        tokens = list(prompt.tokens)
        self.request = Request(
            query.id,
            tokens,
            params,
            self.deliver,
            spans=prompt.spans,
            positions=prompt.positions,
            position_offset=prompt.position_offset,
            rank=query.rank,
        )
        self.prompt_length = len(tokens)
        self.shown = True
        """False if the caller never sees it, because it only works towards another reply."""
        self.answer_probabilities: dict[str, float] | None = None
        self.index = 0
        """Its place among the replies to one call."""
        self.total = Delta()
        """Everything read so far."""
        self.delivered = 0
        self.first_token_at: float | None = None
        self.ended_at: float | None = None

        sampling = query.sampling
        self._detokenizer = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, tokens, sampling.skip_special_tokens, query.tags)
        self._stops = Scanner(sampling.stop_strings) if sampling.stop_strings else None
        self._thought = ReasoningSplitter(query.thought) if query.thought else None
        # Not an object for each token: a large batch would hold enough to set off full garbage collections.
        self._gathered = Delta()
        self._unread: deque[Delta] = deque()
        self._wake_at = 0.0 if query.stream else float("inf")
        self._wake_count = 1

    @property
    def prompt(self) -> list[int]:
        return self.request.tokens[: self.prompt_length]

    def deliver(self, output: Output) -> None:
        if self.ended_at is not None:  # Steps that were under way when a stop string matched.
            return
        text = ""
        if self._stops:
            output, text = self._scan(output, self._stops)
        now = time.monotonic()
        if self.first_token_at is None and output.tokens:
            self.first_token_at = now
        if on_begin := self.on_begin:
            self.on_begin = None
            on_begin()
        self.delivered += len(output.tokens)
        if output.finish:
            self.ended_at = now
            self.on_end(self, output.finish)
        gathered = self._gathered
        gathered.extend(output, text)
        if output.finish or (now >= self._wake_at and self.delivered >= self._wake_count):
            self._gathered = Delta()
            self._unread.append(gathered)
            self._wake_at = now + MIN_WAKE_SECONDS
            self._wake_count = self.delivered + self.query.sampling.stream_interval
            self.wake(self)
        if output.finish:
            # Without these cycles, what the request holds is freed as soon as its reader is done.
            self.wake = self.request.deliver = _ignore

    def read(self) -> Delta | None:
        """All that was handed over since the last call."""
        if not self._unread:
            return None
        delta = Delta()
        for _ in range(len(self._unread)):
            part = self._unread.popleft()
            delta.extend(part, part.text)
        if not self._stops:
            delta.text = self._text(delta.tokens, delta.finish)
        self.total.extend(delta, delta.text)
        return delta

    def _text(self, tokens: list[int], finish: Finish | None) -> str:
        if self._detokenizer is None:
            return ""
        if finish and finish.reason == "stop" and not self.query.sampling.no_stop_trim:
            tokens = tokens[:-1]
        return self._detokenizer.push(tokens, last=finish is not None)

    def _scan(self, output: Output, stops: Scanner) -> tuple[Output, str]:
        """Cuts the output at the token that completes a stop string."""
        text = ""
        for index in range(max(len(output.tokens), 1)):
            finish = output.finish if index + 1 >= len(output.tokens) else None
            piece = self._text(output.tokens[index : index + 1], finish)
            if self._thought:
                thought, piece = self._thought.cut(piece, last=finish is not None)
                text += thought
            if self.delivered + index + 1 < self.request.params.min_new_tokens:
                text += piece
                continue
            clear, matched, _ = stops.push(piece, last=finish is not None)
            text += clear
            if matched:
                logprobs = output.logprobs and output.logprobs[: index + 1]
                cut = Output(output.tokens[: index + 1], logprobs, Finish("stop", matched))
                return cut, text + (matched if self.query.sampling.no_stop_trim else "")
        return output, text
