"""The ways in which models write one call: its function's name, and its arguments."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from engine.text.schemas import Schema, leaves, listed_values, may_be, resolve, types_of

Functions = Mapping[str, Mapping[str, Any]]
"""The schema of each function's arguments, by its name."""

GEMMA_QUOTE = '<|"|>'
GEMMA_BARE_KEY = r'[^\s\x00-\x1f"<{}\[\],:]+'

_JSON_STRING = r'"(?:\\.|[^"\\])*"?'
_GEMMA_STRING = rf"{re.escape(GEMMA_QUOTE)}(?P<quoted>.*?)(?:{re.escape(GEMMA_QUOTE)}|\Z)"
_JSON_BRACES = re.compile(rf"{_JSON_STRING}|[{{}}]", re.DOTALL)
_GEMMA_BRACES = re.compile(rf"{_GEMMA_STRING}|{_JSON_STRING}|[{{}}]", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print values with Python, so that is how their models have seen them."""


class Notation(ABC):
    last_character = "}"
    tags: tuple[str, ...] = ()
    """What it writes that may be a special token."""

    def exact(self) -> "Notation":
        """For text that a grammar has shaped, where what looks like a slip is part of a value."""
        return self

    @abstractmethod
    def begins(self, text: str) -> bool:
        """Whether a call starts here, or may once more text has come."""

    def end(self, text: str) -> int | None:
        """Where the call that starts here ends, if it is whole."""
        return _object_end(text, _JSON_BRACES)

    @abstractmethod
    def read(self, text: str, functions: Functions) -> tuple[Any, Any]:
        """The name and the arguments, unchecked. Raises ValueError if the call is malformed."""

    @abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str: ...


@dataclass(frozen=True)
class JsonObject(Notation):
    """`{"name": "say", "arguments": {"text": "Hi"}}`"""

    arguments_key: str

    def begins(self, text: str) -> bool:
        return text.startswith("{")

    def read(self, text: str, functions: Functions) -> tuple[Any, Any]:
        call = _parse(text)
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None:
            arguments = {}
        return call.get("name"), _parse(arguments) if isinstance(arguments, str) else arguments

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return _spell({"name": name, self.arguments_key: arguments})


class NameThenJson(Notation):
    """`say[ARGS]{"text": "Hi"}`"""

    tags = ("[CALL_ID]", "[ARGS]")
    _HEAD = re.compile(r"([^\s\[{}]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?=\{)")
    _HEAD_SO_FAR = re.compile(r"[^\s{}]*\s*")

    def begins(self, text: str) -> bool:
        return bool(self._HEAD.match(text) or self._HEAD_SO_FAR.fullmatch(text))

    def read(self, text: str, functions: Functions) -> tuple[Any, Any]:
        head = self._HEAD.match(text)
        assert head
        return head[1], _parse(text[head.end() :])

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}[ARGS]{_spell(arguments)}"


class Elements(Notation):
    """`<function=say><parameter=text>Hi</parameter></function>`. Values are bare, so the schema gives their types."""

    last_character = ">"
    OPENING = "<function="
    # Small models leave out one closing tag or another.
    _END = re.compile(
        r"\A<function=[^<>]*>\s*</function>"
        r"|</parameter>\s*(?:</function>|(?=</tool_call>))"
        r"|</function>(?=\s*</tool_call>)"
    )
    _PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)(?:\n?</parameter>|\n(?=<parameter=)|\n?\Z)", re.DOTALL)

    def exact(self) -> Notation:
        return ExactElements()

    def begins(self, text: str) -> bool:
        return self.OPENING.startswith(text[: len(self.OPENING)])

    def end(self, text: str) -> int | None:
        found = self._END.search(text)
        return found.end() if found else None

    def read(self, text: str, functions: Functions) -> tuple[Any, Any]:
        name, _, inside = text.removeprefix(self.OPENING).removesuffix("</function>").partition(">")
        if self._PARAMETER.sub("", inside).strip():
            raise ValueError("There is text outside the parameters.")
        root = functions.get(name.strip())
        arguments = {}
        for key, value in self._PARAMETER.findall(inside):
            arguments[key.strip()] = _typed(value, _property(root, key.strip()), root)
        return name.strip(), arguments

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        lines = [f"{self.OPENING}{name}>"]
        for key, value in arguments.items():
            lines += [f"<parameter={key}>", value if isinstance(value, str) else _spell(value), "</parameter>"]
        return "\n".join([*lines, "</function>"])


class ExactElements(Elements):
    """A value ends only at a closing tag on a line of its own."""

    _PARAMETER = re.compile(r"<parameter=([^\n]*)>\n((?:(?!\n</parameter>\n).)*)\n</parameter>\n", re.DOTALL)
    _END = re.compile(rf"\A<function=[^\n]*>\n(?:{_PARAMETER.pattern})*</function>", re.DOTALL)


class GemmaObject(Notation):
    """`call:say{text:<|"|>Hi<|"|>}`. Keys have no quotes, and strings no escapes."""

    OPENING = "call:"
    tags = (GEMMA_QUOTE,)
    # The template leaves bare even a key with spaces. One with a colon could not be told from a value with no quotes.
    _KEY = r'(?<=[{,])\s*(?P<key>[^\s{},":][^{},":]*)(?=:)'
    _NOT_JSON = re.compile(rf"{_GEMMA_STRING}|{_JSON_STRING}|{_KEY}|\b(?:True|False|None)\b", re.DOTALL)

    def begins(self, text: str) -> bool:
        return self.OPENING.startswith(text[: len(self.OPENING)])

    def end(self, text: str) -> int | None:
        return _object_end(text, _GEMMA_BRACES)

    def read(self, text: str, functions: Functions) -> tuple[Any, Any]:
        def as_json(piece: re.Match[str]) -> str:
            if piece.lastgroup == "key":
                return json.dumps(piece["key"].rstrip())
            return json.dumps(piece["quoted"]) if piece.lastgroup else _PYTHON_WORDS.get(piece[0], piece[0])

        name, _, members = text.removeprefix(self.OPENING).partition("{")
        return name.strip(), _parse(self._NOT_JSON.sub(as_json, "{" + members))

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.OPENING}{name}{self.value(dict(arguments))}"

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        if isinstance(value, list):
            return "[" + ",".join(map(self.value, value)) + "]"
        if isinstance(value, dict):
            members = (f"{self.key(key)}:{self.value(value[key])}" for key in sorted(value, key=str.lower))
            return "{" + ",".join(members) + "}"
        return json.dumps(value)

    def key(self, key: str) -> str:
        return key if re.fullmatch(GEMMA_BARE_KEY, key) else self.value(key)


def _parse(text: str) -> Any:
    return from_json(text, allow_inf_nan=False)


def _spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _object_end(text: str, braces: re.Pattern[str]) -> int | None:
    """`braces` also matches strings, so that those inside one are passed over."""
    depth = 0
    for mark in braces.finditer(text):
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
            if depth <= 0:
                return mark.end()
    return None


def _property(root: Schema, key: str) -> Schema:
    """Its schema in the arguments, or in any branch if they are a union."""
    arguments = resolve(root, root)
    branches = leaves({name: value for name, value in arguments.items() if name != "type"}, root)
    listings = [each.get("properties") for each in (arguments, *branches)]
    declared = [properties[key] for properties in listings if isinstance(properties, dict) and key in properties]
    return {"anyOf": declared} if declared else arguments.get("additionalProperties") or True


def _typed(text: str, schema: Schema, root: Schema) -> Any:
    """Where a string is allowed, text stays text unless it reads as another value that is allowed too."""
    try:
        value = _parse(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    branches = list(leaves(schema, root))
    if isinstance(value, str) or any(text in (listed_values(each) or ()) for each in branches):
        return text
    if "string" in types_of(schema, root) and not any(may_be(value, each) for each in branches):
        return text
    return value
