"""A folder of files named by their SHA-256. A file has its name only once all of it is on the disk."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

from pydantic import Field

from toolkit.containers.progress import Progress
from toolkit.schema import MIB, Strict

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Blob(Strict):
    sha256: Digest
    size: int = Field(ge=0)


@dataclass(frozen=True)
class Blobs:
    folder: Path

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def has(self, blob: Blob) -> bool:
        """By size alone."""
        return self.path(blob).is_file() and self.path(blob).stat().st_size == blob.size

    def is_sound(self, blob: Blob, progress: Progress) -> bool:
        return self.has(blob) and measure(read_file(self.path(blob), progress)) == blob

    def add(self, chunks: Iterable[bytes], expected: Blob | None = None) -> Blob:
        """What is not as `expected` is measured, but not kept."""
        partial = self.folder / "partial"
        try:
            with _create(partial) as file:
                blob = measure(chunks, file)
                _flush(file)
            if expected in (None, blob):
                partial.replace(self.path(blob))
            return blob
        finally:
            partial.unlink(missing_ok=True)


def measure(chunks: Iterable[bytes], copy: IO[bytes] | None = None) -> Blob:
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        if copy:
            copy.write(chunk)
    return Blob(sha256=digest.hexdigest(), size=size)


def read_stream(stream: IO[bytes], progress: Progress) -> Iterator[bytes]:
    while chunk := stream.read(MIB):
        progress.advance(len(chunk))
        yield chunk


def read_file(path: Path, progress: Progress) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from read_stream(file, progress)


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a power cut, the file has either its old content or the new."""
    partial = path.with_name(f"{path.name}.partial")
    with _create(partial) as file:
        file.write(content)
        _flush(file)
    partial.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _create(path: Path) -> IO[bytes]:
    path.unlink(missing_ok=True)
    return path.open("xb")


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
