"""The one place where a prompt becomes requests for the engine thread. It may block: keep it off the event loop."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import TOO_LONG, RequestError
from engine.frontend.answers import prepare_answers
from engine.frontend.bounds import TooManyTokens, default_length, encode_within, keep_replies
from engine.frontend.defaults import NEUTRAL, read_defaults
from engine.frontend.query import Query
from engine.frontend.reply import Reply
from engine.media.crossing import CrossingPlacer
from engine.media.items import Reader
from engine.media.numbering import NumberingPlacer
from engine.media.prompt import Placer, Prompt
from engine.scheduling.masks import Paced
from engine.scheduling.request import SamplingParams
from engine.specs.model import ModelSpec
from engine.text.grammar import Compiler, Matcher
from engine.text.tokenizer import Tokenizer

_PLACERS: dict[str, type[Placer]] = {"mllama": CrossingPlacer, "minicpmo": NumberingPlacer}
_SEED_RANGE = 2**63
_MAX_CHARACTERS_PER_TOKEN = 64
"""Far above any real text, so that a prompt of megabytes is refused without the cost of tokenising it."""


@dataclass
class Intake:
    config: EngineConfig
    spec: ModelSpec
    tokenizer: Tokenizer | None

    def __post_init__(self) -> None:
        self.defaults, end_tokens = read_defaults(Path(self.config.model_path), self.tokenizer)
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < self.spec.vocab_size)
        vision, tokenizer = self.spec.vision, self.tokenizer
        self.reader = Reader(self.config, vision) if vision else None
        placer = _PLACERS.get(self.spec.model_type, Placer)
        self.placer = placer(vision, tokenizer) if vision else None
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    def prepare(self, query: Query) -> list[Reply]:
        """One reply, holding its request, for each of the query's `n` choices."""
        if not self.spec.generates:
            route = "/v1/audio/transcriptions" if self.spec.transcribes else "/v1/embeddings"
            raise RequestError(f"{self.config.served_model_name} generates no text. Use {route}.", "model")
        prompt = self.tokenize(query)
        params = self._params(query, len(prompt.tokens))
        if query.answers:
            tokenizer = self.need_tokenizer("answers")
            trials = prepare_answers(query, prompt, tokenizer, self.end_tokens, self.config.max_request_tokens)
            keep_replies(query, len(trials), len(prompt.tokens), new_tokens=1)
            return trials
        keep_replies(query, query.sampling.n, len(prompt.tokens), params.max_new_tokens)
        replies = []
        for choice, matcher in enumerate(self._matchers(query)):
            own = params if params.seed is None else replace(params, seed=(params.seed + choice) % _SEED_RANGE)
            reply = Reply(query, prompt, own, self.tokenizer)
            if matcher:
                paced = Paced(matcher)
                reply.request.constraint, reply.request.is_ready = paced, paced.is_ready
            replies.append(reply)
        return replies

    def tokenize(self, query: Query, limit: float | None = None) -> Prompt:
        """A text that is sure to have over `limit` tokens is refused. By default that is what a request may have."""
        given, field = query.prompt, query.field
        limit = limit or self.config.max_request_tokens
        if isinstance(given, str) and len(given) > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(f"{TOO_LONG} {limit} tokens, and {field} has {len(given)} characters.", field)

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            try:
                return self.encode(text, field, add_special_tokens and query.add_special_tokens, limit)
            except TooManyTokens as over:
                cause = f"{TOO_LONG} {limit} tokens. However, {field} has at least {over.at_least} tokens."
                raise RequestError(cause, field) from None

        self.check_senses(bool(query.images or query.videos), bool(query.audios), field)
        if self.reader and self.placer:
            items = self.reader.read(query.images, query.videos, query.handling.sizing(), field, query.audios)
            prompt = self.placer.place(given, items, encode, field)
        else:
            prompt = Prompt(encode(given, True) if isinstance(given, str) else given)
        if not prompt.tokens:
            raise RequestError(f"{field} is empty.", field)
        self.check_ids(prompt.tokens, field)
        return prompt

    def check_senses(self, pictures: bool, audio: bool, field: str) -> None:
        name, hosted = self.config.served_model_name, self.spec.hosted
        if pictures and not self.spec.sees:
            why = hosted.no_pictures if hosted and hosted.no_pictures else "It takes only text."
            raise RequestError(f"{name} takes no pictures or video. {why}", field)
        if audio and not self.spec.hears:
            raise RequestError(f"{name} takes no audio.", field if field == "messages" else "audio_data")

    def encode(self, text: str, field: str, add_special_tokens: bool, limit: float = math.inf) -> list[int]:
        return encode_within(self.need_tokenizer(field), text, add_special_tokens, field, limit)

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{field} needs a tokenizer, and the engine started with skip_tokenizer_init.", field)
        return self.tokenizer

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        if not ids:
            return
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.spec.vocab_size:
                raise RequestError(f"{field} holds token {token}; ids run from 0 to {self.spec.vocab_size - 1}.", field)

    def _matchers(self, query: Query) -> Sequence[Matcher | None]:
        if (grammar := query.grammar) is None:
            return [None] * query.sampling.n
        if query.sampling.min_new_tokens:
            raise RequestError(f"{grammar.field} decides where the reply ends: drop min_new_tokens.", "min_new_tokens")
        if not self.end_tokens:
            raise RequestError(f"{grammar.field} needs an end token, and this model names none.", grammar.field)
        with self._compiler_lock:
            if self._compiler is None:
                self._compiler = Compiler(self.need_tokenizer(grammar.field), self.spec.vocab_size, self.end_tokens)
        return self._compiler.compile(grammar, query.sampling.n)

    def _params(self, query: Query, prompt_length: int) -> SamplingParams:
        sampling = query.sampling
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self.check_ids(list(sampling.logit_bias), "logit_bias")
        if sampling.stop_strings:
            self.need_tokenizer("stop")
        max_new_tokens = self._max_new_tokens(query, prompt_length)
        if sampling.min_new_tokens > max_new_tokens:
            cause = f"min_new_tokens is {sampling.min_new_tokens}, but the reply may have only {max_new_tokens} tokens."
            raise RequestError(cause, "min_new_tokens")
        chosen = {name: value for name in self.defaults if (value := getattr(sampling, name)) is not None}
        settings = self.defaults | chosen
        if not 0 < settings["top_k"] < self.spec.vocab_size:
            settings["top_k"] = NEUTRAL["top_k"]
        if settings["top_p"] == 0:  # Only the likeliest token is left.
            settings |= {"temperature": 0.0, "top_p": NEUTRAL["top_p"]}
        end_tokens = () if sampling.ignore_eos and not query.grammar else self.end_tokens
        return SamplingParams(
            **settings,
            max_new_tokens=max_new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            stop_token_ids=frozenset((*sampling.stop_token_ids, *end_tokens)),
            logit_bias=sampling.logit_bias,
            logprobs=query.logprobs,
            prompt_logprobs_from=_first_scored(query.prompt_logprobs_from, prompt_length),
        )

    def _max_new_tokens(self, query: Query, prompt_length: int) -> int:
        limit, wanted = self.config.max_request_tokens, query.sampling.max_new_tokens
        room = limit - prompt_length
        bound = f"{TOO_LONG} {limit} tokens"
        if limit != self.config.context_length:
            bound += ", the size of the KV pool"
        least_room = 0 if wanted == 0 else 1
        if room < least_room:
            cause = f"{bound}. However, {query.field} has {prompt_length} tokens, which leaves no room."
            raise RequestError(cause, query.field)
        if wanted is None:
            return default_length(query, room)
        if query.limit_shrinks or "max_new_tokens" not in query.sampling.model_fields_set:
            return default_length(query, min(wanted, room))
        if wanted > room:
            raise RequestError(
                f"{bound}. However, the prompt's {prompt_length} tokens and {query.limit_field} of {wanted} exceed "
                f"that. Ask for at most {room}.",
                query.limit_field,
            )
        return wanted


def _first_scored(first_reported: int | None, prompt_length: int) -> int | None:
    """As in SGLang, the first prompt token that is reported has no score."""
    if first_reported is None:
        return None
    if first_reported > prompt_length:
        cause = f"logprob_start_len is {first_reported}, but the prompt has {prompt_length} tokens."
        raise RequestError(cause, "logprob_start_len")
    first = first_reported + 1
    return first if first < prompt_length else None
