"""Decides which of a source's frames are asked about, and when."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from engine.errors import OutpostError
from toolkit.watch.frames import Shot, Window
from toolkit.watch.outage import Outage
from toolkit.watch.sources import Source

_POLL_SECONDS = 0.1
_ROUNDING_SECONDS = 1e-6


class Feed(Protocol):
    def take(self, again: bool) -> Shot | None:
        """The next shot, or None at the end. `again` says that the last one got no answer."""


class FileFeed:
    """Follows the file's own clock, as fast as the server answers, so that the result does not depend on its speed."""

    def __init__(self, source: Source, window: Window, every: float) -> None:
        self._source, self._window, self._every = source, window, every
        self._shots = self._sample()
        self._last: Shot | None = None

    def take(self, again: bool) -> Shot | None:
        if not again:
            try:
                self._last = next(self._shots, None)
            except OSError as error:
                raise OutpostError(f"Cannot read {self._source.name}: {error}.", "Check that it is a video.") from None
        return self._last

    def _sample(self) -> Iterator[Shot]:
        due = None
        for frame in self._source.frames():
            self._window.add(frame)
            if self._window.full and (due is None or frame.seconds >= due - _ROUNDING_SECONDS):
                due = frame.seconds + self._every
                yield self._window.shot()
        if self._window.newest is None:
            raise OSError("it has no frames that can be decoded")
        if due is None:  # It is shorter than a clip.
            yield self._window.shot()


class LiveFeed:
    """A thread reads the camera all the time and keeps only the window, so a slow server never sees an old frame."""

    def __init__(self, source: Source, window: Window, every: float, stop: threading.Event) -> None:
        self._source, self._window, self._every, self._stop = source, window, every, stop
        self._changed = threading.Condition()
        self._unseen = False
        self._failure: Exception | None = None
        self._due = 0.0
        self.reader = threading.Thread(target=self._read, name="camera", daemon=True)
        self.reader.start()

    def take(self, again: bool) -> Shot | None:
        self._stop.wait(max(self._due - time.monotonic(), 0))
        with self._changed:
            while not self._stop.is_set():
                if self._failure:
                    raise self._failure
                if self._unseen and self._window.full:
                    self._unseen = False
                    with suppress(OSError):  # The frame is damaged, and the next will do.
                        shot = self._window.shot()
                        self._due = time.monotonic() + self._every
                        return shot
                self._changed.wait(_POLL_SECONDS)
        return None

    def _read(self) -> None:
        outage = Outage(self._source.name)
        while not self._stop.is_set():
            try:
                self._read_until_lost(outage)
            except OSError as error:
                if not self._stop.wait(_POLL_SECONDS):  # The signal that stops a watch may reach its pipeline first.
                    outage.report(str(error))
            except Exception as error:  # Trying again would not help.
                self._failure = error
                return
            with self._changed:
                self._window.clear()
            outage.wait(self._stop)

    def _read_until_lost(self, outage: Outage) -> None:
        for frame in self._source.frames():
            if self._stop.is_set():
                return
            outage.end()
            with self._changed, suppress(OSError):
                self._window.add(frame)
                self._unseen = True
                self._changed.notify()
        raise OSError("the stream ended")
