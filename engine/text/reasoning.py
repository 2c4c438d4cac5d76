"""Splits a model's thinking from its answer."""

from contextlib import suppress
from dataclasses import dataclass

from engine.errors import RequestError
from engine.text.detokenizer import LineEnds, Scanner
from engine.text.template import ChatTemplate


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str
    label: str = ""
    """A word that usually follows the opening tag, and is no part of the thought."""

    def is_open(self, prompt: str) -> bool:
        """Whether the chat template has opened the thought for the model."""
        return prompt.rstrip().endswith(self.opening + self.label)

    def close(self, prompt: str) -> str:
        """Closes a thought that the chat template has opened, so that the answer comes next."""
        return f"{prompt.rstrip()}\n\n{self.closing}\n\n" if self.is_open(prompt) else prompt


THINK = ThoughtFormat("<think>", "</think>")
GEMMA4 = ThoughtFormat("<|channel>", "<channel|>", "thought")
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]")
KIMI = ThoughtFormat("◁think▷", "◁/think▷")
PARSERS = {"qwen3": THINK, "deepseek-r1": THINK, "gemma4": GEMMA4, "mistral": MISTRAL, "kimi": KIMI}


def detect(template: ChatTemplate) -> ThoughtFormat | None:
    """Some templates never write the closing tag and only cut at it, so the source counts too."""
    seen = template.source
    question = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    for thinking in (True, False):
        with suppress(RequestError):
            seen += template.render([question], variables={"enable_thinking": thinking})
    return next((form for form in PARSERS.values() if form.closing in seen or form.is_open(seen)), None)


@dataclass(frozen=True)
class Thought:
    """What may come before one request's answer."""

    form: ThoughtFormat
    is_open: bool
    """Whether the reply starts inside it."""


class ReasoningSplitter:
    """A thought counts only at the start of a reply. The result does not depend on how the text is cut."""

    def __init__(self, thought: Thought) -> None:
        self._form = thought.form
        self.thinking = self._trim = thought.is_open
        self._head: str | None = ""
        """The start of the reply, until it is known whether that opens a thought."""
        self._blank = ""
        """White space after a tag, until it is known whether that indents a line."""
        self._end = Scanner([thought.form.closing])
        self._line_ends = LineEnds()
        """A template writes its own before the closing tag, so a thought that is sent back must have none."""

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer in this piece."""
        if self._head is not None:
            text, self._head = self._head + text, None
            start, opening, label = text.lstrip(), self._form.opening, self._form.label
            if (opening + label).startswith(start) and not last:
                self._head = text
                return "", ""
            if start.startswith(opening):
                text, self.thinking, self._trim = start.removeprefix(opening).removeprefix(label), True, True
        reasoning = ""
        if self.thinking:
            reasoning, closed, text = self._end.push(self._trimmed(text), last)
            reasoning = self._line_ends.push(reasoning, flush=last and not closed)
            if closed:
                self.thinking, self._trim = False, True
        return reasoning, self._trimmed(text) if text else ""

    def cut(self, text: str, last: bool = False) -> tuple[str, str]:
        """As `push`, but what is not the answer keeps its tags and blank lines."""
        whole = (self._head or self._blank) + text
        _, answer = self.push(text, last)
        held = "" if last else self._head or self._blank
        return whole.removesuffix(held).removesuffix(answer), answer

    def _trimmed(self, text: str) -> str:
        """Drops the white space that follows either tag, but for a new line's indentation."""
        if not self._trim:
            return text
        text = self._blank + text
        if not (words := text.lstrip()):
            self._blank = text
            return ""
        self._trim, self._blank = False, ""
        _, newline, indentation = text.removesuffix(words).rpartition("\n")
        return indentation + words if newline else words
