"""A folder in transformers' form for a model that has another: links to its files, and the few that are derived.

So the engine, containers and bundles meet one form only.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from engine.errors import OutpostError

ORIGIN = ".origin"
"""A file that names what an assembled folder stands for."""


class Assembly:
    def __init__(self, home: Path, origin: Path) -> None:
        self.folder = home / hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]
        self._origin = origin

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One process at a time."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / ORIGIN).open("wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(os.fsencode(self._origin))
                yield
        except OSError as error:
            fix = "Free some disk space, or set TOOLKIT_CACHE to a folder that you may write to."
            raise OutpostError(f"Cannot prepare {self._origin} in {self.folder}: {error}", fix) from error

    def link(self, targets: Mapping[str, Path]) -> None:
        """Leaves no other links. A target may be yet to be downloaded."""
        for path in self.folder.iterdir():
            stale_link = path.is_symlink() and path.readlink() != targets.get(path.name)
            if stale_link or (path.name in targets and not path.is_symlink()):
                path.unlink()
        for name, target in targets.items():
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(target)

    def convert(self, pickles: list[Path], name: str) -> None:
        """Has torch rewrite its own files as safetensors, in a process of its own, unless that has been done."""
        converted, changed = self.folder / name, max(path.stat().st_mtime_ns for path in pickles)
        if converted.exists() and converted.stat().st_mtime_ns == changed:
            return
        unfinished = self.folder / ".partial"
        command = [sys.executable, Path(__file__).parents[1] / "models" / "pickled.py", unfinished, *pickles]
        result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
        if result.returncode:
            unfinished.unlink(missing_ok=True)
            raise OutpostError(
                f"Cannot convert {pickles[0]}: {result.stderr.strip() or 'the process was killed'}",
                "Save the model again with save_pretrained, which writes safetensors.",
            )
        os.utime(unfinished, ns=(changed, changed))
        unfinished.replace(converted)


def require_torch(model: str, pickle: str) -> None:
    if find_spec("torch") is None:
        raise OutpostError(
            f"{model} keeps its weights in {pickle}, which only torch reads, and torch is not installed.",
            "Run `toolkit setup`. Or, where torch is installed, write safetensors with save_pretrained.",
        )


def origin_of(folder: Path) -> Path:
    """What a folder was assembled from, or else itself."""
    marker = folder / ORIGIN
    return Path(os.fsdecode(marker.read_bytes())) if marker.exists() else folder
