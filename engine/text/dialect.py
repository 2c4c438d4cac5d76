"""What a chat template can show and how its model writes calls, found by rendering small conversations.

A conversation is reworded only where the template would drop or refuse a part of it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.errors import RequestError
from engine.text import history
from engine.text.history import Tools, text
from engine.text.notations import Elements
from engine.text.template import ChatTemplate, Message
from engine.text.tools import ALIASES, FORMATS, MISTRAL, QWEN, QWEN_CODER, ToolFormat, ToolParser

_FUNCTION, _DESCRIPTION = "probe_function", "probe description"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_UNUSUAL_PARAMETERS = {
    "type": "object",
    "properties": {"type": {"anyOf": [{"$ref": "#/$defs/kind"}, {"type": "null"}]}},
    "$defs": {"kind": {"type": "string", "enum": ["probe kind"]}},
}


def _says(role: str, words: str) -> Message:
    return {"role": role, "content": text(words)}


_QUESTION, _ANSWER = _says("user", "probe question"), _says("assistant", "probe answer")


def _call(index: int) -> dict[str, Any]:
    return {"name": _FUNCTION, "arguments": {"key": f"probe value {index}"}}


def _round_trip(calls: int) -> list[Message]:
    ids = [str(index) * history.PLAIN_ID_LENGTH for index in range(calls)]
    made = [{"id": ids[index], "type": "function", "function": _call(index)} for index in range(calls)]
    results = [_says("tool", f"probe result {index}") | {"tool_call_id": ids[index]} for index in range(calls)]
    return [_QUESTION, _says("assistant", "") | {"tool_calls": made}, *results]


@dataclass(frozen=True)
class _TurnMarks:
    end: str
    any_opening: str
    """How the turns of every role begin."""
    opening: str
    """The assistant's."""

    def reopen(self, prompt: str, at_the_end_too: bool) -> str:
        first, *turns = prompt.split(self.end)
        for index, turn in enumerate(turns):
            if not turn.startswith(self.any_opening) and (turn or at_the_end_too):
                turns[index] = self.opening + turn
        return self.end.join([first, *turns])


