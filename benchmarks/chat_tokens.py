"""Compares the chat route's prompts with transformers' tokens, and reads back the turns that the template writes.

The folder needs a checkpoint's config, tokenizer, template and processor settings, but no weights. transformers'
processors need torchvision. Where it has none for the model, its tokenizer is the reference, and only for text.

Usage: python -m benchmarks.chat_tokens FOLDER
"""

import json
import sys
import threading
import time
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any
from unittest import mock

import transformers

from engine.api import Engine
from engine.config import EngineConfig
from engine.frontend.reply import MIN_WAKE_SECONDS
from engine.scheduling.request import Finish, Output, Request
from engine.specs.model import read_spec
from tests.serving import Running, running
from tests.vision import data_url, encoded, film, picture

Json = dict[str, Any]
CHAT = "/v1/chat/completions"
CONTEXT = 16_384
FRAME_RATE = 25
SHOWN_TOKENS = 12
GEMMA_TURN_END, GEMMA_OPENING = "<turn|>\n", "<|turn>model\n"
"""After calls with words beside them, Gemma 4's template opens no turn for the reply. The server does."""

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "wait": {"type": "number"}}, "required": ["at"]}
ROUTE = {"city": {"type": "string", "description": "Where <it> ends"}, "days": {"type": "integer"}}
ROUTE |= {"fast": {"type": "boolean"}, "stops": {"type": "array", "items": STOP}, "zip": {"type": "string"}}
FUNCTIONS = [
    {"name": "drive", "description": "Plans a trip", "parameters": {"type": "object", "properties": ROUTE}},
    {"name": "look", "description": "Takes a picture", "parameters": {"type": "object", "properties": {}}},
]
TRIP = {"city": 'Zürich, "HB"\n東口', "days": 3, "fast": True, "stops": [{"at": "A1", "wait": 0.5}], "zip": "007"}
CALLS = [
    {"id": "123456789", "type": "function", "function": {"name": "drive", "arguments": TRIP}},
    {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {}}},
]
TOOLS = {"tools": [{"type": "function", "function": function} for function in FUNCTIONS]}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
THOUGHT = "It is far.\n\nSo: by car."


def says(role: str, *parts: str | Json, **fields: Any) -> Json:
    if all(isinstance(part, str) for part in parts):
        return {"role": role, "content": "".join(map(str, parts)), **fields}
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


RULE, QUESTION = says("system", "Be brief."), says("user", " How do I get to Zürich? 🚗\n")
TURNS = {
    "an answer": says("assistant", "By car."),
    "a thought and an answer": says("assistant", "By car.", reasoning_content=THOUGHT),
    "a call": says("assistant", tool_calls=CALLS[:1]),
    "two calls": says("assistant", tool_calls=CALLS),
    "words and calls": says("assistant", "Let me see.", tool_calls=CALLS),
    "a thought and calls": says("assistant", tool_calls=CALLS, reasoning_content=THOUGHT),
}


def image(width: int, height: int) -> Json:
    return {"type": "image", "image": picture(width, height)}


def video(frames: int) -> Json:
    return {"type": "video", "video": [picture(160, 90)] * frames}


def chat(*messages: Json) -> Json:
    return {"messages": list(messages)}


def parts_of(body: Json) -> list[Json]:
    return [part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]]


