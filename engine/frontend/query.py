"""One prompt and what is wanted of it: the form that every route and the Python API reduce to."""

import dataclasses
import uuid
from dataclasses import dataclass

from pydantic_core import from_json

from engine.errors import RequestError
from engine.frontend.parameters import CommonSampling, Handling, Media, Sampling
from engine.scheduling.stages import arrival
from engine.text.grammar import Grammar, json_grammar
from engine.text.reasoning import Thought

MAX_HEAD_START_SECONDS = 30.0
HALF_START_PRIORITY = 2
"""The priority that gets half of the longest head start."""


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Query:
    prompt: str | list[int]
    sampling: Sampling
    handling: Handling = dataclasses.field(default_factory=lambda: Handling.model_validate({}))
    images: tuple[Media, ...] = ()
    """In the order of their placeholders in the prompt."""
    videos: tuple[Media, ...] = ()
    audios: tuple[Media, ...] = ()
    grammar: Grammar | None = None
    thought: Thought | None = None
    """Stop strings do not count inside it."""
    tags: frozenset[str] = frozenset()
    """Its reader must see these, even where special tokens are skipped."""
    answers: tuple[str, ...] = ()
    """If there are any, the reply is the likeliest of them."""
    id: str = dataclasses.field(default_factory=new_id)
    stream: bool = False
    add_special_tokens: bool = True
    """False after a chat template, which writes its own."""
    logprobs: int | None = None
    prompt_logprobs_from: int | None = None
    """The index of the first prompt token to report."""
    field: str = "text"
    """What the caller's protocol calls the prompt, for error messages."""
    limit_field: str = "max_new_tokens"
    limit_shrinks: bool = False
    """Whether a limit that does not fit the context is lowered, where it would otherwise be refused."""
    arrived: float = dataclasses.field(default_factory=arrival)

    @property
    def rank(self) -> float:
        """Priority counts as having arrived earlier. The shift is bounded, so nobody waits for ever."""
        priority = self.handling.priority
        return self.arrived - MAX_HEAD_START_SECONDS * priority / (abs(priority) + HALF_START_PRIORITY)


def read_grammar(sampling: CommonSampling, *others: Grammar | None) -> Grammar | None:
    """The one grammar among the sampling settings and `others`."""
    grammars = [grammar for grammar in others if grammar]
    if (schema := sampling.json_schema) is not None:
        try:
            parsed = from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
        except (ValueError, TypeError) as error:
            raise RequestError(f"json_schema is not JSON: {error}.", "json_schema") from None
        if not isinstance(parsed, dict):
            raise RequestError("json_schema must be a JSON object.", "json_schema")
        grammars.append(json_grammar(parsed, "json_schema"))
    if sampling.regex is not None:
        grammars.append(Grammar("regex", sampling.regex, "regex"))
    if sampling.ebnf is not None:
        grammars.append(Grammar("ebnf", sampling.ebnf, "ebnf"))
    if len(grammars) > 1:
        raise RequestError(f"{grammars[0].field} and {grammars[1].field} exclude each other.", grammars[1].field)
    return grammars[0] if grammars else None
