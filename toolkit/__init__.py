"""Outpost's Python interface: `start_engine` and `Engine`. Both load on first use, so the command needs no torch."""

from typing import TYPE_CHECKING, Any

from toolkit.paths import require_own_engine

if TYPE_CHECKING:
    from engine.api import Engine
    from engine.errors import OutpostError
    from toolkit.launch import start_engine

__version__ = "0.1.0"
__all__ = ["Engine", "OutpostError", "start_engine"]

_HOMES = {"Engine": "engine.api", "OutpostError": "engine.errors", "start_engine": "toolkit.launch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    require_own_engine()
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)
