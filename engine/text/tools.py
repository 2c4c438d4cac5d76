"""Tool calls: how each family writes them, and finding them in text that comes in pieces."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from engine.text.detokenizer import Scanner
from engine.text.template import Message


@dataclass(frozen=True)
class ToolFormat:
    marker: str | None
    """Starts a call. Without one, a reply is either calls from its first character, or text."""
    arguments_key: str
    opening: tuple[str, ...]
    between: tuple[str, ...]
    closing: tuple[str, ...]
    """What stands before, between and after the calls' JSON, cut where the tokenizer may have a token of its own."""


QWEN = ToolFormat(
    "<tool_call>",
    "arguments",
    ("<tool_call>", "\n"),
    ("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    ("\n", "</tool_call>"),
)
LLAMA3 = ToolFormat(None, "parameters", (), ("; ",), ())
MISTRAL = ToolFormat("[TOOL_CALLS]", "arguments", ("[TOOL_CALLS]", "["), (", ",), ("]",))
FORMATS = {"qwen": QWEN, "qwen25": QWEN, "hermes": QWEN, "llama3": LLAMA3, "mistral": MISTRAL}

_TAGS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
_GLUE = re.compile(rf"(?:{'|'.join(map(re.escape, _TAGS))}|[\s,;\[\]])*")
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?=\{)")
"""Newer Mistral models write the name outside the JSON."""
_NAME_SO_FAR = re.compile(r"[\w.\[\]-]*\s*")
_JSON_PUNCTUATION = re.compile(r'\\.|["{}]', re.DOTALL)


def detect_format(template: str) -> ToolFormat:
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    return LLAMA3 if "ipython" in template and "<tool_call>" not in template else QWEN


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text."""


class ToolParser:
    """Gives each call once it is whole. What is cut short or is no call comes out as text, so nothing is lost."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._scanner = Scanner([form.marker] if form.marker else [])
        self._held: str | None = None if form.marker else ""
        """Text that may be a call; None while in plain text."""
        self._called = False

    def push(self, text: str, last: bool = False) -> tuple[str, list[ToolCall]]:
        content = ""
        calls: list[ToolCall] = []
        while True:
            if self._held is None:
                clear, self._held, text = self._scanner.push(text, last)
                content += clear
                if self._held is None:
                    return content, calls
            held = self._held = self._held + text
            glue = _GLUE.match(held)
            start = glue.end() if glue else 0
            named = _NAME_FIRST.match(held, start) if self._form is MISTRAL else None
            brace = named.end() if named else start
            # Only a closing brace can complete a call, which spares long arguments a scan for every token.
            end = _object_end(held, brace) if held.startswith("{", brace) and "}" in text else None
            if end is None and not last and (held.startswith("{", brace) or self._undecided(held[start:])):
                return content, calls
            if call := end and self._call(held[brace:end], named and named[1]):
                calls.append(call)
                self._held, text, self._called = "", held[end:], True
                continue
            marker = self._form.marker
            trailing = self._called and not (marker and marker in held[:start])
            content += held[start if trailing else 0 : end or start]
            self._held, text, self._called = None, held[end or start :], False

    def _undecided(self, text: str) -> bool:
        if self._form is MISTRAL and _NAME_SO_FAR.fullmatch(text):
            return True
        return any(tag.startswith(text) for tag in _TAGS)

    def _call(self, text: str, name: str | None) -> ToolCall | None:
        try:
            arguments = from_json(text, allow_inf_nan=False)
            if name is None:
                name, arguments = arguments.get("name"), arguments.get("arguments", arguments.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = from_json(arguments, allow_inf_nan=False)
        except ValueError:
            return None
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
            return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
        return None


def _object_end(text: str, start: int) -> int | None:
    depth, quoted = 0, False
    for mark in _JSON_PUNCTUATION.finditer(text, start):
        if mark[0] == '"':
            quoted = not quoted
        elif not quoted and mark[0] in "{}":
            depth += 1 if mark[0] == "{" else -1
            if depth == 0:
                return mark.end()
    return None


def spell_out(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], form: ToolFormat) -> list[Message]:
    """Writes tools, calls and results as plain text, for a chat template that would drop them."""

    def text(value: str) -> list[dict[str, str]]:
        return [{"type": "text", "text": value}]

    def written(calls: Sequence[Mapping[str, Any]]) -> str:
        objects = ({"name": call["name"], form.arguments_key: call["arguments"]} for call in calls)
        listed = "".join(form.between).join(json.dumps(each, ensure_ascii=False) for each in objects)
        return "".join((*form.opening, listed, *form.closing))

    plain: list[Message] = []
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            content = content + text(written([call["function"] for call in calls]))
        if role == "tool":
            role, content = "user", text("<tool_response>\n") + content + text("\n</tool_response>")
            if index and messages[index - 1]["role"] == "tool":
                content = plain.pop()["content"] + text("\n") + content
        plain.append({"role": role, "content": content})
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = written([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
        system = plain.pop(0)["content"] + text("\n\n") if plain[0]["role"] == "system" else []
        offer = f"These functions are available:\n{listing}\n\nTo call one, reply like this:\n{example}"
        plain.insert(0, {"role": "system", "content": system + text(offer)})
    return plain
