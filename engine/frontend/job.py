"""Lets a thread or a task wait for the replies to its call."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from engine.errors import RequestError
from engine.frontend.reply import Delta, Reply


class Job:
    """The replies to one call, for one reader. A reader that leaves early ends them."""

    def __init__(self, replies: list[Reply], abort: Callable[[Reply], None]) -> None:
        self.replies = [reply for reply in replies if reply.shown]
        self._all = replies
        self._abort = abort
        self._open = len(self.replies)
        self._ready: deque[Reply] = deque()
        self._notify: Callable[[], object] | None = None
        """Set only while the reader waits."""
        for index, reply in enumerate(self.replies):
            reply.index, reply.wake = index, self._wake

    def __iter__(self) -> Generator[tuple[Reply, Delta], None, None]:
        signals: SimpleQueue[None] = SimpleQueue()  # It wakes a thread sooner than an event does.
        try:
            while self._open:
                self._notify = partial(signals.put, None)
                if not self._ready:
                    signals.get()
                yield from self._read()
        finally:
            self.abort()

    async def __aiter__(self) -> AsyncGenerator[tuple[Reply, Delta], None]:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
                loop.call_soon_threadsafe(event.set)

        try:
            while self._open:
                event.clear()
                self._notify = notify
                if self._ready:
                    await asyncio.sleep(0)  # Other tasks get their turn.
                else:
                    await event.wait()
                for update in self._read():
                    yield update
        finally:
            self.abort()

    def abort(self) -> None:
        for reply in self._all:
            if reply.ended_at is None:
                self._abort(reply)

    def _wake(self, reply: Reply) -> None:
        self._ready.append(reply)
        if notify := self._notify:
            self._notify = None
            notify()

    def _read(self) -> Iterator[tuple[Reply, Delta]]:
        for _ in range(len(self._ready)):
            reply = self._ready.popleft()
            if delta := reply.read():
                if delta.finish and delta.finish.status:
                    raise RequestError(delta.finish.message, status=delta.finish.status)
                if delta.finish:
                    self._open -= 1
                yield reply, delta
