"""A user's own prompts and pictures, one JSON object to a line. `toolkit eval` and calibration read the same file."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from engine.errors import OutpostError, RequestError
from engine.frontend.intake import Intake
from engine.frontend.parameters import Sampling
from engine.frontend.query import Query
from engine.media.prompt import Prompt
from engine.paths import expanded
from engine.text.template import ChatTemplate

FORM = 'Write one object to a line, in UTF-8: {"prompt": "...", "images": ["a.jpg"], "expected": "..."}.'


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str = Field(min_length=1)
    system: str | None = None
    images: list[str] = []
    expected: list[str] = []

    @field_validator("images", "expected", mode="before")
    @classmethod
    def _none_one_or_several(cls, value: Any) -> Any:
        """A number or a truth value stands for its spelling."""
        values = value if isinstance(value, list) else [value]
        given = [each for each in values if each not in (None, "")]
        return [json.dumps(each) if isinstance(each, int | float) else each for each in given]


@dataclass(frozen=True)
class Case:
    file: Path
    line: int
    prompt: str
    system: str | None
    images: tuple[Path, ...]
    expected: tuple[str, ...]
    """Any of them is right."""

    def image_data(self) -> list[str]:
        return [f"data:image/*;base64,{base64.b64encode(path.read_bytes()).decode()}" for path in self.images]

    def tokenize(self, intake: Intake, template: ChatTemplate | None, reply: str = "") -> Prompt:
        """As a chat would be, with thinking off, and then `reply`."""
        try:
            intake.check_senses(bool(self.images), False, "images")
            text = (self._chat(intake, template) if template else self.prompt) + reply
            sampling, images = Sampling.model_validate({}), tuple(self.image_data())
            query = Query(text, sampling, images=images, add_special_tokens=template is None, field="messages")
            return intake.tokenize(query)
        except RequestError as error:
            raise self.refusal(error) from error

    def refusal(self, error: RequestError) -> OutpostError:
        return OutpostError(f"{self.file}, line {self.line}: {error.cause}", "Change that case, or remove it.")

    def _chat(self, intake: Intake, template: ChatTemplate) -> str:
        parts = [*({"type": "image"} for _ in self.images), {"type": "text", "text": self.prompt}]
        messages: list[dict[str, Any]] = [{"role": "user", "content": parts}]
        if self.system:
            messages.insert(0, {"role": "system", "content": [{"type": "text", "text": self.system}]})
        if intake.placer:
            messages = intake.placer.prepare_messages(messages)
        return template.render(messages, variables={"enable_thinking": False})


def read_cases(path: Path) -> list[Case]:
    """A picture's path is taken from the file's own folder."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise OutpostError(f"Cannot read {path}: {error}", FORM) from error
    cases = [_case(path, number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not cases:
        raise OutpostError(f"{path} holds no cases.", FORM)
    return cases


def _case(path: Path, number: int, text: str) -> Case:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        problems = "; ".join(": ".join([*map(str, each["loc"][:1]), each["msg"]]) for each in error.errors())
        raise OutpostError(f"{path}, line {number}: {problems}.", FORM) from error
    images = tuple(path.parent / expanded(name) for name in line.images)
    for image in images:
        if not image.is_file():
            raise OutpostError(f"{path}, line {number}: there is no file {image}.", "Give its path from that folder.")
    return Case(path, number, line.prompt, line.system, images, tuple(line.expected))
