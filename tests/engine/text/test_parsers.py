import json

import pytest

from engine.text import reasoning
from engine.text.reasoning import THINK, ReasoningSplitter, Thought
from engine.text.tools import FORMATS, GEMMA4, LLAMA3, MISTRAL, QWEN, QWEN_CODER, ToolParser

TRICKY = {"text": 'a "}" and </tool_call> é \\', "deep": {"list": [1, {}]}}
FUNCTIONS = {"say": {"properties": {"text": {"type": "string"}}}, "beep": {}}
ARGUMENTS = json.dumps(TRICKY)
BOTH = [("say", TRICKY), ("beep", {})]
SAY, BEEP = f'{{"name": "say", "arguments": {ARGUMENTS}}}', '{"name": "beep", "arguments": {}}'
ELEMENT_SAY = "<function=say>\n<parameter=text>\nHi\n</parameter>\n</function>"
HI = [("say", {"text": "Hi"})]
LLAMA_SAY = SAY.replace("arguments", "parameters")


def cuts(text):
    """Whole, by characters, and in two at every place."""
    return [[text], list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


def push_all(reader, pieces):
    return [reader.push(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (QWEN, f"So <b>.<tool_call>\n{SAY}\n</tool_call>\n<tool_call>\n{BEEP}\n</tool_call>\n", "So <b>.", BOTH),
        (QWEN, f"<tool_call>{SAY}</tool_call> And <tool_call>{BEEP}</tool_call> done", "And done", BOTH),
        (
            QWEN,
            f'<tool_call>{SAY}</tool_call><tool_call>{{"name": "be',
            '</tool_call><tool_call>{"name": "be',
            BOTH[:1],
        ),
        (QWEN, '<tool_call>{"name": "beep", "arguments": "{}"}', "", BOTH[1:]),
        (QWEN, f"<tool_call>{{oops}}</tool_call><tool_call>{BEEP}", "<tool_call>{oops}</tool_call>", BOTH[1:]),
        (QWEN, f"<tool_call>{{</tool_call><tool_call>{BEEP}", "<tool_call>{</tool_call>", BOTH[1:]),
        (QWEN, '<tool_call>{"name": "unknown"}</tool_call>', None, []),
        (QWEN, "A <tool_call> tag, and <tool", None, []),
        (QWEN, BEEP, None, []),
        (QWEN, f"<tool_call>\n{BEEP}\n</tool_", "", BOTH[1:]),
        (LLAMA3, f'<|python_tag|>{LLAMA_SAY}; {{"name": "beep", "parameters": {{}}}}', "", BOTH),
        (LLAMA3, ' {"answer": 42} is all', None, []),
        (LLAMA3, f"[1] Like {BEEP}", None, []),
        (MISTRAL, f"Well[TOOL_CALLS] [{SAY}, {BEEP}]", "Well", BOTH),
        (MISTRAL, f"[TOOL_CALLS]say[ARGS]{ARGUMENTS}[TOOL_CALLS]beep[CALL_ID]abc123XYZ[ARGS]{{}}", "", BOTH),
        (MISTRAL, "[TOOL_CALLS] is a token", None, []),
        (QWEN, "<tool_call><function=say><parameter=text>Hi</parameter></function></tool_call>", "", HI),
        (QWEN_CODER, f"So.\n{ELEMENT_SAY}\n</tool_call>", "So.", HI),
        (QWEN, f"So.\n\nNow:\n\n<tool_call>\n{BEEP}\n</tool_call>", "So.\n\nNow:", BOTH[1:]),
        (QWEN, f"Now:\n<tool_call>\n{BEEP}\n</tool_call>\nDone\n", "Now:\nDone", BOTH[1:]),
        (QWEN, "No call.\n\n", None, []),
        (QWEN_CODER, f"<tool_call>\n{BEEP}\n</tool_call>", "", BOTH[1:]),
        (QWEN_CODER, "<tool_call><function=say>\n<parameter=text>\nHi\n</function>\n</tool_call>", "", HI),
        (QWEN_CODER, f"<tool_call>{ELEMENT_SAY.replace('</function>', '')}</tool_call>", "", HI),
        (QWEN_CODER, f"<tool_call>{ELEMENT_SAY[:-5]}", None, []),
        (QWEN_CODER, f"<tool_call>{ELEMENT_SAY.replace('say', 'other')}</tool_call>", None, []),
        (QWEN_CODER, '<function=say>{"text": "Hi"}</function></tool_call>', None, []),
        (GEMMA4, '<|tool_call>call:say{ text : <|"|>Hi<|"|> }<tool_call|>', "", HI),
        (GEMMA4, '<|tool_call>call:say{"text": "Hi"}<tool_call|>', "", HI),
        (GEMMA4, "<|tool_call>call:say{a:None,b:[1e3,-2]}", "", [("say", {"a": None, "b": [1000, -2]})]),
        (
            GEMMA4,
            "<|tool_call>call:say{first name:1,at:{ a/b :true,page[size]:[1,-2],c:None}}",
            "",
            [("say", {"first name": 1, "at": {"a/b": True, "page[size]": [1, -2], "c": None}})],
        ),
        (GEMMA4, '<|tool_call>call:say{text:<|"|>Hi}<tool_call|>', None, []),
        (GEMMA4, "<|tool_call>call:say{text:Hi}<tool_call|>", None, []),
        (GEMMA4, "<|tool_call>call:say{text:10:30}<tool_call|>", None, []),
        (GEMMA4, "<|tool_call>call:say{w:1 h:2}<tool_call|>", None, []),
        (MISTRAL, "[TOOL_CALLS]beep[ARGS]{}}", "}", BOTH[1:]),
        (MISTRAL, '[TOOL_CALLS]say[ARGS]"text": "Hi"}', None, []),
    ],
)
def test_tool_calls_however_the_text_is_cut(form, text, content, calls):
    for pieces in cuts(text):
        results = push_all(ToolParser(form, FUNCTIONS), pieces)
        assert "".join(piece for piece, _ in results) == (text if content is None else content), pieces
        assert [(call.name, json.loads(call.arguments)) for _, found in results for call in found] == calls, pieces


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_each_format_reads_what_it_writes(form):
    arguments = TRICKY | {"text": TRICKY["text"] + " </function>, a: True\n\n", "odd key": [True, "None", None]}
    written = [{"name": "say", "arguments": arguments}, {"name": "beep", "arguments": {}}]
    for pieces in cuts(form.write(written)):
        results = push_all(ToolParser(form, FUNCTIONS), pieces)
        assert "".join(piece for piece, _ in results) == "", pieces
        assert [json.loads(call.arguments) for _, found in results for call in found] == [arguments, {}], pieces


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "True", "True"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "False", False),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        ({"anyOf": [{"type": "integer", "maximum": 5}, {"type": "string"}]}, "62", "62"),
        ({"anyOf": [{"type": "integer", "maximum": 5}, {"type": "string"}]}, "5", 5),
        ({"anyOf": [{"const": 1}, {"type": "string"}]}, "2", "2"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["a"], "nullable": True}, "null", None),
        ({"allOf": [{"type": "string"}, {"minLength": 1}]}, "62", "62"),
        ({"$ref": "#/$defs/alias"}, "62", "62"),
        ({"anyOf": [{"type": "integer", "multipleOf": 5}, {"type": "string"}]}, "62", "62"),
        ({"type": ["number", "string"], "minimum": 0, "exclusiveMinimum": True}, "0.5", 0.5),
        ({"type": ["STRING", "NULL"]}, "123", "123"),
        ({"type": "STRING"}, "123", "123"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/properties/it"}, "1.5", 1.5),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, value):
    arguments, named = {"properties": {"it": schema}}, {"code": {"type": "string"}, "alias": {"$ref": "#/$defs/code"}}
    for root in (arguments, {"type": "object", "anyOf": [{"properties": {}}, arguments]}):
        parser = ToolParser(QWEN_CODER, {"say": root | {"$defs": named}})
        _, [call] = parser.push(f"<function=say><parameter=it>\n{text}\n</parameter></function>")
        assert call.arguments == json.dumps({"it": value})


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"Hmm.\n<tool_call>{SAY}</tool_call>\n<tool_call>{BEEP}</tool_call>\n", BOTH),
        (f"Not <tool_call>{SAY}</tool_call> but <tool_call>{BEEP}</tool_call>", BOTH[1:]),
        (f"<tool_call>{BEEP}</tool_call> would be wrong.", []),
    ],
)
def test_the_calls_that_end_a_text(text, calls):
    found = ToolParser(QWEN, FUNCTIONS).calls_that_end(text)
    assert [(call.name, json.loads(call.arguments)) for call in found] == calls


