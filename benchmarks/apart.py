"""Gives each engine a process of its own, as a server does.

A process's second engine is not timed fairly: its launches lie further apart than the first one's, and its offline run
is up to 5% faster.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def apart(measure: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(measure, *arguments).result()
