import json
import random
import re
import shutil

import jsonschema
import pytest

from engine.errors import RequestError
from engine.text.call_grammar import calls_grammar
from engine.text.grammar import Compiler, Grammar
from engine.text.reasoning import THINK, Thought
from engine.text.tokenizer import Tokenizer
from engine.text.tools import QWEN

LEAVES = [
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"type": "integer", "minimum": -5, "maximum": 1200},
    {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "minLength": 2, "maxLength": 9},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ["é", 'quo"te', 3, None, "🦊"]},
    {"const": {"fixed": [1, 2]}},
    {"$ref": "#/$defs/box"},
]
BOX = {"type": "array", "prefixItems": [{"enum": [0, 1]}, {"type": "boolean"}], "items": False, "minItems": 2}


def random_schema(draw, depth=2):
    kind = draw.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        return draw.choice(LEAVES)
    inner = [random_schema(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    if kind == "anyOf":
        return {"anyOf": inner}
    if kind == "array":
        return {"type": "array", "items": inner[0], "minItems": draw.randint(0, 1), "maxItems": 2}
    properties = dict(zip(["name", "größe", "a b"], inner, strict=False))
    required = [name for name in properties if draw.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


@pytest.mark.slow
def test_every_sampled_reply_that_finishes_validates(chatter):
    draw = random.Random(0)
    schemas = [random_schema(draw) | {"$defs": {"box": BOX}} for _ in range(200)]
    settings = [{"json_schema": json.dumps(schema), "sampling_seed": seed} for seed, schema in enumerate(schemas)]
    finished = 0
    for schema, result in zip(schemas, chatter.generate(["Answer"] * 200, settings), strict=True):
        if result["meta_info"]["finish_reason"]["type"] == "stop":
            jsonschema.validate(json.loads(result["text"]), schema)
            finished += 1
    assert finished >= 190


def test_grammars_share_a_batch_with_free_text(chatter):
    free = {"temperature": 0, "max_new_tokens": 12}
    ebnf = 'root ::= word (" and " word){2}\nword ::= "yes" | "no"'
    results = chatter.generate(["Say"] * 3, [free, {"regex": r"[0-9]{3}-(ab|ü)", "ignore_eos": True}, {"ebnf": ebnf}])
    assert results[0]["text"] == chatter.generate("Say", free)["text"]
    assert re.fullmatch(r"[0-9]{3}-(ab|ü)", results[1]["text"])
    assert re.fullmatch(r"(yes|no)( and (yes|no)){2}", results[2]["text"])


@pytest.mark.parametrize(
    "settings",
    [
        {"json_schema": "{"},
        {"json_schema": "[]"},
        {"json_schema": {"type": "colour"}},
        {"json_schema": {"$ref": "#/$defs/missing"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"type": "string", "x-guidance": {"lenient": True}, "not": {"const": "a"}}},
        {"json_schema": {"not": {}}},
        {"json_schema": {"const": "a" * 200_000}},
        {"json_schema": {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3700)}}},
        {"ebnf": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(9000)) + 'r9000: "a"'},
        {"regex": "a?" * 60_000},
        {"regex": "(a"},
        {"ebnf": "root ::= missing"},
        {"ebnf": "root ::= " + "(" * 5000},
        {"regex": "a", "ebnf": 'root ::= "a"'},
    ],
    ids=lambda settings: str(settings)[:60],
)
def test_what_cannot_be_enforced_is_refused(chatter, settings):
    with pytest.raises(RequestError) as raised:
        chatter.generate("Say", settings)
    assert (raised.value.status, raised.value.field) == (400, list(settings)[-1])


def test_long_grammars_and_endless_literals_are_followed(chatter):
    names = [f"name number {index}" for index in range(1000)]
    assert json.loads(chatter.generate("Say", {"json_schema": {"enum": names}})["text"]) in names
    assert set(chatter.generate("Say", {"regex": "((a{1000}){1000}){1000}", "max_new_tokens": 4})["text"]) == {"a"}


@pytest.fixture(scope="module")
def tagged(smollm, tmp_path_factory):
    """A tokenizer with Qwen3's tags, which are added tokens but not special ones."""
    folder = tmp_path_factory.mktemp("tagged")
    shutil.copyfile(f"{smollm}/tokenizer.json", folder / "tokenizer.json")
    tokenizer = Tokenizer(folder)
    tokenizer.backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer, Compiler(tokenizer, 49200, [0, 2])


def accepts(tagged, grammar, *pieces):
    tokenizer, compiler = tagged
    [matcher] = compiler.compile(grammar, 1)
    for token in [*(token for piece in pieces for token in tokenizer.encode(piece)), 2]:
        if not matcher.mask()[token // 8] >> token % 8 & 1:
            return False
        matcher.advance(token)
    return True


@pytest.mark.parametrize(
    ("thought", "accepted"),
    [
        (None, ["yes"]),
        (Thought(THINK, False), ["yes", "<think>Hmm</think>yes"]),
        (Thought(THINK, True), ["<think>Hmm</think>yes"]),
    ],
)
def test_a_grammar_waits_for_the_thought(tagged, thought, accepted):
    texts = ["yes", "<think>Hmm</think>yes", "<think>Hmm</think>no", "<think>Hmm"]
    assert [text for text in texts if accepts(tagged, Grammar("regex", "yes", "regex", thought), text)] == accepted


def test_a_blank_line_may_follow_the_thought(tagged):
    grammar = Grammar("regex", "yes", "regex", Thought(THINK, False))
    texts = ["<think>Hmm</think>\n\nyes", "<think>Hmm</think>\n\n\nyes", "<think>Hmm</think>y\n\nes", "\n\nyes"]
    assert [text for text in texts if accepts(tagged, grammar, text)] == texts[:1]


@pytest.mark.parametrize(
    ("pieces", "accepted"),
    [
        (["</", "think", ">"], False),
        (["a<", "<", "/", "th", "in", "k", ">{"], False),
        (["</", "think", "er", ">"], True),
        (["</", "think"], True),
        (["<", "think", ">"], True),
    ],
    ids=str,
)
def test_a_thought_cannot_spell_its_closing_tag_and_so_slip_out_of_the_grammar(tagged, pieces, accepted):
    grammar = Grammar("regex", "yes", "regex", Thought(THINK, True))
    assert accepts(tagged, grammar, *pieces, "</think>yes") == accepted


def test_forced_calls_use_the_models_own_tags(tagged):
    call = '<tool_call>\n{"name": "beep", "arguments": {"times": 2}}\n</tool_call>'
    parameters = {"beep": {"properties": {"times": {"$ref": "#/$defs/count"}}, "$defs": {"count": {"type": "integer"}}}}
    one, several = (calls_grammar(parameters, QWEN, tagged[0], several) for several in (False, True))
    assert accepts(tagged, one, call)
    assert accepts(tagged, several, f"{call}\n{call}")
    assert not accepts(tagged, one, f"{call}\n{call}")
    assert not accepts(tagged, one, call.replace("2", "true"))