def test_plain_text_is_not_held_back():
    for form in FORMATS:
        assert ToolParser(form, FUNCTIONS).push("Hello") == ("Hello", [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (False, "\n<think>\nIs 1 < 2?\n</think>\n\nYes </think>", ("Is 1 < 2?", "Yes </think>")),
        (True, "One.\n\nTwo.\n</think>\n\nYes\n", ("One.\n\nTwo.", "Yes\n")),
        (True, "Cut short\n", ("Cut short\n", "")),
        (True, "Hmm</think>Yes", ("Hmm", "Yes")),
        (True, "Hmm</think> Yes", ("Hmm", "Yes")),
        (True, "Hmm</think> \n\n    return 1", ("Hmm", "    return 1")),
        (True, "<think>Hmm</thi", ("Hmm</thi", "")),
        (False, " Use <think> tags", ("", " Use <think> tags")),
        (False, "<thi", ("", "<thi")),
    ],
)
def test_reasoning_however_the_text_is_cut(thinking, text, expected):
    for pieces in cuts(text):
        results = push_all(ReasoningSplitter(Thought(THINK, thinking)), pieces)
        assert tuple(map("".join, zip(*results, strict=True))) == expected, pieces


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<|channel>thought\nHmm\n<channel|>\n\nYes", "Hmm", "Yes"),
        ("<|channel>though\n<channel|>\n  Yes", "though", "  Yes"),
    ],
    ids=["labelled", "unlabelled and indented"],
)
def test_gemmas_thought_loses_its_label_and_a_cut_loses_nothing(text, thinking, answer):
    thought = Thought(reasoning.GEMMA4, False)
    for pieces in cuts(text):
        results = push_all(ReasoningSplitter(thought), pieces)
        assert tuple(map("".join, zip(*results, strict=True))) == (thinking, answer), pieces
        results = map(ReasoningSplitter(thought).cut, pieces)
        assert tuple(map("".join, zip(*results, strict=True))) == (text.removesuffix(answer), answer), pieces
