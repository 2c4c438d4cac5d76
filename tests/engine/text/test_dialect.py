import json
import re
from types import SimpleNamespace

import pytest

from engine.specs.files import CheckpointFiles
from engine.text import reasoning, tools
from engine.text.dialect import Dialect
from engine.text.history import text
from engine.text.template import ChatTemplate, load_template
from tests import templates
from tests.templates import refusing, template

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


def says(role, words, **fields):
    return {"role": role, "content": text(words), **fields}


def calls(*places, ids=True):
    functions = [{"name": "look", "arguments": {"at": place}} for place in places]
    made = [{"id": each["arguments"]["at"] if ids else "", "function": each} for each in functions]
    return says("assistant", "", tool_calls=made)


def dialect(source, parser="auto"):
    return Dialect(ChatTemplate(source, {}), parser)


def render(source, messages, offered=TOOLS):
    return dialect(source).render(messages, offered, True, {})


FAMILIES = ["QWEN", "QWEN_CODER", "GEMMA4", "LLAMA3", "MISTRAL", "MISTRAL_NAMED"]
QUESTION = says("user", "Well?")
TWO_CALLS = [QUESTION, calls("sky", "sea"), says("tool", "wet", tool_call_id="sea"), says("tool", "blue")]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_format_is_what_the_template_writes_not_what_it_mentions(family):
    decoys = "{# [TOOL_CALLS] <tool_call> <function= <|tool_call> ipython #}"
    assert dialect(decoys + getattr(templates, family)).form is getattr(tools, family)


def test_an_unknown_format_is_not_taken_for_another():
    assert dialect(templates.UNKNOWN).form is None
    assert dialect(templates.UNKNOWN, "hermes").form is tools.QWEN
    assert dialect(templates.MISTRAL_NAMED, "mistral").form is tools.MISTRAL_NAMED


@pytest.mark.parametrize("family", [*FAMILIES, "UNKNOWN"])
def test_an_ordinary_conversation_is_left_as_it_is(family):
    source = getattr(templates, family)
    messages = [says("system", "Be brief"), QUESTION, calls("123456789"), says("tool", "Ok", tool_call_id="123456789")]
    assert render(source, messages) == ChatTemplate(source, {}).render(messages, TOOLS)


@pytest.mark.parametrize("family", [*FAMILIES, "UNKNOWN"])
def test_what_agents_send_is_all_shown(family):
    opening = [says("system", "First rule"), says("system", "Second rule"), says("user", "A remark")]
    prompt = render(getattr(templates, family), [*opening, *TWO_CALLS, says("system", "Reminder"), says("user", "Go")])
    for words in ("First rule", "Second rule", "A remark", "Well?", "sky", "sea", "wet", "blue", "Reminder", "Go"):
        assert prompt.count(words) == 1, words


def test_tools_are_shown_where_the_template_writes_calls_but_lists_none():
    prompt = render(
        template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", ""), TWO_CALLS
    )
    assert '{"name": "look", "parameters": {}}' in prompt
    assert "[TOOL_CALLS]NAME[ARGS]" in prompt and "<tool>wet" in prompt


@pytest.mark.parametrize(
    "source",
    [templates.LLAMA3, templates.LLAMA3.replace("in m.tool_calls", "in m.tool_calls[:1]").replace("> 1", "> 9")],
    ids=["refuses", "drops"],
)
def test_a_template_that_takes_one_call_gets_each_before_its_result(source):
    prompt = render(source, TWO_CALLS)
    places = [prompt.index(words) for words in ("sea", "wet", "sky", "blue")]
    assert places == sorted(places)


@pytest.mark.parametrize("source", [templates.QWEN, template("", "")], ids=["by the template", "as text"])
@pytest.mark.parametrize("results", [2, 1])
def test_calls_are_shown_in_the_order_of_their_results(source, results):
    prompt = render(source, TWO_CALLS[: 2 + results])
    assert re.findall("sky|sea|wet|blue", prompt) == ["sea", "sky", "wet", "blue"][: 2 + results]


def test_a_turn_is_opened_where_the_template_closes_one_and_opens_none():
    source = (
        "{% for m in messages %}{% if m.role == 'tool' %}={{ m.content }}{{ loop.previtem.content }}"
        "{{ '<end>' if loop.previtem.content }}{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<turn {{ m.role }}>{% endif %}"
        f"{{% for c in m.tool_calls or [] %}}{templates.QWEN_CALL}{{% else %}}{{{{ m.content }}}}<end>{{% endfor %}}"
        "{% endif %}{% endfor %}{{ '<turn assistant>' if messages[-1].role == 'user' }}"
    )
    plain = [calls("sky"), says("tool", "blue")]
    wordy = [calls("sky") | {"content": text("So.")}, says("tool", "blue")]
    assert render(source, [QUESTION, *plain], []).endswith("=blue")
    assert render(source, [QUESTION, *wordy], []).endswith("=blueSo.<end><turn assistant>")
    assert "So.<end><turn assistant><tool_call>" in render(source, [QUESTION, *wordy, *plain], [])


