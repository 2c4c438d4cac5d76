"""The models in the hub's cache."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from engine.errors import OutpostError
from engine.paths import expanded
from engine.specs.assembly import origin_of
from engine.specs.files import CheckpointFiles
from engine.specs.gguf.folder import choose_gguf, is_projector
from engine.specs.hub import ModelSource
from engine.specs.repository import Repository
from toolkit.schema import UsageError


def download_state(source: ModelSource) -> Literal["yes", "partly", "no"]:
    folder, repository = source.cached(), source.repository()
    if folder and not CheckpointFiles(folder).missing_shards():
        return "yes"
    begun = repository and (repository.holds_weights or any(repository.root.glob("blobs/*.incomplete")))
    return "partly" if begun else "no"


def downloaded_models(download_dir: str | None) -> dict[str, int]:
    """Each one's bytes."""
    from huggingface_hub.constants import HF_HUB_CACHE

    roots = sorted(expanded(download_dir or HF_HUB_CACHE).glob("models--*"))
    return {root.name.removeprefix("models--").replace("--", "/"): _size(root.rglob("*")) for root in roots}


def remove_model(source: ModelSource) -> int:
    """Returns the bytes that it held. With a GGUF type in the name, the repository's other files stay."""
    repository = source.repository()
    if repository is None:
        raise UsageError(f"{source.name} is your own, not a download.", "Delete it yourself if you mean to.")
    tag = source.name.partition(":")[2]
    doomed = _gguf_files(repository, tag) if tag else [repository.root]
    if not any(path.exists() for path in doomed):
        raise OutpostError(f"{source.name} is not downloaded.", "`toolkit models` lists what is.")
    freed = _size(repository.root.rglob("*"))
    if tag:
        _remove_files(repository, doomed)
    else:
        _remove_repository(repository)
    freed -= _size(repository.root.rglob("*"))
    for folder in source.assemblies.glob("*"):
        if any(map(origin_of(folder).is_relative_to, doomed)):
            freed += _size(path for path in folder.iterdir() if not path.is_symlink())
            shutil.rmtree(folder)
    return freed


def _gguf_files(repository: Repository, tag: str) -> list[Path]:
    """In every revision. An mmproj file serves the other types too."""
    names = [name for name in choose_gguf(repository, tag) if not is_projector(name)] if repository.names() else []
    return [snapshot / name for snapshot in repository.root.glob("snapshots/*") for name in names]


def _remove_files(repository: Repository, paths: list[Path]) -> None:
    """The hub's client knows which contents other files still link to."""
    from huggingface_hub import scan_cache_dir

    cache, resolved = scan_cache_dir(repository.root.parent), {path.parent.resolve() / path.name for path in paths}
    files = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    cache.delete_files(*(file for file in files if file.file_path in resolved)).execute()
    if left := next(filter(Path.exists, paths), None):
        fix = f"Check its permissions, or remove all of {repository.name}."
        raise OutpostError(f"{left} could not be removed by itself.", fix)


def _remove_repository(repository: Repository) -> None:
    """The hub's client goes first, as it may keep contents in a store that repositories share."""
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir(repository.root.parent)
    own = [each for each in cache.repos if each.repo_path.name == repository.root.name]
    commits = [revision.commit_hash for each in own for revision in each.revisions]
    others = {revision.commit_hash for each in cache.repos - set(own) for revision in each.revisions}
    cache.delete_revisions(*set(commits) - others).execute()
    if repository.root.exists():
        shutil.rmtree(repository.root)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in {path.resolve() for path in paths} if path.is_file())
