"""A cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

ENTRY_BYTES = 1024
"""Counted for each entry on top of its contents, so that tiny entries cannot pile up."""


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class Cache(Generic[T]):
    """Drops what has gone unused the longest. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[bytes, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, value: T) -> None:
        with self._lock:
            if key in self._entries or value.nbytes + ENTRY_BYTES > self.capacity:
                return
            self._entries[key] = value
            self.nbytes += value.nbytes + ENTRY_BYTES
            while self.nbytes > self.capacity:
                self.nbytes -= self._entries.popitem(last=False)[1].nbytes + ENTRY_BYTES

    def values(self) -> list[T]:
        with self._lock:
            return list(self._entries.values())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0