def conversations() -> Iterator[tuple[str, Json]]:
    """In transformers' form."""
    answer, again = TURNS["an answer"], says("user", "And back?")
    results = [says("tool", '{"km": 12}', tool_call_id="123456789"), says("tool", "A road", tool_call_id="abcdefghi")]
    yield "a question", chat(QUESTION)
    yield "several turns", chat(RULE, QUESTION, answer, again)
    yield "thinking on", chat(RULE, QUESTION) | THINKING
    yield "thinking off", chat(QUESTION) | {"chat_template_kwargs": {"enable_thinking": False}}
    yield "a past thought", chat(QUESTION, TURNS["a thought and an answer"], again) | THINKING
    yield "tools", chat(QUESTION) | TOOLS
    yield "tools and a rule", chat(RULE, QUESTION) | TOOLS | THINKING
    yield "a result", chat(QUESTION, TURNS["a call"], results[0]) | TOOLS
    yield "results after words", chat(QUESTION, TURNS["words and calls"], *results) | TOOLS
    yield "results after a thought", chat(QUESTION, TURNS["a thought and calls"], *results) | TOOLS | THINKING
    yield "a turn after results", chat(QUESTION, TURNS["two calls"], *results, answer, again) | TOOLS
    yield "a picture", chat(says("user", image(640, 480), "What is this?"))
    yield "a picture last", chat(RULE, says("user", "What is this? ", image(1920, 1080)))
    yield "two pictures", chat(says("user", "Is ", image(37, 51), " like ", image(900, 70), "?"))
    yield "a picture in each turn", chat(says("user", image(333, 777)), answer, says("user", image(64, 64), "Now?"))
    yield "a picture and tools", chat(says("user", image(640, 480), "Go there.")) | TOOLS | THINKING
    yield "a video", chat(says("user", video(100), "What happens?"))
    yield "a video and a picture", chat(says("user", video(113), "Is this in it?", image(64, 64)))


def for_openai(message: Json) -> Json:
    def part(given: Json) -> Json:
        if given["type"] == "text":
            return given
        kind = f"{given['type']}_url"
        data = encoded(given["image"]) if "image" in given else film(given["video"], FRAME_RATE)
        return {"type": kind, kind: {"url": data_url(data)}}

    content = message["content"]
    return message | {"content": content if isinstance(content, str) else [part(each) for each in content]}


class Reference:
    def __init__(self, folder: str) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def apply(self, body: Json, **options: Any) -> Any:
        messages = [self._message(message) for message in body["messages"]]
        variables = body.get("chat_template_kwargs", {})
        return self.processor.apply_chat_template(messages, tools=body.get("tools"), **variables, **options)

    def tokens(self, body: Json) -> list[int]:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if lengths := [len(part["video"]) for part in parts_of(body) if "video" in part]:
            films = [{"total_num_frames": each, "fps": FRAME_RATE, "duration": each / FRAME_RATE} for each in lengths]
            options["processor_kwargs"] = {"video_metadata": films, "do_sample_frames": True}
        inputs = self.apply(body, **options)
        tokens = inputs["input_ids"][0].tolist()
        if self.tokenizer.decode(tokens).endswith(GEMMA_TURN_END):
            tokens += self.tokenizer.encode(GEMMA_OPENING, add_special_tokens=False)
        return tokens

    def reply(self, body: Json, turn: Json) -> str | None:
        """What the template writes for this turn, if that goes on from its prompt."""
        prompt = self.apply(body, add_generation_prompt=True, tokenize=False)
        whole = self.apply(body | {"messages": [*body["messages"], turn]}, tokenize=False)
        return whole.removeprefix(prompt) if whole.startswith(prompt) else None

    def _message(self, message: Json) -> Json:
        """Mistral's templates take a thought as a part of the content."""
        if "reasoning_content" not in message or "['thinking']" not in self.processor.chat_template:
            return message
        fields = dict(message)
        thought = {"type": "thinking", "thinking": fields.pop("reasoning_content")}
        return fields | says(message["role"], thought, message["content"])


class Parrot:
    """Takes the place of the engine thread. It says `words` up to an end token, for as long as a grammar lets it."""

    failure = busy_since = None

    def __init__(self, config: EngineConfig) -> None:
        self.spec, self.prompt, self.words = read_spec(config.model_path), [], []
        self.abort = self.shutdown = mock.Mock()

    def submit(self, request: Request) -> None:
        self.prompt = list(request.tokens)
        threading.Thread(target=self._say, args=(request,)).start()

    def _say(self, request: Request) -> None:
        for token in self.words:
            time.sleep(MIN_WAKE_SECONDS)  # so that each is streamed alone
            if grammar := request.constraint:
                if not int.from_bytes(grammar.mask(), "little") >> token & 1:
                    break
                grammar.advance(token)
            request.tokens.append(token)
            if token in request.params.stop_token_ids:
                return request.deliver(Output([token], finish=Finish("stop", token)))
            request.deliver(Output([token]))
        request.deliver(Output([], finish=Finish("length")))