@pytest.mark.parametrize(
    ("properties", "is_spelled_out"),
    [
        ({"title": {"type": "string"}}, False),
        ({"description": {"type": "string"}}, True),
        ({"at": {"anyOf": [{"type": "string"}, {"type": "null"}]}}, True),
        ({"stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}}}, True),
    ],
    ids=str,
)
def test_a_schema_that_the_template_would_drop_joins_the_description(properties, is_spelled_out):
    listing = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
    offered = [{"function": {"name": "look", "description": "Looks", "parameters": {"properties": properties}}}]
    prompt = render(template(templates.QWEN_CALL, listing), [QUESTION], offered)
    assert prompt.startswith("look: Looks") and (json.dumps(properties) in prompt) == is_spelled_out
    assert render(templates.QWEN, [QUESTION], offered).count(json.dumps(properties)) == 1


def test_a_greeting_and_an_empty_reply_reach_a_template_that_takes_neither():
    rules = refusing("m.role != ('user', 'assistant')[loop.index0 % 2] or (m.role == 'assistant' and not m.content)")
    messages = [says("assistant", "Hi"), QUESTION, says("assistant", ""), says("user", "Go")]
    assert (
        render(template("", "", rules), messages, [])
        == "<user><end><assistant>Hi<end><user>Well?\n\nGo<end><assistant>"
    )
    assert render(templates.QWEN, messages, []) == ChatTemplate(templates.QWEN, {}).render(messages)


def test_results_without_ids_find_their_calls():
    source = templates.QWEN.replace("{{ m.content }}", "{{ m.content }}@{{ m.tool_call_id }}")
    source = source.replace("</tool_call>", "</tool_call>#{{ c.id }}")
    prompt = render(source, [QUESTION, calls("sky", "sea", ids=False), says("tool", "blue"), says("tool", "wet")])
    assert all(words in prompt for words in ("#call_1_0", "blue@call_1_0", "#call_1_1", "wet@call_1_1"))


def test_tools_reach_a_template_with_no_system_role():
    source = template("", "", refusing("m.role != ('user', 'assistant')[loop.index0 % 2]"))
    prompt = render(source, [says("system", "Be brief"), QUESTION])
    assert prompt.startswith("<user>Be brief\n\nThese functions") and prompt.endswith("Well?<end><assistant>")


@pytest.mark.parametrize(("roles", "shown_by"), [("('user',)", "<user>"), ("('user', 'tool')", "<tool>Seen")])
def test_a_picture_from_a_tool_is_shown(roles, shown_by):
    parts = f"{{% for p in m.content %}}{{{{ p.text or ('<picture>' if m.role in {roles}) }}}}{{% endfor %}}"
    result = {"role": "tool", "content": [*text("Seen"), {"type": "image"}]}
    prompt = render(templates.QWEN.replace("{{ m.content }}", parts), [QUESTION, calls("sky"), result])
    assert f"{shown_by}<picture>" in prompt


_PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "turn"),
    [
        (templates.MISTRAL_NAMED.replace("{{ m.content }}", _PARTS), "<assistant>[THINK]Hmm[/THINK]Yes<end>"),
        (templates.THINKING, "<think>Hmm</think><assistant>Yes<end>"),
        (templates.QWEN, "<end><assistant>Yes<end>"),
    ],
    ids=["as a part", "as a field", "not at all"],
)
def test_a_past_thought_is_given_as_the_template_takes_it(source, turn):
    assert turn in render(source, [QUESTION, says("assistant", "Yes", reasoning_content="Hmm"), QUESTION])


@pytest.mark.parametrize("layout", ["list", "object", "folder"])
def test_a_template_named_for_tools_is_found(tmp_path, layout):
    named = {"default": "plain", "tool_use": "for tools"}
    config = {"chat_template": [{"name": name, "template": source} for name, source in named.items()]}
    if layout == "object":
        config = {"chat_template": named}
    if layout == "folder":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("for tools")
        (tmp_path / "chat_template.jinja").write_text("plain")
    (tmp_path / "given.json").write_text(json.dumps(config))
    tokenizer = SimpleNamespace(files=CheckpointFiles(tmp_path), config=config, named_tokens={})
    for choice in (None, str(tmp_path / "given.json")):
        found = load_template(tokenizer, choice)
        assert (found.source, found.for_tools.source) == ("plain", "for tools")
    assert load_template(tokenizer, "chatml").for_tools is None


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (templates.THINKING, reasoning.THINK),
        ("{{ '<' ~ 'think>' }}", reasoning.THINK),
        (templates.GEMMA4, reasoning.GEMMA4),
        ("Think between [THINK] and [/THINK].", reasoning.MISTRAL),
        ("Think between ◁think▷ and ◁/think▷.", reasoning.KIMI),
        (templates.QWEN, None),
    ],
)
def test_the_format_of_thoughts(source, form):
    assert reasoning.detect(ChatTemplate(source, {})) is form
