"""What a model may write in a thought that comes before a grammar."""

from collections.abc import Callable, Collection


class FreeThought:
    """Anything but the reply's end, or the closing tag spelled in ordinary tokens.

    That would end the thought for whoever reads the text, while the grammar went on waiting for the tag's own token.
    """

    def __init__(
        self,
        opening: int,
        closing: int,
        tag: bytes,
        spell: Callable[[int], bytes],
        vocab_size: int,
        end_tokens: Collection[int],
    ) -> None:
        """`tag` is the text of the `closing` token, and `spell` gives any token's."""
        self.opening, self.closing, self._spell = opening, closing, spell
        may_finish = [token for token in range(vocab_size) if tag[-1] in spell(token) and token != closing]
        self.masks: dict[bytes, bytes] = {}
        """By how much of the tag the thought ends with."""
        for begun in (tag[:length] for length in range(len(tag))):
            finishing = {token for token in may_finish if tag in begun + spell(token)}
            self.masks[begun] = _all_but({*finishing, *end_tokens}, vocab_size)

    def begun_after(self, begun: bytes, token: int) -> bytes:
        text = begun + self._spell(token)
        return max(filter(text.endswith, self.masks), key=len)


def _all_but(tokens: set[int], vocab_size: int) -> bytes:
    allowed = (1 << vocab_size) - 1 - sum(1 << token for token in tokens)
    return allowed.to_bytes((vocab_size + 31) // 32 * 4, "little")
