"""Puts pictures and videos in their placeholders' places in a prompt.

A placeholder becomes its item's wording, which has one placeholder token for each piece. Each of those then becomes
as many as the piece has tokens, and a span that carries the pixels to the engine thread.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import RequestError
from engine.media.items import NOUNS, Item, Kind
from engine.media.layouts import Pixels
from engine.models.vision import VisionSpec
from engine.scheduling.request import Span

BREAK = "\ufdd0"
"""A noncharacter. The text on either side is tokenised apart, so a placeholder with one inside is plain text."""

Encode = Callable[[str, bool], list[int]]
"""Takes a text, and whether to add the tokenizer's special tokens."""


@dataclass(frozen=True)
class Piece(Span):
    pixels: Pixels = field(compare=False, repr=False)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    spans: tuple[Piece, ...] = ()
    positions: NDArray[np.int32] | None = None
    position_offset: int = 0
    media: Sequence[dict[str, Any]] = ()
    """What the reply says about each picture, and then each video."""


class Placer:
    def __init__(self, spec: VisionSpec, spell: Callable[[int], str | None] | None) -> None:
        """`spell` gives a token's text, if there is a tokenizer."""
        self._spec = spec
        self._ids: dict[Kind, int] = {"image": spec.image_token, "video": spec.video_token}
        self._tokens = {kind: (spell and spell(token)) or f"<|{kind}_pad|>" for kind, token in self._ids.items()}
        self.placeholders = self._tokens.copy()
        if spec.tile:
            self.placeholders["video"] = "<video>"
        # Qwen3-VL's wording marks each frame's start and end, in place of the template's marks around the video.
        wrapped = [f"<|vision_start|>{self._tokens['video']}<|vision_end|>"] * spec.timestamps
        self._pattern = re.compile("|".join(map(re.escape, [*wrapped, *self.placeholders.values()])))

    def prepare_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Makes them ready for the chat template, which then writes the only placeholders."""
        escaped: list[dict[str, Any]] = self.escape(messages)
        for message in escaped if self._spec.tile else ():  # not all of this family's templates know video
            video = {"type": "text", "text": self.placeholders["video"]}
            message["content"] = [video if part["type"] == "video" else part for part in message["content"]]
        return escaped

    def escape(self, value: Any) -> Any:
        """A copy of JSON data, such as a chat's messages, in which typed placeholders will stay text."""
        if isinstance(value, str):
            for placeholder in self.placeholders.values():
                value = value.replace(placeholder, placeholder[0] + BREAK + placeholder[1:])
        elif isinstance(value, list):
            return [self.escape(each) for each in value]
        elif isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return value

    def place(self, prompt: str | list[int], items: list[Item], encode: Encode, where: str) -> Prompt:
        """`where` names the prompt in errors."""
        ordered, expanded = items, False
        if isinstance(prompt, str):
            if items:
                prompt, ordered = self._word(prompt, items, where)
            first, *others = prompt.split(BREAK)
            tokens = encode(first, True) + [token for text in others for token in encode(text, False)]
        elif sum(prompt.count(token) for token in set(self._ids.values())) > len(items) > 0:
            tokens, expanded = prompt, True
        else:
            tokens = self._word_ids(prompt, items, encode, where) if items else prompt
        if not items:
            return Prompt(tokens)
        tokens, placed = self._expand(tokens, ordered, expanded, where)
        spans = tuple(span for span, _ in placed)
        reports = [item.report() for item in items]
        if self._spec.tile:
            return Prompt(tokens, spans, media=reports)
        positions = self._positions(len(tokens), placed)
        return Prompt(tokens, spans, positions, int(positions.max()) + 1 - len(tokens), reports)

    def _word(self, text: str, items: list[Item], where: str) -> tuple[str, list[Item]]:
        """The text with each item's wording, and the items in the order of their placeholders."""
        waiting = {kind: deque(item for item in items if item.kind == kind) for kind in self._ids}
        for kind, placeholder in self.placeholders.items():
            _check_count(text.count(placeholder), len(waiting[kind]), kind, placeholder, where)
        ordered = []

        def word(match: re.Match[str]) -> str:
            kind: Kind = "image" if match[0] == self.placeholders["image"] else "video"
            ordered.append(waiting[kind].popleft())
            return ordered[-1].wording.format(self._tokens[kind])

        return self._pattern.sub(word, text), ordered

    def _word_ids(self, ids: list[int], items: list[Item], encode: Encode, where: str) -> list[int]:
        wordings: dict[int, deque[list[int]]] = {token: deque() for token in self._ids.values()}
        for item in items:
            token = self._ids[item.kind]
            if not item.wording.format(""):
                wordings[token].append([token] * len(item.pieces))
            elif item.kind == "image":
                wordings[token].append(encode(item.wording.format(self._tokens["image"]), False))
            else:
                raise RequestError(f"This model's video needs a text prompt, or {where} that are expanded.", where)
        for kind, token in self._ids.items():
            _check_count(ids.count(token), len(wordings[token]), kind, f"token {token}", where)
        return [each for token in ids for each in (wordings[token].popleft() if token in wordings else (token,))]

    def _expand(
        self, given: list[int], items: list[Item], expanded: bool, where: str
    ) -> tuple[list[int], list[tuple[Piece, int | None]]]:
        """The whole prompt, and each piece's span with its position in time if it goes on from the one before."""
        waiting: dict[int, deque[tuple[Item, int]]] = {token: deque() for token in self._ids.values()}
        for item in items:
            waiting[self._ids[item.kind]].extend((item, number) for number in range(len(item.pieces)))
        sizes = ", ".join(str(item.tokens) for item in items)
        mismatch = RequestError(
            f"The placeholders in {where} do not fit its pictures and videos: give one each, or {sizes}.", where
        )
        tokens: list[int] = []
        placed = []
        index = 0
        while index < len(given):
            token = given[index]
            if token not in waiting:
                tokens.append(token)
                index += 1
                continue
            if not waiting[token]:
                raise mismatch
            item, number = waiting[token].popleft()
            run, step = [token] * item.piece_tokens, item.piece_tokens if expanded else 1
            if given[index : index + step] != run[:step]:
                raise mismatch
            span = Piece(len(tokens), len(tokens) + len(run), item.digest + b"%d" % number, item.pieces[number])
            placed.append((span, item.times[number] if number and item.times else None))
            tokens += run
            index += step
        if any(waiting.values()):
            raise mismatch
        return tokens, placed

    def _positions(self, length: int, placed: list[tuple[Piece, int | None]]) -> NDArray[np.int32]:
        """Text counts up on all three axes. A piece's tokens count time, rows and columns from where it begins."""
        positions = np.empty((length, 3), np.int32)
        index = position = origin = 0
        for span, time in placed:
            positions[index : span.start] = np.arange(position, position + span.start - index)[:, None]
            position += span.start - index
            origin = position if time is None else origin
            rows, columns = np.divmod(np.arange(span.end - span.start), span.pixels.shape[2] // self._spec.cell)
            positions[span.start : span.end] = origin + np.stack((np.full_like(rows, time or 0), rows, columns), 1)
            index, position = span.end, int(positions[span.end - 1].max()) + 1
        positions[index:] = np.arange(position, position + length - index)[:, None]
        return positions


def _check_count(placeholders: int, items: int, kind: Kind, placeholder: str, where: str) -> None:
    if placeholders != items:
        hint = "Its chat template must write one" if where == "messages" else "Write one"
        raise RequestError(
            f"{where} has {placeholders} of the placeholder {placeholder} for {items} {NOUNS[kind]}(s). "
            f"{hint} for each.",
            where,
        )
