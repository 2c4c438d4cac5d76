import itertools
import logging
import os

import pytest

from tests.toolkit.helpers import ROOT
from tests.toolkit.machines import machine_of, write_tree
from toolkit.host.gpu import _probe
from toolkit.paths import cache_root
from toolkit.settings import Settings


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(f"TOOLKIT_{name.upper()}", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep if os.environ.get("PYTHONPATH") else None)
    libraries = os.environ.get("LD_LIBRARY_PATH")
    yield
    if os.environ.get("LD_LIBRARY_PATH") != libraries:  # Later tests must not remember an emulated GPU.
        _probe.cache_clear()
    for name in ("toolkit", "engine"):  # A command run in this process leaves them writing to its closed stream.
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Holds no packs, but shares the downloaded compilers."""
    compilers = cache_root() / "compilers"
    compilers.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    cache_root().mkdir()
    (cache_root() / "compilers").symlink_to(compilers)
    return cache_root()


@pytest.fixture
def tree(tmp_path):
    """Writes a machine's files, and returns their folder."""
    numbers = itertools.count()
    return lambda files: write_tree(tmp_path / f"tree{next(numbers)}", files)


@pytest.fixture
def pretend(tree, monkeypatch):
    """Makes commands that look at this machine see the given one."""

    def become(files):
        machine = machine_of(tree(files))
        for module in ("toolkit.target", "toolkit.report"):
            monkeypatch.setattr(f"{module}.read_machine", lambda *_: machine)

    return become
