"""The pool of KV pages, with prefix reuse.

A full page's key is a hash of everything up to its last token. A page that no request holds keeps its key, and so
can be reused, until its room is needed.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b
from itertools import takewhile

from engine.integers import ceil_div
from engine.scheduling.caches import KindOfCache
from engine.scheduling.request import Request


class PagePool(KindOfCache):
    def __init__(self, pages: int, page_size: int, reuse: bool = True) -> None:
        self.page_size = page_size
        self.reuse = reuse
        self.holders = [0] * pages
        self.blank = list(reversed(range(pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # keyed but not held, longest unused first
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.blank) + len(self.idle)

    @property
    def held(self) -> int:
        return len(self.holders) - self.available

    def prefix(self, request: Request, tokens: int) -> list[int]:
        """The cached pages that the request's first `tokens` begin with."""
        count = tokens // self.page_size
        if not (self.reuse and count):
            return []
        self.key(request, count - 1)  # and with it, those before it
        return [self.page_of[key] for key in takewhile(self.page_of.__contains__, request.page_keys[:count])]

    def reusable(self, request: Request, tokens: int) -> int:
        return len(self.prefix(request, tokens)) * self.page_size

    def admit(self, request: Request, reused: int, tokens: int) -> bool:
        """Finds room for a request's `tokens`, the first `reused` in cached pages. Or changes nothing."""
        shared = self.prefix(request, reused)
        fresh = self._pages_for(tokens) - len(shared)
        if fresh + sum(page in self.idle for page in shared) > self.available:
            return False
        for page in shared:
            self.idle.pop(page, None)
            self.holders[page] += 1
        request.pages.extend(shared)
        request.published = len(shared)
        return self.grow(request, tokens)

    def grow(self, request: Request, tokens: int) -> bool:
        """Makes the request's pages cover `tokens`, or changes nothing and returns False."""
        missing = self._pages_for(tokens) - len(request.pages)
        if missing <= 0:
            return True
        if missing > self.available:
            return False
        for _ in range(missing):
            if self.blank:
                page = self.blank.pop()
            else:
                page, _ = self.idle.popitem(last=False)
                del self.page_of[self.key_of.pop(page)]
            self.holders[page] = 1
            request.pages.append(page)
        return True

    def hold(self, request: Request, start: int, end: int) -> None:
        """A step writes all its prefill keys before any token attends, so even this step's requests may share them."""
        prefills = end - start > 1 and end <= len(request.tokens)
        if prefills:
            self.publish(request, end)

    def publish(self, request: Request, tokens: int) -> None:
        """Offers the full pages among the request's first `tokens` to later requests."""
        while self.reuse and request.published < tokens // self.page_size:
            key, page = self.key(request, request.published), request.pages[request.published]
            if (twin := self.page_of.get(key)) in self.idle and twin is not None:  # its window page may be gone
                del self.idle[twin], self.key_of[twin], self.page_of[key]
                self.blank.append(twin)
            if key not in self.page_of:
                self.page_of[key] = page
                self.key_of[page] = key
            request.published += 1

    def release(self, request: Request) -> None:
        # Last page first: a prefix is worth more than its continuations, so it is evicted after them.
        for page in reversed(request.pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                if page in self.key_of:
                    self.idle[page] = None
                else:
                    self.blank.append(page)
        del request.pages[:]
        request.published = 0

    def forget(self) -> None:
        """Drops every key. Held pages stay with their holders."""
        self.blank.extend(self.idle)
        self.idle.clear()
        self.page_of.clear()
        self.key_of.clear()

    def _pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def key(self, request: Request, index: int) -> bytes:
        keys, size = request.page_keys, self.page_size
        if index >= len(keys):  # Every full page will be asked for, and they cost less together.
            first, key = len(keys), keys[-1] if keys else request.adapter.to_bytes(4, "little")
            tokens = array("i", request.tokens[first * size :])
            marks: dict[int, bytes] = {}
            for span in request.spans:
                page = span.start // size - first
                marks[page] = marks.get(page, b"") + array("i", (span.start, span.end)).tobytes() + span.digest
            for page in range(len(tokens) // size):
                content = tokens[page * size : (page + 1) * size].tobytes() + marks.get(page, b"")
                key = blake2b(key + content, digest_size=16).digest()
                keys.append(key)
        return keys[index]
