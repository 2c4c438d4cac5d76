"""Rewordings of a conversation, each for something that a chat template may drop or refuse."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from engine.text.schemas import is_unusual
from engine.text.template import Message
from engine.text.tools import ToolFormat

Tools = Sequence[Mapping[str, Any]]
PLAIN_ID_LENGTH = 9
"""Mistral's templates insist on ids of nine letters and digits."""


def text(value: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": value}]


def match_results(messages: Sequence[Message]) -> list[Message]:
    """Gives calls and results the ids that they lack. A result answers the first open call, of its name if any.

    Most templates show no ids, so calls are also put in the order of their results, with the unanswered last.
    """
    matched: list[Message] = []
    turn: Message = {}
    answered: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            answered = []
            waiting = [call | {"id": call["id"] or f"call_{index}_{place}"} for place, call in enumerate(calls)]
            message = turn = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (by_id or by_name or waiting)[0]
            waiting.remove(call)
            answered.append(call)
            turn["tool_calls"] = answered + waiting
            message = message | {"tool_call_id": call["id"]}
        matched.append(message)
    return matched


def thoughts_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates take a past thought as the first part of the content."""
    reworded = [dict(message) for message in messages]
    for message in reworded:
        if thought := message.pop("reasoning_content", None):
            message["content"] = [{"type": "thinking", "thinking": thought}, *message["content"]]
    return reworded


def plain_ids(messages: Sequence[Message]) -> list[Message]:
    def plain(given: str) -> str:
        if re.fullmatch(f"[A-Za-z0-9]{{{PLAIN_ID_LENGTH}}}", given):
            return given
        return sha256(given.encode()).hexdigest()[:PLAIN_ID_LENGTH]

    renamed = [dict(message) for message in messages]
    for message in renamed:
        if message["role"] == "tool":
            message["tool_call_id"] = plain(message.get("tool_call_id", ""))
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": plain(call["id"])} for call in message["tool_calls"]]
    return renamed


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call gets a turn of its own, just before its result."""
    split: list[Message] = []
    turn: Message = {}
    waiting: list[dict[str, Any]] = []

    def take(calls: Sequence[dict[str, Any]]) -> None:
        nonlocal turn
        for call in calls:
            split.append(turn | {"tool_calls": [call]})
            turn = {"role": turn["role"], "content": text("")}
            waiting.remove(call)

    for message in messages:
        if message["role"] == "tool":
            take([call for call in waiting if call["id"] == message.get("tool_call_id")][:1])
            split.append(message)
            continue
        take(list(waiting))
        if message.get("tool_calls"):
            turn, waiting = message, list(message["tool_calls"])
        else:
            split.append(message)
    take(list(waiting))
    return split


def media_after_results(messages: Sequence[Message]) -> list[Message]:
    """The pictures that tools gave are shown by the user."""
    moved: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        media = []
        for message in run:
            if role == "tool":
                media += [part for part in message["content"] if part["type"] != "text"]
                message = message | {"content": [part for part in message["content"] if part["type"] == "text"]}
            moved.append(message)
        if media:
            moved.append({"role": "user", "content": media})
    return moved


def calls_as_text(messages: Sequence[Message], form: ToolFormat) -> list[Message]:
    plain: list[Message] = []
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            message = {"role": role, "content": content + text(form.write([call["function"] for call in calls]))}
        elif role == "tool":
            content = text("<tool_response>\n") + content + text("\n</tool_response>")
            if index and messages[index - 1]["role"] == "tool":
                content = plain.pop()["content"] + text("\n") + content
            message = {"role": "user", "content": content}
        plain.append(message)
    return plain


def tools_as_text(messages: Sequence[Message], tools: Tools, form: ToolFormat) -> list[Message]:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
    offer = f"These functions are available:\n{listing}\n\nTo call one, reply like this:\n{example}"
    system = {"role": "system", "content": text(offer)}
    if messages[0]["role"] == "system":
        return [_joined(messages[0], system), *messages[1:]]
    return [system, *messages]


def schemas_in_descriptions(tools: Tools) -> Tools:
    """For a template that lists parameters in its own way, and drops what it does not expect."""
    described = []
    for tool in tools:
        function = tool["function"]
        if is_unusual(parameters := function.get("parameters")):
            schema = f"Its parameters, as a JSON schema: {json.dumps(parameters, ensure_ascii=False)}"
            function = function | {"description": f"{function.get('description', '')}\n{schema}".lstrip()}
        described.append({**tool, "function": function})
    return described


def one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Those at the start are joined. A later one stays in its place, as the user's."""
    single: list[Message] = []
    for message in messages:
        if message["role"] != "system" or not single:
            single.append(message)
        elif single[-1]["role"] == "system":
            single.append(_joined(single.pop(), message))
        else:
            single.append(message | {"role": "user"})
    return single


def system_as_user(messages: Sequence[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def without_empty_replies(messages: Sequence[Message]) -> list[Message]:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and message["content"] == text("") and "tool_calls" not in message

    return [message for message in messages if not is_empty(message)]


def user_first(messages: Sequence[Message]) -> list[Message]:
    """An assistant's greeting becomes its reply to an empty message."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            return [*messages[:index], {"role": "user", "content": text("")}, *messages[index:]]
        if message["role"] != "system":
            break
    return list(messages)


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Joins neighbours of one role."""
    joined: list[Message] = []
    for message in messages:
        repeats = joined and joined[-1]["role"] == message["role"] != "tool" and "tool_calls" not in joined[-1]
        joined.append(_joined(joined.pop(), message) if repeats else message)
    return joined


def _joined(first: Message, second: Message) -> Message:
    return first | second | {"content": first["content"] + text("\n\n") + second["content"]}
