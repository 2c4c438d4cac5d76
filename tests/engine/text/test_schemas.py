"""Random walks through a grammar, a byte at a time. Wherever one ends, the result must be valid."""

import datetime
import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import tokenizers

from engine.errors import RequestError
from engine.text import tools
from engine.text.call_grammar import calls_grammar, calls_or_answer
from engine.text.grammar import Compiler, json_grammar
from engine.text.tokenizer import Tokenizer
from tests.engine.text.test_grammar import BOX, random_schema

TAGS = ["<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]"]
END = 256


class Speller:
    """A tokenizer of single bytes, with or without tokens for the families' tags."""

    def __init__(self, folder, tags):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<end>", *tags])
        backend.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.size = backend.get_vocab_size()
        self.compiler = Compiler(self.tokenizer, self.size, [END])

    def walk(self, grammar, seed, steps=1500):
        """None if it does not end. It leans towards whatever closes a value."""
        draw, tokens = random.Random(seed), []
        [matcher] = self.compiler.compile(grammar, 1)
        closers = [
            self.tokenizer.encode(each) for each in ('"', "}", "]", ",", ":", '<|"|>', "\n</parameter>", "<end>")
        ]
        wish = []
        for _ in range(steps):
            mask = int.from_bytes(matcher.mask(), "little")
            if not (wish and mask >> wish[0] & 1):
                allowed = [[token] for token in range(self.size) if mask >> token & 1]
                closing = [each for each in closers if mask >> each[0] & 1]
                wish = draw.choice(closing if closing and draw.random() < 0.3 else allowed)
            token, *wish = wish
            if token == END:
                return self.tokenizer.decode(tokens)
            tokens.append(token)
            matcher.advance(token)
        return None

    def accepts(self, grammar, text):
        [matcher] = self.compiler.compile(grammar, 1)
        for token in [*self.tokenizer.encode(text), END]:
            if not matcher.mask()[token // 8] >> token % 8 & 1:
                return False
            matcher.advance(token)
        return True


@pytest.fixture(scope="module")
def spellers(tmp_path_factory):
    return [Speller(tmp_path_factory.mktemp("speller"), tags) for tags in (TAGS, [])]


class Colour(enum.Enum):
    red = "red"
    green = "green"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    indoors: bool = True


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


PYDANTIC_TYPES = [
    dict[Literal["a", "b"], bool],
    dict[Literal["a"], dict[Colour, bool]],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Path,
    pydantic.UUID4,
    pydantic.SecretStr,
    tuple[bool, Colour],
    datetime.date | None,
]
KEY_TYPES = [dict[uuid.UUID, bool], dict[Annotated[str, pydantic.Field(max_length=2)], bool]]
ZOD_SCHEMAS = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": {"const": 1}, "required": ["a"]},
    {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    {"type": "array", "uniqueItems": False, "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
]


def holding(kind):
    return pydantic.create_model("Holder", value=(kind, ...), __config__={"extra": "forbid"})


def holding_schema(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"], "additionalProperties": False}


@pytest.mark.parametrize("kind", PYDANTIC_TYPES + KEY_TYPES, ids=str)
def test_pydantic_reads_what_its_schema_allows(spellers, kind):
    model = holding(kind)
    for seed in range(4):
        text = spellers[0].walk(json_grammar(model.model_json_schema(), "schema"), seed)
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), model.model_json_schema())


@pytest.mark.parametrize("schema", ZOD_SCHEMAS, ids=str)
def test_zod_schemas(spellers, schema):
    for seed in range(4):
        jsonschema.validate(json.loads(spellers[0].walk(json_grammar(schema, "schema"), seed)), schema)


def test_a_rewording_still_allows_every_key_and_branch(spellers):
    model = holding(tuple[PYDANTIC_TYPES[0], PYDANTIC_TYPES[2]])
    grammar = json_grammar(model.model_json_schema(), "schema")
    for value in ([{}, {"kind": "dog"}], [{"b": True}, {"kind": "cat"}], [{"a": False, "b": True}, {"kind": "cat"}]):
        assert spellers[0].accepts(grammar, json.dumps({"value": value}))


@pytest.mark.parametrize("form", tools.FORMATS, ids=lambda form: form.name)
def test_a_forced_call_is_read_back_valid(spellers, form):
    draw = random.Random(0)
    schemas = [holding(kind).model_json_schema() for kind in PYDANTIC_TYPES] + list(map(holding_schema, ZOD_SCHEMAS))
    schemas += [holding_schema(random_schema(draw)) | {"$defs": {"box": BOX}} for _ in range(12)]
    for seed, schema in enumerate(schemas):
        speller = spellers[seed % 2]
        text = speller.walk(calls_grammar({"act": schema}, form, speller.tokenizer, several=False), seed)
        content, [call] = tools.ToolParser(form.exact(), {"act": schema}).push(text, last=True)
        assert content == ""
        jsonschema.validate(json.loads(call.arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("form", tools.FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, "x\n<parameter=b>\ny"),
        ({"type": "string"}, "a\n</function>\n</tool_call>\nb"),
        ({"type": "array", "items": {"type": "string"}}, ["</parameter></function>"]),
        ({"type": "STRING"}, "123"),
    ],
    ids=str,
)
def test_a_forced_value_that_looks_like_markup_is_read_back_whole(spellers, form, schema, value):
    functions, speller = {"srv:a/b": holding_schema(schema)}, spellers[1]
    text = form.write([{"name": "srv:a/b", "arguments": {"value": value}}])
    assert speller.accepts(calls_grammar(functions, form, speller.tokenizer, several=False), text)
    assert tools.ToolParser(form.exact(), functions).calls_that_end(text) == [
        tools.ToolCall("srv:a/b", json.dumps({"value": value}))
    ]


@pytest.mark.parametrize("form", [tools.QWEN_CODER, tools.GEMMA4, tools.MISTRAL_NAMED], ids=lambda form: form.name)
def test_a_name_that_could_not_be_read_back_is_refused(spellers, form):
    with pytest.raises(RequestError, match="cannot hold the name"):
        calls_grammar({"a>{[b": {}}, form, spellers[0].tokenizer, several=False)


def test_gemma_may_write_null_as_its_template_does(spellers):
    grammar = calls_grammar({"act": holding_schema({"type": "null"})}, tools.GEMMA4, spellers[0].tokenizer, False)
    assert spellers[0].accepts(grammar, "<|tool_call>call:act{value:None}<tool_call|>")


NOTE = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$id": "urn:example:note",
    "definitions": {"digit": {"type": "integer", "maximum": 9}},
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 5000},
        "Urgent": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string", "pattern": r"^\w+/\d$"}},
        "times": {"$ref": "#/definitions/digit"},
    },
    "required": ["text"],
}


