"""Where facts come from: this machine, or a saved tree that stands in for another. No read ever raises or hangs."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from engine.errors import OutpostError

ANSWERS = "answers"
"""The folder of a saved tree that holds what tools and probes said."""


class Source:
    def __init__(self, sysroot: Path | None = None) -> None:
        if sysroot is not None and not sysroot.is_dir():
            raise OutpostError(f"{sysroot} is not a folder.", "Give the folder that `toolkit env --save` wrote.")
        self.live = sysroot is None
        self._root = sysroot or Path("/")
        self._seen: dict[str, str] = {}

    def read(self, path: str, keep: Callable[[str], str] = str) -> str:
        """A file's text, or nothing. `keep` picks the part that is needed, so that no more is saved."""
        name = os.path.normpath(f"/{path}").lstrip("/")
        chunks: list[bytes] = []
        try:
            # A sensor that is switched off answers EAGAIN, which Python's own file objects turn into a TypeError.
            descriptor = os.open(self._root / name, os.O_RDONLY | os.O_NONBLOCK)
            try:
                while len(chunks) < 512 and (chunk := os.read(descriptor, 1 << 16)):
                    chunks.append(chunk)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return ""
        text = self._seen[name] = keep(b"".join(chunks).decode(errors="replace"))
        return text.strip("\0 \t\r\n")

    def number(self, path: str) -> int | None:
        try:
            return int(self.read(path))
        except ValueError:
            return None

    def glob(self, pattern: str) -> list[str]:
        try:
            return sorted(str(path.relative_to(self._root)) for path in self._root.glob(pattern))
        except OSError:
            return []

    def answer(self, name: str, ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `ask` returns on this machine, or what it returned on the saved one."""
        path = f"{ANSWERS}/{name}.json"
        if not self.live:
            return parse_object(self.read(path))
        result = ask()
        self._seen[path] = json.dumps(result, indent=2) + "\n"
        return result

    def save(self, folder: Path) -> None:
        if folder.exists() and any(folder.iterdir()):
            raise OutpostError(f"{folder} is not empty.", "Give --save a new folder.")
        for name, text in self._seen.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


def parse_object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _memory_file() -> IO[str]:
    return tempfile.TemporaryFile("w+", errors="replace", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def run_process(command: Sequence[str], timeout: float) -> tuple[int | None, str, str]:
    """The exit status, output and errors. The status is None if the process had to be killed."""
    # Unlike pipes, files need no waiting on the tool's own children. These are in memory, since the disk may be full.
    with _memory_file() as output, _memory_file() as errors:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        # A process stuck inside a driver outlives even SIGKILL, so only a daemon thread may wait for it.
        waiter = threading.Thread(target=process.wait, daemon=True)
        waiter.start()
        waiter.join(timeout)
        status = process.returncode
        process.kill()
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


def run_tool(command: Sequence[str], timeout: float) -> dict[str, str]:
    """Has "output" if the tool succeeded, "error" if it failed or hung, and neither if there is no such tool."""
    if shutil.which(command[0]) is None:
        return {}
    try:
        status, output, errors = run_process(command, timeout)
    except OSError as error:
        return {"error": str(error)}
    if status is None:
        return {"error": f"no answer in {timeout:g} s"}
    lines = (errors.strip() or output.strip()).splitlines()
    return {"error": lines[-1] if lines else f"exit status {status}"} if status else {"output": output}
