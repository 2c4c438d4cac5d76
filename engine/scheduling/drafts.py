"""Guesses a request's next tokens from what followed the same words earlier in its context."""

from array import array

SHORTEST_MATCH = 4
LONGEST_MATCH = 32
WIDTH = array("i").itemsize


class Drafter:
    """Backs off by asking for a longer match after each miss, and for a shorter one after each hit."""

    def __init__(self) -> None:
        self.context = bytearray()  # searching bytes runs at C speed and needs no index
        self.match = SHORTEST_MATCH

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens to follow `tokens`."""
        self.context += array("i", tokens[len(self.context) // WIDTH :])
        tail = self.context[-self.match * WIDTH :]
        found = self.context.rfind(tail, 0, len(self.context) - WIDTH)
        if found < 0 or found % WIDTH:
            return []
        following = tokens[found // WIDTH + self.match :][:count]
        return (following * count)[:count]  # a match near the end is a loop: go round it again

    def report(self, accepted: int) -> None:
        self.match = max(self.match // 2, SHORTEST_MATCH) if accepted >= 2 else min(self.match * 2, LONGEST_MATCH)