@pytest.mark.parametrize("form", tools.FORMATS, ids=lambda form: form.name)
def test_a_grammar_takes_the_familys_own_writing_and_no_wrong_value(spellers, form):
    full = {"text": 'a "b"\n<c>, {d}', "Urgent": True, "tags": ["a/1", "b/2"], "times": 2}
    answer = json_grammar({"properties": {"name": {"type": "integer"}}, "type": "object"}, "schema")

    def written(*arguments):
        return form.write([{"name": "note", "arguments": each} for each in arguments])

    for speller in spellers:
        forced = calls_grammar({"beep": {}, "note": NOTE}, form, speller.tokenizer, several=True)
        either = calls_or_answer({"note": NOTE}, form, speller.tokenizer, True, answer)
        for grammar in (forced, either):
            assert speller.accepts(grammar, written(full, {"text": ""}))
            for wrong in ({"times": 2}, full | {"times": 10}, full | {"tags": ["a"]}, full | {"Urgent": "yes"}):
                assert not speller.accepts(grammar, written(wrong))
        assert speller.accepts(either, '{"name": 1}')
        assert not speller.accepts(either, "Hello") and not speller.accepts(forced, '{"name": 1}')


@pytest.mark.parametrize("form", [tools.QWEN, tools.QWEN_CODER, tools.GEMMA4], ids=lambda form: form.name)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"not": {"const": "a"}},
        {"type": "string", "format": "colour"},
        {"type": "string", "pattern": "(?=a)"},
        {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]},
        {"$ref": "#/nowhere"},
        {"type": "object", "properties": 5},
    ],
    ids=str,
)
def test_arguments_that_cannot_be_enforced_are_refused_only_where_a_call_is_forced(spellers, form, schema):
    speller, functions = spellers[0], {"act": holding_schema(schema)}
    with pytest.raises(RequestError, match="tools"):
        speller.compiler.compile(calls_grammar(functions, form, speller.tokenizer, several=False), 1)
    either = calls_or_answer(functions, form, speller.tokenizer, False, json_grammar({"const": 1}, "schema"))
    assert speller.accepts(either, form.write([{"name": "act", "arguments": {"value": ["a", {"b": 1}]}}]))
