"""Grammars for tool calls, in each family's own format.

llguidance compiles a schema only to JSON. For the notations that are not JSON, this module walks the schema down to its
strings and leaves numbers to llguidance.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from engine.errors import RequestError
from engine.text.grammar import Grammar, check_length, json_rule
from engine.text.notations import GEMMA_BARE_KEY, GEMMA_QUOTE, Elements, Functions, GemmaObject, JsonObject, Notation
from engine.text.schema_parts import Member, alternatives, members, string_terminal
from engine.text.schemas import SHARED, Schema, listed_values, moved, reword
from engine.text.tokenizer import Tokenizer
from engine.text.tools import ToolFormat, ToolParser

_TAG = re.compile(r'(<\|"\|>|\[ARGS\])')
_PARAMETER_END = "\n</parameter>\n"
_ANY_ARGUMENTS = {"additionalProperties": True}


def calls_grammar(functions: Functions, form: ToolFormat, tokenizer: Tokenizer, several: bool) -> Grammar:
    for name in functions:
        _check_name(name, form)
    rules = _Rules(tokenizer)
    try:
        calls = " | ".join(_call(rules, form.notations[0], name, _arguments(each)) for name, each in functions.items())
    except RequestError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:  # A malformed schema can raise any.
        raise RequestError(f"tools cannot be enforced in this model's format: {error}", "tools") from None
    call = rules.rule(calls)
    more = f"({rules.literal(*form.between)} {call})*" if several else ""
    start = f"start: {rules.literal(*form.opening)} {call} {more} {rules.literal(*form.closing)}"
    return Grammar("lark", "\n".join([start, *rules.lines]), "tools")


def calls_or_answer(
    functions: Functions, form: ToolFormat, tokenizer: Tokenizer, several: bool, answer: Grammar
) -> Grammar:
    """`answer` is from `json_grammar`. Arguments are held to their schemas if that can be done, and else left free."""

    def either(offered: Functions) -> Grammar:
        start, _, rules = calls_grammar(offered, form, tokenizer, several).text.partition("\n")
        return replace(answer, text=f"{start} | answer\n{rules}\nanswer{answer.text.removeprefix('start')}")

    loose = either(dict.fromkeys(functions, _ANY_ARGUMENTS))
    with suppress(RequestError):
        return replace(either(functions), fallback=loose)
    return loose


def _check_name(name: str, form: ToolFormat) -> None:
    _, calls = ToolParser(form, {name: {}}).push(form.write([{"name": name, "arguments": {}}]), last=True)
    if not calls:
        raise RequestError(f"This model's format cannot hold the name {name!r}. Use letters, digits, _ and -.", "tools")


def _arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    # A function that declares no properties takes none.
    closed = {} if schema.keys() - {"type", "description", "title"} else {"additionalProperties": False}
    check_length(len(json.dumps(schema)), "tools")
    arguments = reword({"type": "object", **closed, **schema})
    arguments.pop("$id", None)  # Inside a larger schema, it would change what references mean.
    return arguments


class _Rules:
    """A Lark grammar under construction."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer
        self._names = self._characters = 0

    def name(self, prefix: str = "rule") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.name()
        self.lines.append(f"{name}: {body}")
        self._characters += len(self.lines[-1])
        check_length(self._characters, "tools")
        return name

    def literal(self, *texts: str) -> str:
        pieces = [piece for text in texts for piece in _TAG.split(text) if piece]
        return " ".join(self._token(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)

    def string(self, schema: Mapping[str, Any], closing: str) -> str:
        """A closing that is text must be part of the terminal, which would otherwise run into it."""
        terminal = string_terminal(schema, closing)
        if token := self._token(closing):
            return f"{self.rule(terminal, self.name('TEXT'))} {token}"
        name = self.name()
        self.rule(f"({terminal}) {json.dumps(closing)}", f"{name}[lazy]")
        return name

    def _token(self, piece: str) -> str | None:
        # llguidance never lets text stand for an added token.
        is_tag = piece[0] in "<[" and piece[-1] in ">]" and len(piece) > len("[]")
        token = self._tokenizer.token_id(piece) if is_tag else None
        return None if token is None else f"<[{token}]>"


def _call(rules: _Rules, notation: Notation, name: str, root: dict[str, Any]) -> str:
    if isinstance(notation, JsonObject):
        key = notation.arguments_key
        properties = {"name": {"const": name}, key: moved(root, f"/properties/{key}")}
        whole = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return rules.rule(json_rule(whole))
    if isinstance(notation, Elements):
        forms = " | ".join(_parameters(rules, each, root) for each in alternatives(root, root))
        head = rules.literal(f"{notation.OPENING}{name}>\n")
        return rules.rule(f'{head} ({forms}) "</function>"')
    if isinstance(notation, GemmaObject):
        return rules.rule(f"{rules.literal(notation.OPENING + name)} {_GemmaValues(rules, notation, root).rule(root)}")
    return rules.rule(f"{rules.literal(name, '[ARGS]')} {rules.rule(json_rule(root))}")


def _json_part(rules: _Rules, schema: dict[str, Any], root: dict[str, Any]) -> str:
    if "$ref" in json.dumps(schema):
        schema = moved(schema | {SHARED: root}, f"/{SHARED}")
    return rules.rule(json_rule(schema))


def _parameters(rules: _Rules, arguments: dict[str, Any], root: dict[str, Any]) -> str:
    def values(schema: Schema) -> Iterator[str]:
        for each in alternatives(schema, root):
            if (listed := listed_values(each)) is not None:
                spelled = (value if isinstance(value, str) else json.dumps(value) for value in listed)
                yield from (json.dumps(value + _PARAMETER_END, ensure_ascii=False) for value in spelled)
            elif each["type"] == "string":
                yield rules.string(each, _PARAMETER_END)
            elif each["type"] == "boolean":
                yield f'("true" | "false" | "True" | "False") {json.dumps(_PARAMETER_END)}'
            else:
                yield f"{_json_part(rules, each, root)} {json.dumps(_PARAMETER_END)}"

    steps = []
    for member in members(arguments):
        key = r"/[\w.-]+/" if member.key is None else json.dumps(member.key, ensure_ascii=False)
        parameter = rules.rule(rf'"<parameter=" {key} ">\n" ({" | ".join(values(member.schema))})')
        steps.append(parameter + member.repeats)
    return " ".join(steps) or '""'


class _GemmaValues:
    def __init__(self, rules: _Rules, notation: GemmaObject, root: dict[str, Any]) -> None:
        self._rules, self._notation, self._root = rules, notation, root
        self._known: dict[str, str] = {}
        """The rule for each schema met so far, which is what ends a recursive one."""

    def rule(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._known:
            name = self._known[key] = self._rules.name()
            self._rules.rule(" | ".join(self._value(each) for each in alternatives(schema, self._root)), name)
        return self._known[key]

    def _value(self, schema: dict[str, Any]) -> str:
        rules = self._rules
        if (listed := listed_values(schema)) is not None:
            return " | ".join(rules.literal(self._notation.value(value)) for value in listed)
        if schema["type"] == "string":
            return f"{rules.literal(GEMMA_QUOTE)} {rules.string(schema, GEMMA_QUOTE)}"
        if schema["type"] == "null":
            return '"null" | "None"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        if schema["type"] == "object":
            # Gemma's template sorts the keys, so that is the order that the model knows.
            in_order = sorted(members(schema), key=lambda member: (member.key or "").lower())
            return f'"{{" {self._members(in_order)} "}}"'
        return _json_part(rules, schema, self._root)

    def _members(self, in_order: Sequence[Member]) -> str:
        """Built from the last backwards: `opening` is the rest if no member is written yet, `further` if one is."""
        rules = self._rules
        opening = further = '""'
        for member in reversed(in_order):
            key = f"/{GEMMA_BARE_KEY}/" if member.key is None else rules.literal(self._notation.key(member.key))
            pair = rules.rule(f'{key} ":" {self.rule(member.schema)}')
            with_this = rules.rule(f'("," {pair}){member.repeats} {further}')
            first = f"{pair} {with_this if member.key is None else further}"
            opening, further = rules.rule(first if member.required else f"{first} | {opening}"), with_this
        return opening

    def _items(self, schema: dict[str, Any]) -> str:
        leading, others = schema.get("prefixItems", []), schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if others is False:
            most = len(leading) if most is None else min(most, len(leading))
        # Items are written out one by one as far as they differ from the others, and the first has no comma.
        singles = [*leading[:most]] if leading or most == 0 else [others]
        rest = '""'
        if most is None or most > len(singles):
            count = f"{max(least - len(singles), 0)},{'' if most is None else most - len(singles)}"
            rest = f'("," {self.rule(others)}){{{count}}}'
        elif least > most:
            raise ValueError("no array has that many items.")
        for index in reversed(range(len(singles))):
            comma = '"," ' if index else ""
            optional = "?" if index >= least else ""
            rest = self._rules.rule(f"({comma}{self.rule(singles[index])} {rest}){optional}")
        return rest
