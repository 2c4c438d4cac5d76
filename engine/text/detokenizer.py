"""Turns tokens into text as they come, at a cost that does not grow with the reply."""

from collections.abc import Collection, Sequence

from engine.text.tokenizer import Tokenizer

_PARTIAL = "\ufffd"
_MAX_HELD_TOKENS = 32
"""Bytes that have not made a character by now never will."""


class Detokenizer:
    """Unlike `tokenizers`' DecodeStream, this can be flushed and never raises on bytes that are not UTF-8."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
        tags: Collection[str] = (),
    ) -> None:
        """`tags` are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else ()
        self._kept = set(map(tokenizer.token_id, tags))
        # Whether a token starts with a space can depend on the one before it.
        self._context = [] if _PARTIAL in tokenizer.decode(prompt[-1:]) else list(prompt[-1:])
        self._held: list[int] = []

    def push(self, tokens: list[int], last: bool = False) -> str:
        """The text that these tokens complete. Part of a character is held until the rest comes, or `last`."""
        overdue = len(self._held) >= _MAX_HELD_TOKENS
        self._held += tokens
        known = len(self._decode(self._context))
        text = self._decode(self._context + self._held)[known:]
        if text.endswith(_PARTIAL) and not (last or overdue):
            return ""
        if text:
            self._context = self._held
        self._held = []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token not in self._skipped or token in self._kept])


class Scanner:
    """Looks for any of some strings in text that comes in pieces, holding back what may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""

    def push(self, text: str, last: bool = False) -> tuple[str, str | None, str]:
        """Text that is clear of markers, the marker that follows it if there is one, and the text after that."""
        text, self._held = self._held + text, ""
        # The marker that ends first wins, so the result does not depend on how the text was cut.
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, start, marker = min(found)
            return text[:start], marker, text[end:]
        if not last:
            clear = min((_prefix_start(text, marker) for marker in self._markers), default=len(text))
            text, self._held = text[:clear], text[clear:]
        return text, None, ""


class LineEnds:
    """Holds back the newlines that end the text so far, which may turn out to belong to a tag."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str, flush: bool = False) -> str:
        text = self._held + text
        clear = text if flush else text.rstrip("\n")
        self._held = text[len(clear) :]
        return clear


def _prefix_start(text: str, marker: str) -> int:
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
