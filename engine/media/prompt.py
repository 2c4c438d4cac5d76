"""Puts pictures and videos in their placeholders' places in a prompt.

A placeholder becomes its item's wording, which has one placeholder token for each run of features. Each of those then
becomes as many as the run has tokens, and a span that carries the pixels to the engine thread.
"""

import logging
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.errors import OutpostError, RequestError
from engine.media.items import NOUNS, Item, Kind
from engine.media.plans import Pixels
from engine.scheduling.request import Span
from engine.specs.vision import Form, VisionSpec
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BREAK = "\ufdd0"
"""A noncharacter. The text on either side is tokenised apart, so a placeholder with one inside is plain text."""

Encode = Callable[[str, bool], list[int]]
"""Takes a text, and whether to add the tokenizer's special tokens."""


@dataclass(frozen=True)
class Piece(Span):
    pixels: Pixels = field(compare=False, repr=False)
    form: Form
    first: int = 0
    """The first of the piece's features that this span holds."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    spans: tuple[Piece, ...] = ()
    positions: NDArray[np.int32] | None = None
    position_offset: int = 0
    media: Sequence[dict[str, Any]] = ()
    """What the reply says about each picture, and then each video."""


class _Placed(NamedTuple):
    span: Piece
    time: int | None
    """Its position in time, if it goes on from the piece before."""


class Placer:
    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer | None) -> None:
        self._spec = spec
        cutting = spec.cutting
        image: int | None = tokenizer.token_id(cutting.token) if tokenizer and cutting.token else spec.image_token
        if image is None:
            raise OutpostError(f"The tokenizer has no {cutting.token}.", "Download the model again.")
        self.ids: dict[Kind, int] = {"image": image}
        if spec.video_token is not None:
            self.ids["video"] = image if spec.video_token == spec.image_token else spec.video_token
        if spec.audio_token is not None:
            self.ids["audio"] = spec.audio_token
        self._tokens = {
            kind: (tokenizer and tokenizer.backend.id_to_token(token)) or f"<|{kind}_pad|>"
            for kind, token in self.ids.items()
        }
        self.placeholders = self._tokens.copy()
        self.placeholders["image"] = cutting.placeholder or self._tokens["image"]
        self._as_text: dict[str, str] = {}
        """The parts of a message that the chat template may not know."""
        if spec.video_token == spec.image_token:
            self.placeholders["video"] = "<video>"
            self._as_text["video"] = "<video>" if cutting.layout == "tiles" else "<video>\n"
        if cutting.plain_template:
            self._as_text["image"] = cutting.placeholder + "\n"
        # LLaVA's templates leave the token that opens every prompt to the tokenizer.
        self._opening = tokenizer.encode("")[:1] if tokenizer and spec.cutting.layout != "grid" else []
        # Qwen3-VL's wording marks each frame's start and end, in place of the template's marks around the video.
        wrapped = [f"<|vision_start|>{self._tokens['video']}<|vision_end|>"] if spec.timestamps else []
        self._pattern = re.compile("|".join(map(re.escape, [*wrapped, *self.placeholders.values()])))

    def prepare_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Makes them ready for the chat template, which then writes the only placeholders."""
        escaped: list[dict[str, Any]] = self.escape(messages)
        for message in escaped:
            message["content"] = [
                {"type": "text", "text": self._as_text[part["type"]]} if part["type"] in self._as_text else part
                for part in message["content"]
            ]
        return escaped

    def warn_unless_shown(self, template: ChatTemplate) -> None:
        """A template may serve text and yet write nothing for a picture."""
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
        with suppress(RequestError):
            if self.placeholders["image"] in template.render(self.prepare_messages([question])):
                return
        log.warning(
            "The chat template writes no %s for a picture, so chats with pictures will be refused. "
            "Name the model's own with --chat-template.",
            self.placeholders["image"],
        )

    def escape(self, value: Any) -> Any:
        """A copy of JSON data, such as a chat's messages, in which typed placeholders will stay text."""
        if isinstance(value, str):
            for placeholder in {*self.placeholders.values(), *self._tokens.values()}:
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
            if where == "messages" and tokens[:1] != self._opening:
                tokens = self._opening + tokens
        elif items and self._are_expanded(prompt, items, encode):
            tokens, expanded = prompt, True
        else:
            tokens = self._word_ids(prompt, items, encode, where) if items else prompt
        if not items:
            return Prompt(tokens)
        tokens, placed = self._expand(tokens, ordered, expanded, where)
        spans = tuple(span for span, _ in placed)
        reports = [item.report() for item in items]
        if self._spec.cutting.layout != "grid":
            return Prompt(tokens, spans, media=reports)
        positions = self._positions(len(tokens), placed)
        next_position = int(positions.max()) + 1
        return Prompt(tokens, spans, positions, position_offset=next_position - len(tokens), media=reports)

    def _are_expanded(self, ids: list[int], items: list[Item], encode: Encode) -> bool:
        if sum(ids.count(token) for token in set(self.ids.values())) > len(items):
            return True
        if any(item.tokens > 1 for item in items) or not items[0].wording.format(""):
            return False
        # An item of one token has one placeholder either way, so only its wording tells.
        wording = encode(items[0].wording.format(self._tokens[items[0].kind]), False)
        return any(ids[start : start + len(wording)] == wording for start in range(len(ids)))

    def _word(self, text: str, items: list[Item], where: str) -> tuple[str, list[Item]]:
        """The text with each item's wording, and the items in the order of their placeholders."""
        waiting = {kind: deque(item for item in items if item.kind == kind) for kind in self.ids}
        for kind, placeholder in self.placeholders.items():
            _check_count(text.count(placeholder), len(waiting[kind]), kind, placeholder, where)
        ordered = []

        def word(match: re.Match[str]) -> str:
            kind: Kind = next((kind for kind, text in self.placeholders.items() if text == match[0]), "video")
            ordered.append(waiting[kind].popleft())
            return ordered[-1].wording.format(self._tokens[kind])

        return self._pattern.sub(word, text), ordered

    def _word_ids(self, ids: list[int], items: list[Item], encode: Encode, where: str) -> list[int]:
        wordings: dict[int, deque[list[int]]] = {token: deque() for token in self.ids.values()}
        for item in items:
            token = self.ids[item.kind]
            if not item.wording.format(""):
                wordings[token].append([token] * len(item.pieces))
            elif item.kind != "video":
                wordings[token].append(encode(item.wording.format(self._tokens[item.kind]), False))
            else:
                raise RequestError(f"This model's video needs a text prompt, or {where} that are expanded.", where)
        for kind, token in self.ids.items():
            _check_count(ids.count(token), len(wordings[token]), kind, f"token {token}", where)
        worded: list[int] = []
        for token in ids:
            if token in wordings:
                worded += wordings[token].popleft()
            else:
                worded.append(token)
        return worded

    def _expand(
        self, given: list[int], items: list[Item], expanded: bool, where: str
    ) -> tuple[list[int], list[_Placed]]:
        """The whole prompt, and each piece's span."""
        waiting: dict[int, deque[tuple[Item, int, int]]] = {token: deque() for token in self.ids.values()}
        for item in items:
            for number, form in enumerate(item.forms):
                waiting[self.ids[item.kind]].extend((item, number, row) for row in range(form.runs))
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
            item, number, row = waiting[token].popleft()
            form = item.forms[number]
            full_run = form.run_tokens or form.tokens // form.runs
            run = [token] * min(full_run, form.tokens - row * full_run)
            step = len(run) if expanded else 1
            if given[index : index + step] != run[:step]:
                raise mismatch
            span = Piece(
                start=len(tokens),
                end=len(tokens) + len(run),
                digest=item.digest + b"%d" % number,
                pixels=item.pieces[number],
                form=form,
                first=row * full_run,
                two_way=self._spec.cutting.two_way,
            )
            goes_on = number > 0 and item.times
            placed.append(_Placed(span, item.times[number] if goes_on else None))
            tokens += run
            index += step
        if any(waiting.values()):
            raise mismatch
        return tokens, placed

    def _positions(self, length: int, placed: list[_Placed]) -> NDArray[np.int32]:
        """Text counts up on all three axes. A piece's tokens count time, rows and columns from where it begins."""
        positions = np.empty((length, 3), np.int32)
        index = position = origin = 0
        for span, time in placed:
            positions[index : span.start] = np.arange(position, position + span.start - index)[:, None]
            position += span.start - index
            if time is None:
                origin = position
            tokens_per_row = span.pixels.shape[2] // self._spec.cell
            rows, columns = np.divmod(np.arange(span.end - span.start), tokens_per_row)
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
