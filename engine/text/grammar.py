"""Structured output: llguidance turns a schema, regex or grammar into a mask of the tokens that may come next."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.errors import RequestError
from engine.scheduling.stages import stage
from engine.text.free_thought import FreeThought
from engine.text.reasoning import Thought, ThoughtFormat
from engine.text.schemas import reword
from engine.text.tokenizer import Tokenizer
from engine.text.trials import clear_to_compile

MAX_GRAMMAR_CHARACTERS = 128 * 1024
GAP_NEWLINES = 2
"""Qwen's models were trained to leave a blank line between the thought and the answer."""

# Given free rein over white space, small models spend their whole reply on it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise every mask begins by spelling out all the text that must follow, and a{200000} stalls each step.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class Grammar:
    kind: Literal["lark", "regex", "ebnf"]
    text: str
    field: str
    """The part of the request that it came from."""
    thought: Thought | None = None
    """Free text between reasoning tags, which may come first."""
    fallback: "Grammar | None" = None
    """Stands in if this one cannot be compiled."""

    def __post_init__(self) -> None:
        check_length(len(self.text), self.field)


def check_length(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{field} makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters, the limit.", field)


def json_grammar(schema: Mapping[str, Any], field: str) -> Grammar:
    check_length(len(json.dumps(schema)), field)
    return Grammar("lark", f"start: {json_rule(reword(schema))}", field)


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


class Matcher:
    """One reply's place in its grammar. It is the request's `Constraint`."""

    def __init__(self, matcher: Any, compiler: "Compiler", grammar: Grammar) -> None:
        self._matcher, self._compiler, self._field = matcher, compiler, grammar.field
        self._thought = compiler.free_thought(grammar.thought.form) if grammar.thought else None
        """Until the answer begins."""
        self._is_open = bool(grammar.thought and grammar.thought.is_open)
        self._begun = b""
        """So much of the closing tag has just been spelled."""
        self._gap: dict[int, int] = {}
        """The tokens that may still come between the thought and the answer, with the newlines that each leaves."""

    def mask(self) -> bytes:
        if self._thought and self._is_open:
            return self._thought.masks[self._begun]
        mask: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # It would allow just the end token, and pass off half a reply as whole.
            raise RequestError(f"{self._field} cannot be followed: {self._matcher.get_error()[:500]}", self._field)
        if self._thought:
            return _allowing(mask, [self._thought.opening])
        return _allowing(mask, self._gap) if self._gap else mask

    def advance(self, token: int) -> None:
        if self._thought and self._is_open:
            self._begun = self._thought.begun_after(self._begun, token)
            if token == self._thought.closing:
                self._thought, self._gap = None, self._compiler.gap(GAP_NEWLINES)
        elif self._thought and token == self._thought.opening:
            self._is_open = True
        elif token in self._gap:
            self._gap = self._compiler.gap(self._gap[token])
        else:
            self._thought, self._gap = None, {}
            self._matcher.consume_token(token)

    def fork(self) -> "Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin


def _allowing(mask: bytes, tokens: Collection[int]) -> bytes:
    allowed = bytearray(mask)
    for token in tokens:
        allowed[token // 8] |= 1 << token % 8
    return bytes(allowed)


class Compiler:
    """Indexes the whole vocabulary, which takes time and memory: make one only when a grammar is asked for."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        import llguidance

        self._vocabulary = llguidance.LLTokenizer(
            tokenizer.backend.to_str(), max(vocab_size, tokenizer.backend.get_vocab_size()), sorted(end_tokens)
        )
        self._tokenizer = tokenizer
        runs = {length: tokenizer.encode("\n" * length, False) for length in range(1, GAP_NEWLINES + 1)}
        self._newlines = {tokens[0]: length for length, tokens in runs.items() if len(tokens) == 1}
        self._vocab_size, self._end_tokens = vocab_size, end_tokens
        self._thoughts: dict[ThoughtFormat, FreeThought] = {}

    def free_thought(self, form: ThoughtFormat) -> FreeThought | None:
        """If the tokenizer has a token for each tag."""
        opening, closing = map(self._tokenizer.token_id, (form.opening, form.closing))
        if opening is None or closing is None:
            return None
        if form not in self._thoughts:
            tag = form.closing.encode()
            self._thoughts[form] = FreeThought(opening, closing, tag, self._spell, self._vocab_size, self._end_tokens)
        return self._thoughts[form]

    def _spell(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def gap(self, newlines: int) -> dict[int, int]:
        """The tokens that are up to so many newlines, each with how many it leaves."""
        return {token: newlines - length for token, length in self._newlines.items() if length <= newlines}

    def compile(self, grammar: Grammar, copies: int) -> list[Matcher]:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        try:
            source = llguidance.grammar_from(grammar.kind, grammar.text)
            if grammar.kind == "regex":
                source = json.loads(source)["grammars"][0]["lark_grammar"]
            source += _NO_FORCING
            with stage():
                if not clear_to_compile(source, grammar.field):
                    raise ValueError("it is too deep or too complex. Simplify it.")
                matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
                matcher.compute_bitmask()  # Some faults show only now.
            error = matcher.get_error()
        except RequestError:
            raise
        except ValueError as raised:
            error = str(raised)
        if error and grammar.fallback:
            return self.compile(replace(grammar.fallback, thought=grammar.thought), copies)
        if error:
            raise RequestError(f"{grammar.field} cannot be compiled: {error.strip()[:500]}", grammar.field)
        return [Matcher(matcher.deep_copy(), self, grammar) for _ in range(copies)]
