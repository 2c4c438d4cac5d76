"""What small models write, and what agents send back, must not strand a conversation."""

import json
import logging
import shutil

import openai
import pytest

from tests import templates
from tests.engine.server.test_openai import HELLO, WEATHER, chat
from tests.serving import saying, start_chatter
from tests.templates import prompts_of, serving_template
from tests.vision import data_url, film, picture

BEEP = {"type": "function", "function": {"name": "beep"}}
NOTE = {
    "type": "function",
    "function": {
        "name": "note",
        "parameters": {"properties": {"text": {"type": "string"}, "times": {"type": "integer"}}},
    },
}
YES = {"const": {"ok": True}}


def called(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def past_turn(*arguments):
    made = [{"id": f"id{i}", "function": {"name": "note", "arguments": each}} for i, each in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in made]
    return [*HELLO, {"role": "assistant", "tool_calls": made}, *results]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("QWEN", "<tool_call><function=note><parameter=text>7</parameter><parameter=times>7</parameter></function>"),
        ("QWEN_CODER", "<function=note>\n<parameter=text>\n7\n</parameter>\n<parameter=times>7</parameter></function>"),
        ("GEMMA4", '<|channel>thought\nHmm<channel|><|tool_call>call:note{text:<|"|>7<|"|>,times:7}<tool_call|>'),
        ("LLAMA3", '{"name": "note", "parameters": {"text": "7", "times": 7}}'),
        ("MISTRAL_NAMED", '[TOOL_CALLS]note[ARGS]{"text": "7", "times": 7}'),
    ],
    ids=lambda value: value[:13],
)
def test_each_family_is_read_enforced_and_sent_back(chatter, tmp_path, family, text):
    with serving_template(chatter, tmp_path, getattr(templates, family)) as server:
        with saying(chatter, text):
            whole = chat(server, tools=[NOTE]).choices[0]
            deltas = [chunk.choices[0].delta for chunk in chat(server, tools=[NOTE], stream=True)]
        assert (called(whole), whole.message.content) == ([("note", {"text": "7", "times": 7})], None)
        assert [call.function.name for delta in deltas for call in delta.tool_calls or ()] == ["note"]
        assert not any(delta.content for delta in deltas)

        forced = chat(server, past_turn("{}", "{}"), tools=[NOTE, WEATHER], tool_choice=WEATHER).choices[0]
        assert called(forced) in ([("get_weather", {"city": city})] for city in ("Oslo", "Paris"))


def test_an_unknown_format_is_announced_and_can_still_be_forced(chatter, tmp_path, caplog):
    text = '<tool_call>{"name": "beep", "arguments": {}}</tool_call>'
    with caplog.at_level(logging.WARNING), serving_template(chatter, tmp_path, templates.UNKNOWN) as server:
        assert "unknown format for tool calls" in caplog.text and "--tool-call-parser" in caplog.text
        with saying(chatter, text):
            assert chat(server, tools=[BEEP]).choices[0].message.content == text
        assert called(chat(server, tools=[BEEP], tool_choice=BEEP).choices[0]) == [("beep", {})]


def test_the_template_named_for_tools_words_a_chat_that_has_some(chatter, tmp_path):
    named = {"default": "Plain {{ messages[0].content }}", "tool_use": "Use {{ tools[0].function.name }}"}
    source = json.dumps({"chat_template": [{"name": name, "template": each} for name, each in named.items()]})
    with serving_template(chatter, tmp_path, source, "named.json") as server, prompts_of(chatter) as prompts:
        chat(server, max_tokens=1)
        chat(server, tools=[BEEP], max_tokens=1)
    assert prompts == ["Plain Hello", "Use beep"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"times": 2, "text": "Buy mi', {"times": 2, "text": "Buy mi"}),
        ('{"times": 2, "te', {"times": 2}),
        ("", {}),
        ("null", {}),
        (json.dumps('{"times": 2}'), {"times": 2}),
        ("[1]", {"input": [1]}),
        ("{text: milk}", {"input": "{text: milk}"}),
    ],
)
def test_past_arguments_that_are_no_object(server, arguments, shown):
    with prompts_of(server.engine) as prompts:
        chat(server, past_turn(arguments), max_tokens=1)
    assert json.dumps({"name": "note", "arguments": shown}) in prompts[0]


def test_tools_beside_a_format_give_a_call_or_an_answer(server):
    settings = {"tools": [BEEP], "parallel_tool_calls": False}
    settings["response_format"] = {"type": "json_schema", "json_schema": {"name": "yes", "schema": YES}}
    answer, call = (
        chat(server, logit_bias={server.engine.tokenizer.token_id(first): 100}, **settings).choices[0] for first in "{<"
    )
    assert (json.loads(answer.message.content), called(answer)) == ({"ok": True}, [])
    assert (call.finish_reason, called(call)) == ("tool_calls", [("beep", {})])
    assert called(chat(server, tool_choice="required", **settings).choices[0]) == [("beep", {})]


def test_allowed_tools(server):
    def choose(mode, *tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return chat(server, tools=[WEATHER, BEEP], tool_choice=choice, parallel_tool_calls=False).choices[0]

    assert called(choose("required", BEEP)) == [("beep", {})]
    with saying(server.engine, '<tool_call>{"name": "beep"}</tool_call>'), prompts_of(server.engine) as prompts:
        assert (called(choose("auto", BEEP)), called(choose("auto", WEATHER))) == ([("beep", {})], [])
    assert "beep" in prompts[0] and "beep" not in prompts[1]
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        choose("auto", NOTE)


@pytest.mark.parametrize(("thinking", "opening"), [(True, ""), (False, "\n\n<think>")])
def test_stops_apply_to_the_answer(chatter, tmp_path, thinking, opening):
    settings = {"stop": ["\n\n"], "extra_body": {"chat_template_kwargs": {"enable_thinking": thinking}}}
    words = f"{opening}One.\n\nTwo.</think>\n\nYes.\n\nMore."
    with serving_template(chatter, tmp_path, templates.THINKING) as server, saying(chatter, words):
        choice = chat(server, **settings).choices[0]
        assert (choice.message.reasoning_content, choice.message.content) == ("One.\n\nTwo.", "Yes.")
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True, **settings)) == "Yes."
        )


