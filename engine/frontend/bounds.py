"""What tokens and replies hold outside the KV pool. The figures are CPython's and `tokenizers`', rounded up."""

from engine.errors import RequestError
from engine.frontend.query import Query
from engine.scheduling.stages import TEXTS, Use, current_ticket, keep, need, stage
from engine.text.tokenizer import Tokenizer

TOKENIZING_BYTES_PER_BYTE = 40
TOKENIZING_BYTES_PER_TOKEN = 340
PIECE_CHARACTERS = 8192
"""A text of several such pieces has its tokens counted piece by piece, before it is taken whole."""
_UNCOUNTED_BYTES = 4 * PIECE_CHARACTERS
_SEAM_TOKENS = 16
"""A cut between pieces adds fewer."""

REPLY_BYTES = 8 << 10
MATCHER_BYTES = 256 << 10
TOKEN_BYTES = 64
"""Its number, its places in lists, and its text."""
POINTER_BYTES = 8
STORED_LOGPROB_BYTES = 150
WRITTEN_LOGPROB_BYTES = 650
"""As an object of the response, and as JSON."""
DEFAULT_LENGTH_SHARE = 1 / 4
"""Replies that were given no limit are no longer than this much of the pool can hold."""


class TooManyTokens(Exception):
    def __init__(self, at_least: int) -> None:
        super().__init__(at_least)
        self.at_least = at_least


def encode_within(tokenizer: Tokenizer, text: str, add_special_tokens: bool, field: str, limit: float) -> list[int]:
    """Tokenising takes up to 380 times a text's size, so a long one that is far over `limit` is given up early."""
    use = Use(f"Tokenising {field}", "Send less text.", field, lane=TEXTS)
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise RequestError(f"{field} is not valid Unicode: {error}.", field) from None
    most_tokens = size if size <= _UNCOUNTED_BYTES else _count(tokenizer, text, use, limit)
    with stage():
        need(_tokenizing_bytes(size, most_tokens), use)
        tokens = tokenizer.encode(text, add_special_tokens)
        keep(len(tokens) * TOKEN_BYTES)
    return tokens


def default_length(query: Query, longest: int) -> int:
    """The limit of a reply whose caller gave none."""
    if (ticket := current_ticket()) is None:
        return longest
    affordable = int(ticket.gate.capacity * DEFAULT_LENGTH_SHARE) // _bytes_per_token(query, query.sampling.n)
    return min(longest, max(affordable, query.sampling.min_new_tokens, 1))


def keep_replies(query: Query, count: int, prompt_length: int, new_tokens: int) -> None:
    """Waits for all that `count` replies can come to hold, up to the response that they make."""
    each = REPLY_BYTES + prompt_length * POINTER_BYTES + (MATCHER_BYTES if query.grammar else 0)
    reported = new_tokens if query.prompt_logprobs_from is None else new_tokens + prompt_length
    nbytes = count * each + reported * _bytes_per_token(query, count)
    fewer = "n" if query.logprobs is None else "n or the log-probabilities for each token"
    need(nbytes, Use("The replies", f"Lower {query.limit_field}, {fewer}.", query.limit_field))
    keep(nbytes)


def _bytes_per_token(query: Query, replies: int) -> int:
    """Of all the replies together. A stream writes one reply's at a time."""
    logprobs = 0 if query.logprobs is None else query.logprobs + 1
    written = 1 if query.stream else replies
    return replies * (TOKEN_BYTES + logprobs * STORED_LOGPROB_BYTES) + written * logprobs * WRITTEN_LOGPROB_BYTES


def _tokenizing_bytes(size: int, tokens: int) -> int:
    return size * TOKENIZING_BYTES_PER_BYTE + tokens * TOKENIZING_BYTES_PER_TOKEN


def _count(tokenizer: Tokenizer, text: str, use: Use, limit: float) -> int:
    count = 0
    for pieces, start in enumerate(range(0, len(text), PIECE_CHARACTERS), 1):
        piece = text[start : start + PIECE_CHARACTERS]
        with stage():
            size = len(piece.encode())
            need(_tokenizing_bytes(size, size), use)
            count += len(tokenizer.encode(piece, add_special_tokens=False))
        if (at_least := count - pieces * _SEAM_TOKENS) > limit:
            raise TooManyTokens(at_least)
    return count
