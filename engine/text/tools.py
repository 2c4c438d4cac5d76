"""Tool calls: how each family writes them, and finding them in text that comes in pieces."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.text.detokenizer import LineEnds, Scanner
from engine.text.notations import Elements, Functions, GemmaObject, JsonObject, NameThenJson, Notation


@dataclass(frozen=True)
class ToolFormat:
    name: str
    """As `--tool-call-parser` has it."""
    markers: tuple[str, ...]
    """Each starts a call. Without any, a reply is either calls from its first character, or text."""
    notations: tuple[Notation, ...]
    """The family's own, and then others that its models slip into."""
    opening: tuple[str, ...]
    between: tuple[str, ...]
    closing: tuple[str, ...]
    """What stands before, between and after the calls, cut where the tokenizer may have a token of its own."""

    @property
    def tags(self) -> set[str]:
        """What its parser must see, even where that is a special token."""
        inside = (tag for notation in self.notations for tag in notation.tags)
        return {*self.markers, *self.opening, *self.between, *self.closing, *inside}

    def exact(self) -> "ToolFormat":
        """For calls that a grammar has shaped."""
        return replace(self, notations=(self.notations[0].exact(),))

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        written = (self.notations[0].write(call["name"], call["arguments"]) for call in calls)
        return "".join((*self.opening, "".join(self.between).join(written), *self.closing))


_JSON, _ELEMENTS, _NAMED = JsonObject("arguments"), Elements(), NameThenJson()
_QWEN_TAGS = (("<tool_call>", "\n"), ("\n", "</tool_call>", "\n", "<tool_call>", "\n"), ("\n", "</tool_call>"))
_GEMMA_TAGS = (("<|tool_call>",), ("<tool_call|>", "<|tool_call>"), ("<tool_call|>",))

QWEN = ToolFormat("qwen", ("<tool_call>",), (_JSON, _ELEMENTS), *_QWEN_TAGS)
QWEN_CODER = ToolFormat("qwen3_coder", ("<tool_call>", Elements.OPENING), (_ELEMENTS, _JSON), *_QWEN_TAGS)
GEMMA4 = ToolFormat("gemma4", ("<|tool_call>",), (GemmaObject(),), *_GEMMA_TAGS)
MISTRAL = ToolFormat("mistral", ("[TOOL_CALLS]",), (_JSON, _NAMED), ("[TOOL_CALLS]", "["), (", ",), ("]",))
MISTRAL_NAMED = ToolFormat("mistral", ("[TOOL_CALLS]",), (_NAMED, _JSON), ("[TOOL_CALLS]",), ("[TOOL_CALLS]",), ())
LLAMA3 = ToolFormat("llama3", (), (JsonObject("parameters"),), (), ("; ",), ())
FORMATS = (QWEN, QWEN_CODER, GEMMA4, MISTRAL, MISTRAL_NAMED, LLAMA3)
ALIASES = {"qwen25": "qwen", "hermes": "qwen"}

_TAGS = ("<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
_GLUE = re.compile(rf"(?:{'|'.join(map(re.escape, _TAGS))}|[\s,;\[\]])*")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text."""


class ToolParser:
    """Gives each call once it is whole. What is cut short or is no call comes out as text, so nothing is lost."""

    def __init__(self, form: ToolFormat, functions: Functions) -> None:
        self._form, self._functions = form, functions
        self._scanner = Scanner(form.markers)
        self._held: str | None = None if form.markers else ""
        """Text that may be a call; None while in plain text."""
        self._called = False
        """Whether a call is the last thing read."""
        self._line_ends = LineEnds()
        self._found_any = False

    def push(self, text: str, last: bool = False) -> tuple[str, list[ToolCall]]:
        """Text beside calls loses its last newlines: a template writes those again when the turn is sent back."""
        content, calls = self._read(text, last)
        self._found_any = self._found_any or bool(calls)
        return self._line_ends.push(content, flush=last and not self._found_any), calls

    def calls_that_end(self, whole: str) -> list[ToolCall]:
        """Those in a whole text after which no more words come."""
        calls: list[ToolCall] = []
        pieces = re.split(f"(?={'|'.join(map(re.escape, self._form.markers))})", whole)
        for count, piece in enumerate(pieces, 1):
            words, found = self.push(piece, last=count == len(pieces))
            calls = [] if words.strip() else calls + found
        return calls

    def _read(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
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
            rest = held[start:]
            notation = next((each for each in self._form.notations if each.begins(rest)), None)
            # Only its last character can complete a call, which spares long arguments a scan for every token.
            length = notation.end(rest) if notation and notation.last_character in text else None
            if length is None and not last and (notation or any(tag.startswith(rest) for tag in _TAGS)):
                return content, calls
            if self._called and rest and any(tag.startswith(rest) for tag in self._form.closing):
                return content, calls  # The reply was cut off in the tag that closes a whole call.
            if notation and length and (call := self._call(notation, rest[:length])):
                calls.append(call)
                self._held, text, self._called = "", rest[length:], True
                continue
            if length is None:
                # A marker that is part of the call itself must not be found again.
                length = 1 if notation and start == 0 else 0
            trailing = self._called and not any(marker in held[:start] for marker in self._form.markers)
            content += held[start if trailing else 0 : start + length]
            self._held, text, self._called = None, rest[length:], False

    def _call(self, notation: Notation, text: str) -> ToolCall | None:
        try:
            name, arguments = notation.read(text, self._functions)
            spelled = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        if isinstance(name, str) and name in self._functions and isinstance(arguments, dict):
            return ToolCall(name, spelled)
        return None