def test_a_call_that_ends_an_unclosed_thought_is_made(chatter, tmp_path):
    settings = {"tools": [BEEP], "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    words = 'Hmm.\n<tool_call>{"name": "beep"}</tool_call>'
    with serving_template(chatter, tmp_path, templates.THINKING) as server, saying(chatter, words):
        choice = chat(server, **settings).choices[0]
        assert (called(choice), choice.finish_reason) == ([("beep", {})], "tool_calls")
    settings["extra_body"]["stop_token_ids"] = [chatter.tokenizer.token_id("<filename>")]
    with serving_template(chatter, tmp_path, templates.THINKING) as server, saying(chatter, f"{words}<filename>No."):
        assert called(chat(server, **settings).choices[0]) == []


def test_only_the_formats_own_special_tokens_are_read(chatter_folder, tmp_path):
    folder = shutil.copytree(chatter_folder, tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        vocabulary = (folder / name).read_text()
        (folder / name).write_text(vocabulary.replace("<reponame>", "<think>").replace("<file_sep>", "</think>"))
    with (
        start_chatter(str(folder)) as engine,
        serving_template(engine, tmp_path, templates.THINKING) as server,
        saying(engine, "<think>Hmm</think>A<filename>B"),
    ):
        skipped, kept = (chat(server, extra_body={"skip_special_tokens": each}) for each in (True, False))
    assert (skipped.choices[0].message.reasoning_content, skipped.choices[0].message.content) == ("Hmm", "AB")
    assert kept.choices[0].message.content == "A<filename>B"


def test_a_format_may_follow_words_but_cannot_finish_a_value(server):
    def continued(words):
        fields = {"continue_final_message": True, "response_format": {"type": "json_object", "schema": YES}}
        return chat(server, [*HELLO, {"role": "assistant", "content": words}], max_tokens=30, extra_body=fields)

    assert json.loads(continued("Scores are in [0, 1). JSON: ").choices[0].message.content) == {"ok": True}
    for begun in ('{"ok":', '```json\n{"a": "}", "b', "["):
        with pytest.raises(openai.BadRequestError, match="whole value"):
            continued(begun)


def test_a_message_whose_end_the_template_drops_cannot_be_continued(chatter, tmp_path):
    source = templates.QWEN.replace("{{ m.content }}", "{{ m.content.split('<think>')[0] }}")
    begun = [*HELLO, {"role": "assistant", "content": "<think>Let me"}]
    with serving_template(chatter, tmp_path, source) as server, pytest.raises(openai.BadRequestError, match="drops"):
        chat(server, begun, extra_body={"continue_final_message": True})


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": YES}},
        {"response_format": {"type": "json_schema", "schema": YES}},
        {"response_format": {"type": "json_schema", "json_schema": YES}},
        {"response_format": {"type": "json_object", "json_schema": {"name": "yes", "schema": YES}}},
        {"grammar": r'root ::= "{\"ok\": true}"'},
    ],
    ids=str,
)
def test_other_servers_spellings_of_a_format_are_enforced(server, fields):
    assert json.loads(chat(server, max_tokens=30, extra_body=fields).choices[0].message.content) == {"ok": True}
    completion = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 30, **fields}).json()
    assert json.loads(completion["choices"][0]["text"]) == {"ok": True}


@pytest.mark.parametrize(("words", "limit"), [(2100, None), (40_000, None), (1500, 1000)])
def test_a_chat_that_is_too_long_is_refused_in_openais_words(server, words, limit):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens") as raised:
        chat(server, [{"role": "user", "content": "word " * words}], max_tokens=limit)
    assert raised.value.body["code"] == 400


def test_a_top_p_of_zero_is_greedy(server):
    greedy = chat(server, temperature=0, max_tokens=6).choices[0].message.content
    assert chat(server, top_p=0, temperature=2, max_tokens=6).choices[0].message.content == greedy


@pytest.mark.parametrize(
    ("kind", "settings", "side", "frames"),
    [
        ("image", {}, 112, 1),
        ("image", {"min_pixels": 784, "max_pixels": 56 * 56}, 56, 1),
        ("image", {"min_pixels": 224 * 224}, 224, 1),
        ("video", {"max_pixels": 56 * 56}, 56, 8),
        ("video", {"fps": 4}, 112, 16),
        ("video", {"fps": 4, "max_frames": 6}, 112, 6),
        ("video", {"num_frames": 2}, 112, 2),
    ],
    ids=str,
)
def test_a_processors_limits_are_honoured(seeing_server, kind, settings, side, frames):
    source = picture(112, 112) if kind == "image" else film([picture(112, 112)] * 20, rate=5)
    asked = [{"role": "user", "content": [{"type": f"{kind}_url", f"{kind}_url": data_url(source)}]}]
    [seen] = chat(seeing_server, asked, max_tokens=1, extra_body={"mm_processor_kwargs": settings}).media
    assert (seen["seen_size"]["width"], seen["frames"]) == (side, frames)


def test_a_processors_other_settings_are_refused_by_name(server):
    with pytest.raises(openai.BadRequestError, match=r"mm_processor_kwargs\.do_rescale"):
        chat(server, extra_body={"mm_processor_kwargs": {"do_rescale": False}})