def compare_prompt(served: Running, reference: Reference, body: Json) -> str:
    """How the two differ, if they do."""
    theirs = reference.tokens(body)
    response = served.http.post(CHAT, json=body | {"messages": [for_openai(each) for each in body["messages"]]})
    if response.is_error:
        return response.text
    if (ours := served.engine.core.prompt) == theirs:
        return ""
    at = next(index for index, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
    here, there = (reference.tokenizer.convert_ids_to_tokens(ids[at:][:SHOWN_TOKENS]) for ids in (ours, theirs))
    return f"from token {at}, the server has {here} of {len(ours)}, and transformers {there} of {len(theirs)}"


def compare_turn(served: Running, body: Json, turn: Json) -> str:
    if body.get("stream"):
        choices = [event["choices"][0] for event in served.events(CHAT, body)]
        pieces = [choice["delta"] for choice in choices]
    else:
        choices = served.http.post(CHAT, json=body).raise_for_status().json()["choices"]
        pieces = [choices[0]["message"]]
    read: Json = {key: "".join(piece.get(key) or "" for piece in pieces) for key in ("content", "reasoning_content")}
    calls = [call["function"] for piece in pieces for call in piece.get("tool_calls", [])]
    read["calls"] = [call | {"arguments": json.loads(call["arguments"])} for call in calls]
    read["finish"] = choices[-1]["finish_reason"]
    written = {"content": turn["content"], "reasoning_content": turn.get("reasoning_content", "")}
    written["calls"] = [call["function"] for call in turn.get("tool_calls", [])]
    written["finish"] = "tool_calls" if written["calls"] else "stop"
    return "; ".join(f"{key} is {read[key]!r}, not {written[key]!r}" for key in read if read[key] != written[key])


def check_prompts(served: Running, reference: Reference) -> Iterator[tuple[str, str | None]]:
    """Each name with its difference, or with None where there is nothing to compare with."""
    intake = served.engine.intake
    kinds = (
        {"text", *intake.placer.ids} if intake.placer and reference.processor is not reference.tokenizer else {"text"}
    )
    shows_tools = FUNCTIONS[0]["description"] in reference.apply({"messages": [QUESTION]} | TOOLS, tokenize=False)
    for name, body in conversations():
        comparable = kinds >= {part["type"] for part in parts_of(body)} and (shows_tools or "tools" not in body)
        yield name, compare_prompt(served, reference, body) if comparable else None


def check_turns(served: Running, reference: Reference) -> Iterator[tuple[str, str | None]]:
    for name, turn in TURNS.items():
        thinks, calls = "reasoning_content" in turn, "tool_calls" in turn
        body = {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": thinks}} | TOOLS
        text = reference.reply(body, turn)
        if text is None or (thinks and THOUGHT not in text) or (calls and TRIP["zip"] not in text):
            yield f"reading {name}", None
            continue
        served.engine.core.words = reference.tokenizer.encode(text, add_special_tokens=False)
        yield f"reading {name}", compare_turn(served, body, turn)
        yield f"reading {name}, streamed", compare_turn(served, body | {"stream": True}, turn)
        if calls and not turn["content"]:
            yield f"reading {name}, enforced", compare_turn(served, body | {"tool_choice": "required"}, turn)


def check(folder: str) -> dict[str, str | None]:
    reference = Reference(folder)
    with mock.patch("engine.api.Core", Parrot):
        engine = Engine(EngineConfig(folder, context_length=CONTEXT, max_total_tokens=CONTEXT))
    with running(engine) as served:
        return dict([*check_prompts(served, reference), *check_turns(served, reference)])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    differences = check(sys.argv[1])
    for name, difference in differences.items():
        print(f"{name}: {'not compared' if difference is None else difference or 'same'}")
    sys.exit(any(differences.values()))
