"""The standing question, and asking it about a shot."""

import base64
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import OutpostError
from engine.paths import expanded
from toolkit.client import Client
from toolkit.schema import UsageError
from toolkit.watch.frames import CLIP_RATE, Shot

log = logging.getLogger(__name__)

_SHAPING_KEYS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class Answer:
    value: Any
    """One of the given answers, free text, or what a schema describes. None if that was cut off."""
    probabilities: dict[str, float] | None
    latency_ms: float


@dataclass(frozen=True)
class Question:
    text: str
    answers: Sequence[str]
    schema: dict[str, Any] | None
    model: str | None
    max_pixels: int
    max_tokens: int

    def ask(self, client: Client, shot: Shot) -> Answer:
        began = time.monotonic()
        text, probabilities = "", None
        for chunk in client.chat(self._body(shot)):
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            probabilities = chunk.get("answer_probabilities", probabilities)
        if self.answers and probabilities is None:
            raise OutpostError(f"{client.url} does not take given answers.", "Update it, or leave out --answers.")
        value = text.strip() if self.schema is None else _parse(text)
        return Answer(value, probabilities, round(1000 * (time.monotonic() - began), 1))

    def _body(self, shot: Shot) -> dict[str, Any]:
        jpegs = ",".join(base64.b64encode(picture.jpeg).decode() for picture in shot.pictures)
        if len(shot.pictures) > 1:
            part = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;fps={CLIP_RATE};base64,{jpegs}"}}
        else:
            part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpegs}"}}
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": [part, {"type": "text", "text": self.text}]}],
            "temperature": 0,
            "max_pixels": self.max_pixels,  # Or a model that takes tiles would scale the frame up again.
            "chat_template_kwargs": {"enable_thinking": False},
        }
        if self.model:
            body["model"] = self.model
        if self.answers:
            body["answers"] = list(self.answers)
        else:
            body["max_tokens"] = self.max_tokens
        if self.schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}}
        return body


def read_schema(path: Path) -> dict[str, Any]:
    fix = "Give --schema a file that holds a JSON schema."
    try:
        schema = json.loads(expanded(path).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", fix) from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}.", fix) from None
    if not isinstance(schema, dict):
        raise UsageError(f"{path} does not hold a JSON object.", fix)
    # An example of the answer is a valid schema too, but one that allows anything.
    if schema and not schema.keys() & _SHAPING_KEYS:
        fix = 'Write one such as {"type": "object", "properties": {"open": {"type": "boolean"}}}.'
        raise UsageError(f'{path} is no schema: it has no "type" or "properties" at the top.', fix)
    return schema


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        log.warning("An answer was cut off before its JSON ended. Raise --max-tokens.")
        return None
