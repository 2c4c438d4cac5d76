"""Where a model's files come from: a folder, or a repository on the hub and its place in the hub's cache."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.errors import OutpostError
from engine.paths import expanded

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
LISTING_SECONDS = 10
READ_BYTES = 1 << 20


class Folder:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.name, self.folder = name or str(folder), folder

    def names(self) -> list[str]:
        """Its files, whether or not they are on this machine yet."""
        return sorted(path.name for path in self.folder.glob("*") if path.is_file())

    def get(self, names: Iterable[str]) -> None:
        """Downloads those that are not."""


class Repository(Folder):
    """`folder` is the snapshot of the revision. The hub's list of its files is kept, and tells when it is complete."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        from huggingface_hub import constants

        self._revision = revision or "main"
        self._cache = expanded(download_dir or constants.HF_HUB_CACHE).absolute()
        self.root = self._cache / f"models--{name.replace('/', '--')}"
        self._reference = self.root / "refs" / self._revision
        commit = self._reference.read_text().strip() if self._reference.is_file() else self._revision
        super().__init__(self.root / "snapshots" / commit, name)
        self._listed: list[str] | None = None
        with suppress(OSError, ValueError):
            self._listed = json.loads(self._listing.read_text())

    @property
    def _listing(self) -> Path:
        return self.root / "listings" / f"{self.folder.name}.json"

    @property
    def listed(self) -> bool:
        return self._listed is not None

    @property
    def holds_weights(self) -> bool:
        return any(name.endswith(WEIGHT_SUFFIXES) for name in self._held())

    def names(self) -> list[str]:
        return sorted({*(self._listed or ()), *self._held()})

    def _held(self) -> list[str]:
        """Large GGUF files are often in a subfolder for each type."""
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]

    def ask(self, latest: bool) -> None:
        """Has the hub list the files: of the commit in the cache, or of the `latest` that the revision names."""
        from huggingface_hub import HfApi

        with self._explained():
            revision = self._revision if latest else self.folder.name
            info = HfApi().model_info(self.name, revision=revision, timeout=LISTING_SECONDS)
        self.folder = self.root / "snapshots" / str(info.sha)
        self._listed = [file.rfilename for file in info.siblings or () if ".." not in Path(file.rfilename).parts]
        with suppress(OSError):  # A complete cache may be read-only.
            self.folder.mkdir(parents=True, exist_ok=True)
            _write(self._listing, json.dumps(self._listed))
            if latest and self._revision != info.sha:
                _write(self._reference, str(info.sha))

    def get(self, names: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        for name in names:
            if not (self.folder / name).exists():
                with self._explained():
                    if name.endswith(WEIGHT_SUFFIXES):
                        self._resume(name)
                    hf_hub_download(self.name, name, revision=self.folder.name, cache_dir=self._cache)

    def beginning(self, name: str, most: int) -> tuple[bytes, int]:
        """The first bytes of a file, and its whole size."""
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with self._explained():
            url, _, size = self._locate(name)
            received, count = io.BytesIO(), min(most, size)
            headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
            http_get(url, received, headers=headers, displayed_filename=name)
        return received.getvalue(), size

    def _locate(self, name: str) -> tuple[str, str, int]:
        """A file's address, its digest and its size."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, name, revision=self.folder.name)
        facts = get_hf_file_metadata(url)
        if not re.fullmatch(r"[\w-]+", facts.etag or "") or facts.size is None:
            raise OSError(f"the hub gives no digest or size for {name}")
        return url, str(facts.etag), facts.size

    def _resume(self, name: str) -> None:
        """Puts a file's content where the hub's client will find it. That client starts a cut file again from 0."""
        from huggingface_hub import constants
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

        url, digest, size = self._locate(name)
        blob, lock = self.root / "blobs" / digest, self._cache / ".locks" / self.root.name / f"{digest}.lock"
        partial = blob.with_suffix(".incomplete")
        for path in (blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if blob.exists() or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                return
            # A client that was killed leaves its beginning under a name of its own. The longest is taken up.
            for left in sorted(blob.parent.glob(f"{digest}*.incomplete"), key=lambda path: -path.stat().st_size):
                if left != partial and partial.exists() and partial.stat().st_size >= left.stat().st_size:
                    left.unlink()
                else:
                    left.rename(partial)
            with partial.open("ab") as file:
                if (held := file.tell()) < size:
                    headers = build_hf_headers()
                    http_get(url, file, resume_size=held, headers=headers, expected_size=size, displayed_filename=name)
            if partial.stat().st_size != size or not _matches(partial, digest):
                partial.unlink()
                raise OSError(f"{name} arrived damaged, and was removed")
            partial.rename(blob)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise OutpostError(
                f"{self.name} is gated.", f"Accept its terms at https://huggingface.co/{self.name}, then: hf auth login"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise OutpostError(f"{self.name} has no revision {self._revision!r}.", "Check --revision.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise OutpostError(
                f"{self.name} is neither a folder nor a model on the hub.",
                "Check the spelling. For a private model: hf auth login",
            ) from error
        except Exception as error:  # The hub's client lets the errors of its HTTP and transfer libraries through.
            state = ", and its copy here is incomplete" if self.folder.is_dir() else ", and no folder has that name"
            raise OutpostError(
                f"Cannot download {self.name}{state}: {error}",
                "Check the name, the network and the free disk space, then try again. It goes on where it stopped.",
            ) from error


def _matches(path: Path, digest: str) -> bool:
    """Large files are named by their SHA-256. Other names cannot be checked."""
    hashed = hashlib.sha256()
    if len(digest) != 2 * hashed.digest_size:
        return True
    with path.open("rb") as file:
        while chunk := file.read(READ_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest() == digest


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.partial-{os.getpid()}")  # Two servers may start at once.
    unfinished.write_text(text)
    unfinished.replace(path)
