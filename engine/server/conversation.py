"""Turns a chat request's messages and tools into a prompt."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError
from engine.frontend.query import new_id
from engine.server.model import Model
from engine.server.openai_schema import ChatBody, ChatMessage, Link, Part, PastCall, Recording, Tool
from engine.text.template import Message


class Conversation:
    def __init__(self, model: Model, body: ChatBody, offered: Sequence[Tool]) -> None:
        self.dialect = model.dialect(with_tools=bool(offered))
        self.images: list[str] = []
        self.videos: list[str] = []
        self.audios: list[str] = []
        messages = [self._message(message, f"messages.{index}") for index, message in enumerate(body.messages)]
        # Before the template, which would fail obscurely on parts that it does not know.
        model.engine.intake.check_senses(bool(self.images or self.videos), bool(self.audios), "messages")
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered]
        if placer := model.engine.intake.placer:
            messages, tools = placer.prepare_messages(messages), placer.escape(tools)

        variables = body.chat_template_kwargs
        if effort := body.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        if body.answers:
            variables = variables | {"enable_thinking": False}
        cut = begun = ""
        if body.continue_final_message:
            if messages[-1]["role"] != "assistant":
                raise RequestError("continue_final_message needs an assistant message last.", "continue_final_message")
            cut, begun = new_id(), "".join(part.get("text", "") for part in messages[-1]["content"])
            messages[-1]["content"].append({"type": "text", "text": cut})
        prompt = self.dialect.render(messages, tools, not cut, variables)
        if cut not in prompt:
            cause = "The chat template drops the end of the last message, as it may an open thought."
            raise RequestError(f"{cause} Only an answer can be continued.", "continue_final_message")
        self.has_begun_json = any(_is_cut_json(begun[begun.index(mark) :]) for mark in "{[" if mark in begun)
        self.prompt = prompt.partition(cut)[0] if cut else prompt
        if body.answers and model.thoughts:
            self.prompt = model.thoughts.close(self.prompt)

    def _message(self, message: ChatMessage, field: str) -> Message:
        shaped = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        shaped["role"] = "system" if message.role == "developer" else message.role
        if isinstance(message.content, str):
            parts = [{"type": "text", "text": message.content}]
        else:
            parts = [self._part(part, f"{field}.content.{index}") for index, part in enumerate(message.content)]
        if all(part["type"] == "text" for part in parts):
            parts = [{"type": "text", "text": "".join(part["text"] for part in parts)}]
        shaped["content"] = parts
        if message.tool_calls:
            shaped["tool_calls"] = [_past_call(call) for call in message.tool_calls]
        return shaped

    def _part(self, part: Part, field: str) -> dict[str, str]:
        value: Link | Recording | str | None = getattr(part, part.type)
        if value is None:
            raise RequestError(f"{field}.{part.type} is missing.", f"{field}.{part.type}")
        text = value.url if isinstance(value, Link) else value.data if isinstance(value, Recording) else value
        if part.type in ("text", "refusal"):
            return {"type": "text", "text": text}
        if "audio" in part.type:
            self.audios.append(text)
            return {"type": "audio"}
        (self.images if part.type == "image_url" else self.videos).append(text)
        return {"type": part.type.removesuffix("_url")}


def _is_cut_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return not text[error.pos :].strip() or error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):  # It has more digits or depth than Python reads.
        return True
    return False


def _past_call(call: PastCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _as_object(call.function.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _as_object(arguments: Any) -> dict[str, Any]:
    """Templates want an object. The caller cannot mend what a model once wrote, so as much is kept as can be read."""
    while isinstance(arguments, str) and arguments.strip():
        try:
            arguments = from_json(arguments, allow_partial="trailing-strings")
        except ValueError:
            return {"input": arguments}
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments is None or isinstance(arguments, str) else {"input": arguments}
