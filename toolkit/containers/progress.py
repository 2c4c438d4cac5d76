"""Progress in bytes on stderr: one line that changes on a terminal, and a line every few seconds in a log."""

import sys
import time

from toolkit.schema import MIB, format_size


class Progress:
    def __init__(self, action: str, total: int = 0) -> None:
        self.action, self.total, self.done = action, total, 0
        self._terminal = sys.stderr.isatty()
        self._shown, self._shown_at = False, time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.done >= MIB or self._shown:
            self._show("\n")

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self._shown_at > (0.2 if self._terminal else 5):
            self._show("" if self._terminal else "\n")

    def _show(self, end: str) -> None:
        self._shown, self._shown_at = True, time.monotonic()
        text = f"{self.action}: {format_size(self.done)}"
        text += f" of {format_size(self.total)}" if self.total >= self.done else ""
        print(f"\r\x1b[K{text}" if self._terminal else text, end=end, file=sys.stderr, flush=True)
