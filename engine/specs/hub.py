"""Turns what a user names into a local folder in transformers' form. What is in the cache is used without the network.

The name is a folder, a GGUF file, or a repository on the hub. It may hold a whole model, or an adapter for another.
"""

import logging
import re
from dataclasses import dataclass, field, replace
from enum import IntEnum
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from engine.errors import OutpostError
from engine.paths import expanded
from engine.specs import files as named
from engine.specs.adapter import base_of
from engine.specs.assembly import Assembly, origin_of, require_torch
from engine.specs.files import CheckpointFiles, shard_names
from engine.specs.gguf.folder import assemble_gguf, choose_gguf, is_gguf
from engine.specs.misnamed import refuse_other_formats, refuse_parent
from engine.specs.repository import Folder, Repository

log = logging.getLogger(__name__)

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/[\w.-]+)?)(:(?P<tag>[\w.-]+))?")
ADAPTER_BESIDE_WEIGHTS = (
    "%s holds a whole model and an adapter, which is added to it. "
    f"If the model has it merged already, remove {named.ADAPTER_CONFIG}."
)


class Need(IntEnum):
    """How much is downloaded. Each takes in those before it."""

    NOTHING = 0
    CONFIG = 1
    SMALL_FILES = 2
    WEIGHTS = 3


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    assemblies: Path = field(default_factory=lambda: Path.home() / ".cache" / "outpost" / "models")
    """Where folders are put together for models that have another form."""

    @property
    def path(self) -> Path:
        """Where it is, if the name is no hub's."""
        return expanded(self.name)

    def cached(self) -> Path | None:
        """The folder, if the model's config is on this machine."""
        return self._resolve(Need.NOTHING)

    def config(self) -> Path:
        """A folder with at least config.json, and the weight index if there is one."""
        return self._provide(Need.CONFIG)

    def fetch(self, weights: bool = True, tokenizer: bool = True) -> Path:
        return self._provide(Need.WEIGHTS if weights else Need.SMALL_FILES if tokenizer else Need.CONFIG)

    def assembled(self) -> Path | None:
        """The folder that was put together for it, if it needs one and has it."""
        folder = self.cached() if self.path.exists() or HUB_NAME.fullmatch(self.name) else None
        if folder and origin_of(folder) == folder and CheckpointFiles(folder).missing_shards():
            folder = Assembly(self.assemblies, folder).folder  # where torch's files were converted
        return folder if folder and origin_of(folder) != folder else None

    def fetch_adapter(self) -> Path:
        """A folder with an adapter's own files, and none of its base's."""
        origin = self._origin(Need.WEIGHTS)
        if named.ADAPTER_CONFIG not in origin.names():
            refuse_parent(self.name, origin.folder, (named.ADAPTER_CONFIG,))
            raise OutpostError(f"{self.name} holds no {named.ADAPTER_CONFIG}.", "Give a folder that PEFT saved.")
        origin.get([named.ADAPTER_CONFIG])
        return self._assemble(origin, self._get_adapter(origin, Need.WEIGHTS), base=None)

    def check_weights(self) -> None:
        """Refuses, without fetching them, weights that would not load. A config alone passes: it can be planned."""
        origin = self._origin(Need.NOTHING)
        if not self._gguf_files(origin):
            self._weight_files(origin)

    def repository(self) -> Repository | None:
        """None for what is not on the hub."""
        if self.path.exists():
            return None
        if not (parts := HUB_NAME.fullmatch(self.name)) or parts["repository"].endswith(".gguf"):
            kind = "file" if self.name.endswith(".gguf") else "folder"
            fix = "Give a model's folder, a GGUF file, or a hub name: owner/model, or owner/model:Q4_K_M."
            raise OutpostError(f"There is no {kind} {self.name}.", fix)
        return Repository(parts["repository"], self.revision, self.download_dir)

    def _provide(self, need: Need) -> Path:
        if folder := self._resolve(need):
            return folder
        raise OutpostError(f"{self.name} has no config.json.", "Choose a model in transformers' format, or GGUF.")

    def _origin(self, need: Need) -> Folder:
        repository = self.repository()
        if repository is None:
            path = self.path.absolute()
            if path.is_file() and path.suffix.lower() != ".gguf":
                raise OutpostError(f"{self.name} is a file.", "Give the folder that holds config.json and the weights.")
            return Folder(path if path.is_dir() else path.parent)
        files = CheckpointFiles(repository.folder)
        if need == Need.NOTHING or (need == Need.CONFIG and files.config_path.exists()):
            return repository
        if not repository.holds_weights and (need == Need.WEIGHTS or not repository.names()):
            repository.ask(latest=True)
        elif not repository.listed:  # Another program filled this cache, and may have had no use for some files.
            try:
                repository.ask(latest=False)
            except OutpostError as error:
                if need == Need.WEIGHTS and files.config_path.exists() and files.missing_shards():
                    raise
                log.debug("%s is used as it is. %s", self.name, error.cause)
        return repository

    def _resolve(self, need: Need) -> Path | None:
        origin = self._origin(need)
        if chosen := self._gguf_files(origin):
            if need >= Need.WEIGHTS:
                origin.get(chosen)
            return assemble_gguf(origin, chosen, self.assemblies, may_download=need > Need.NOTHING)
        if need >= Need.CONFIG:
            origin.get(name for name in origin.names() if name in named.DESCRIPTIONS)
        if need >= Need.SMALL_FILES:
            self._get_small_files(origin)

        weights, base = self._weight_files(origin) if need == Need.WEIGHTS else [], None
        origin.get(weights)
        pickles = {named.WEIGHTS: weights} if weights and weights[0].endswith(".bin") else {}
        if (origin.folder / named.ADAPTER_CONFIG).exists():
            pickles |= self._get_adapter(origin, need)
            if set(origin.names()) & set(named.WHOLE_MODELS):
                if need == Need.WEIGHTS:
                    log.warning(ADAPTER_BESIDE_WEIGHTS, self.name)
            elif not (base := self._base(origin, need)):
                return None
        if not base and not (origin.folder / named.CONFIG).exists():
            if need > Need.NOTHING:
                self._weight_files(origin)
            if isinstance(origin, Repository):
                return None
            if need > Need.NOTHING:
                refuse_parent(self.name, origin.folder)
            return origin.folder
        if need == Need.WEIGHTS and not (base or weights) and isinstance(origin, Repository):
            raise OutpostError(f"{self.name} has no weights.", "Choose a model with safetensors weights.")
        return self._assemble(origin, pickles, base)

    def _gguf_files(self, origin: Folder) -> list[str]:
        path = self.path
        if path.is_file():
            return choose_gguf(origin, path.name)
        if isinstance(origin, Repository) and (tag := self.name.partition(":")[2]):
            return choose_gguf(origin, tag) if origin.names() else []
        names = origin.names()
        if set(names) & {*named.WHOLE_MODELS, named.ADAPTER_CONFIG}:
            return []
        return choose_gguf(origin, None) if any(map(is_gguf, names)) else []

    def _get_small_files(self, origin: Folder) -> None:
        at_top = [name for name in origin.names() if name.count("/") == 0]  # Folders hold exports to other formats.
        wanted = [name for name in at_top if any(fnmatch(name, pattern) for pattern in named.SMALL_FILES)]
        wanted += [name for name in origin.names() if fnmatch(name, named.FURTHER_TEMPLATES)]
        if not all((origin.folder / name).exists() for name in wanted):
            log.info("Downloading %s.", self.name)
            origin.get(wanted)
            log.info("Its licence: %s. See https://huggingface.co/%s.", licence(card_facts(origin.folder)), origin.name)

    def _weight_files(self, origin: Folder) -> list[str]:
        """Those of a whole model, in transformers' order of preference."""
        names = origin.names()
        for name in filter(names.__contains__, named.WHOLE_MODELS):
            if name in (named.PICKLE, named.PICKLE_INDEX):
                require_torch(self.name, named.PICKLE)
            is_index = name in (named.INDEX, named.PICKLE_INDEX) and (origin.folder / name).exists()
            return shard_names(origin.folder / name) if is_index else [name]
        if named.ADAPTER_CONFIG not in names:
            refuse_other_formats(self.name, names)
        return []

    def _get_adapter(self, origin: Folder, need: Need) -> dict[str, list[str]]:
        """Returns what is to be converted."""
        names = origin.names()
        stored = next((name for name in (named.ADAPTER_WEIGHTS, named.ADAPTER_PICKLE) if name in names), None)
        if stored is None:
            cause = f"{self.name} holds {named.ADAPTER_CONFIG}, but not {named.ADAPTER_WEIGHTS}."
            raise OutpostError(cause, "Copy the adapter's weights there. If it is merged already, remove its config.")
        if stored == named.ADAPTER_PICKLE:
            require_torch(self.name, stored)
        if need < Need.WEIGHTS:
            return {}
        origin.get([stored])
        return {named.ADAPTER_WEIGHTS: [stored]} if stored == named.ADAPTER_PICKLE else {}

    def _base(self, origin: Folder, need: Need) -> Path | None:
        name, revision = base_of(origin.folder)
        base = replace(self, name=name, revision=revision)
        try:
            if named.ADAPTER_CONFIG in base._origin(need).names():
                raise OutpostError(f"{name} holds an adapter too.")
            base.check_weights()
            return base._resolve(need)
        except OutpostError as error:
            fix = f"{error.fix} To name another base, set base_model_name_or_path in {named.ADAPTER_CONFIG}."
            raise OutpostError(f"{self.name} is an adapter for {name}. {error.cause}", fix.strip()) from error

    def _assemble(self, origin: Folder, pickles: dict[str, list[str]], base: Path | None) -> Path:
        if not (pickles or base):
            return origin.folder
        own = {path.name: path for path in origin.folder.iterdir() if not path.name.endswith(".bin")}
        links = named.with_adapter(base, own) if base else own
        assembly = Assembly(self.assemblies, origin.folder)
        with assembly.changing():
            assembly.link({name: path for name, path in links.items() if not name.startswith(".")})
            if named.INDEX in links and named.WEIGHTS not in links:  # An earlier conversion would hide the shards.
                (assembly.folder / named.WEIGHTS).unlink(missing_ok=True)
            for name, sources in pickles.items():
                assembly.convert([origin.folder / source for source in sources], name)
        return assembly.folder


def card_facts(folder: Path) -> dict[str, Any]:
    return CheckpointFiles(folder).card()


def licence(facts: dict[str, Any], otherwise: str = "not stated") -> str:
    stated = facts.get("license_name") or facts.get("license") or otherwise
    return ", ".join(map(str, stated if isinstance(stated, list) else [stated]))


def stored_bytes(folder: Path) -> int | None:
    return CheckpointFiles(folder).stored_bytes()