class Dialect:
    def __init__(self, template: ChatTemplate, parser: str = "auto", meant_for_tools: bool = False) -> None:
        """`parser` names the format of calls, in place of the template's own."""
        self._template = template
        self._probe_tools: Tools | None = _TOOLS
        listing = self._probe([_QUESTION])
        lists_tools = _FUNCTION in listing
        if not lists_tools:
            self._probe_tools = None

        self._shows_system = self._shows([_says("system", "probe rule"), _QUESTION], "probe rule")
        late_rule = [_says("system", "probe rule"), _QUESTION, _ANSWER, _says("system", "probe reminder"), _QUESTION]
        self._shows_late_system = self._shows(late_rule, "probe rule", "probe reminder")
        self._repeats_roles = self._shows([_says("user", "probe remark"), _QUESTION], "probe remark", "probe question")
        self._shows_several_calls = self._shows(_round_trip(2), "probe value 0", "probe value 1", "probe result 1")
        self._shows_media_in_results = self._probe_media_in_results()
        self._takes_thoughts_as_parts = self._probe_thoughts_as_parts()
        self._shows_whole_schemas = self._probe_whole_schemas()
        self._turn_marks = self._probe_unopened_turns()

        round_trip = self._probe(_round_trip(1))
        writes_calls = "probe value 0" in round_trip
        own = _written_format(round_trip) if writes_calls else _taught_format(listing)
        # A template's list of tools is of use only with a way to call them.
        self._lists_tools = lists_tools and (writes_calls or own is not None or meant_for_tools)
        self._shows_calls = writes_calls and "probe result 0" in round_trip and (lists_tools or own is not None)

        self.form: ToolFormat | None = own if own or self._lists_tools else QWEN
        """None if the template has a format that is not known here. Where it has none, the model is taught Qwen's."""
        name = ALIASES.get(parser, parser)
        if name != "auto" and not (own and own.name == name):
            self.form = next(form for form in FORMATS if form.name == name)

    @property
    def needs_plain_ids(self) -> bool:
        return self.form is not None and self.form.name == MISTRAL.name

    def render(
        self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        messages = history.match_results(messages)
        if self._takes_thoughts_as_parts:
            messages = history.thoughts_as_parts(messages)
        listed = tools if tools and self._lists_tools else None
        form = self.form or QWEN
        if tools and not listed:
            messages = history.tools_as_text(messages, tools, form)
        if listed and not self._shows_whole_schemas:
            listed = history.schemas_in_descriptions(listed)
        if self._shows_calls:
            try:
                return self._render(self._calls(messages), listed, add_generation_prompt, variables)
            except RequestError:
                # Some templates have rules of order, such as that no user speaks right after a tool.
                if not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
                    raise
        return self._render(history.calls_as_text(messages, form), listed, add_generation_prompt, variables)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Tools | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        try:
            prompt = self._template.render(self._turns(messages), tools, add_generation_prompt, variables)
        except RequestError:
            mended = history.user_first(history.without_empty_replies(messages))
            if not mended or mended == messages:
                raise
            prompt = self._template.render(self._turns(mended), tools, add_generation_prompt, variables)
        return self._turn_marks.reopen(prompt, add_generation_prompt) if self._turn_marks else prompt

    def _calls(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.needs_plain_ids:
            messages = history.plain_ids(messages)
        if not self._shows_several_calls:
            messages = history.one_call_a_turn(messages)
        if not self._shows_media_in_results:
            messages = history.media_after_results(messages)
        return messages

    def _turns(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._shows_late_system:
            messages = history.one_system_message(messages)
        if not self._shows_system:
            messages = history.system_as_user(messages)
        if not self._repeats_roles:
            messages = history.alternating(messages)
        return messages

    def _probe(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        try:
            return self._template.render(messages, tools or self._probe_tools)
        except RequestError:
            return ""

    def _shows(self, messages: Sequence[Message], *words: str) -> bool:
        prompt = self._probe(messages)
        return all(each in prompt for each in words)

    def _probe_whole_schemas(self) -> bool:
        function = {"name": _FUNCTION, "description": _DESCRIPTION, "parameters": _UNUSUAL_PARAMETERS}
        return "probe kind" in self._probe([_QUESTION], [{"type": "function", "function": function}])

    def _probe_unopened_turns(self) -> _TurnMarks | None:
        """Gemma 4's template ends a turn whose calls have words beside them, and opens none for what follows."""
        plain = self._probe([_QUESTION, _ANSWER, _says("user", "probe remark")])
        found = re.search("probe question(.*)probe answer(.*)probe remark", plain, re.DOTALL)
        if not found:
            return None
        to_assistant, to_user = found.groups()
        question, turn, result = _round_trip(1)
        end = self._probe([question, turn | {"content": text("probe remark")}, result]).partition("probe remark")[2]
        shared = os.path.commonprefix([to_assistant, to_user])  # noqa: RUF071 (these are not paths)
        if not (end.strip() and shared.startswith(end) and shared != end):
            return None
        return _TurnMarks(end, any_opening=shared.removeprefix(end), opening=to_assistant.removeprefix(end))

    def _probe_media_in_results(self) -> bool:
        *before, result = _round_trip(1)
        return self._shows_part(before, result, result | {"content": [*result["content"], {"type": "image"}]})

    def _probe_thoughts_as_parts(self) -> bool:
        [thoughtful] = history.thoughts_as_parts([_ANSWER | {"reasoning_content": "probe thought"}])
        shows_words = self._shows([_QUESTION, thoughtful], "probe thought")
        return shows_words and self._shows_part([_QUESTION], _ANSWER, thoughtful)

    def _shows_part(self, before: Sequence[Message], plain: Message, with_part: Message) -> bool:
        without, shown = self._probe([*before, plain]), self._probe([*before, with_part])
        # A template that expects a string may print the list of parts as it is.
        return len(shown) > len(without) and shown.count("type") == without.count("type")


def _written_format(round_trip: str) -> ToolFormat | None:
    """The format whose own notation reads the call back."""
    turn = round_trip.partition("probe question")[2]
    for form in FORMATS:
        if not form.markers:
            if "".join(form.write([_call(0)]).split()) in "".join(turn.split()):
                return form
            continue
        parser = ToolParser(replace(form, notations=form.notations[:1]), {_FUNCTION: _PARAMETERS})
        if any("probe value 0" in call.arguments for call in parser.push(turn, last=True)[1]):
            return form
    return None


def _taught_format(listing: str) -> ToolFormat | None:
    """For a template that writes no past calls: the format that it shows beside its list of tools."""
    if Elements.OPENING in listing:
        return QWEN_CODER
    return next((form for form in FORMATS if form.markers and form.markers[0] in listing), None)
