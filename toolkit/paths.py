"""Where things are: our data, the cache and our own packages. Imports nothing from `engine`, which may be shadowed."""

import importlib.util
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def data_root() -> Path:
    """The folder with CMakeLists.txt, kernels/ and recipes/: inside a wheel's package, or the checkout's root."""
    return PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outpost")
    return Path(os.path.expanduser(os.environ.get("TOOLKIT_CACHE") or default)).absolute()


def import_path() -> list[str]:
    """`sys.path` without the working directory, unless that is where Outpost lives."""
    entries = [Path(entry).resolve() for entry in sys.path]
    return [str(entry) for entry in entries if entry != Path.cwd() or entry == PACKAGE.parent]


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module in a child process that finds the same Outpost as we did, and no `engine.py` of the user's."""
    run = f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {import_path()!r}; {run}", *arguments]


def require_own_engine() -> None:
    module = sys.modules.get("engine")
    found = getattr(module or importlib.util.find_spec("engine"), "__file__" if module else "origin", None)
    if found is None or Path(found).resolve() != PACKAGE.parent / "engine" / "__init__.py":
        raise ImportError(
            f"{found or 'Another module named engine'} hides Outpost's own `engine` package.\n"
            "Fix: Rename it, or keep its folder off Python's path."
        )
