"""Where bundles are installed.

    blobs/         every file, once
    releases/ID/   a bundle's manifest, and hard links that give its files their names
    state.json     the current and the previous ID
    history.json   which answered, and which failed
    toolkit.sh     an installed bundle's installer, which here runs any command

An install only adds files until all is in place. Replacing state.json is the switch.
"""

import fcntl
import filecmp
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

import toolkit
from engine.errors import OutpostError
from toolkit.advice import refusal
from toolkit.containers.archive import load_image
from toolkit.containers.blobs import Blob, Blobs, read_file, sync_folder, write_atomically
from toolkit.containers.bundle import damaged, verify_blobs, writing_to
from toolkit.containers.daemon import Daemon, explained
from toolkit.containers.description import (
    BUNDLE_LABEL,
    BUNDLE_VARIABLE,
    SETTINGS_LABEL,
    STORE_LABEL,
    Launch,
    absolute,
    with_absolute_paths,
)
from toolkit.containers.extras import Extra, as_settings, extras_of
from toolkit.containers.history import HISTORY, History
from toolkit.containers.installer import INSTALLER, read_installer
from toolkit.containers.manifest import MANIFEST, MODEL, RECIPE, TEMPLATE, Manifest, read_manifest, write_manifest
from toolkit.containers.progress import Progress
from toolkit.containers.servers import Server, list_servers
from toolkit.launch import plan_model
from toolkit.schema import MIB, Strict, UsageError, format_size, validate
from toolkit.settings import Settings
from toolkit.target import choose_target

log = logging.getLogger(__name__)

STATE = "state.json"
LAUNCHER = "toolkit.sh"
HEADROOM = 256 * MIB
"""The engine needs some disk to start any container, the previous deployment's too."""
REPAIR = "Install a full bundle again, which repairs it, or run: toolkit bundle rollback"

BundleId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


class State(Strict):
    format: Literal[1] = 1
    current: BundleId | None = None
    previous: BundleId | None = None


@dataclass(frozen=True)
class Release:
    """An installed bundle."""

    id: str
    manifest: Manifest
    folder: Path
    blobs: Blobs

    @property
    def image_name(self) -> str:
        return self.manifest.image.local_name

    def settings(self, asked: Settings) -> Settings:
        """The user's, over the bundle's. Their models and adapters join the bundle's, or replace those of a name."""
        if asked.model_path or asked.recipe:
            fix = "Leave out the model and --recipe, and unset TOOLKIT_MODEL_PATH and TOOLKIT_RECIPE."
            raise UsageError("A bundle brings its own model and recipe.", fix)
        paths = {"model_path": MODEL, "recipe": RECIPE}
        if TEMPLATE in self.manifest.files:
            paths["chat_template"] = TEMPLATE
        values = self.manifest.settings | {key: str(self.folder / name) for key, name in paths.items()}
        bundled = [Extra(each.setting, each.name, str(self.folder / each.folder)) for each in self.manifest.extras]
        extras = as_settings([*bundled, *extras_of(asked)])
        where = f"The bundle {self.id}"
        return validate(Settings, extras, where).over(asked, validate(Settings, values, where))

    def mark(self, launch: Launch, asked: Settings) -> Launch:
        """The container says which bundle it serves, and what a successor should be given too."""
        chosen = {name: value for name, value in with_absolute_paths(asked).items() if name != "api_key"}
        store = self.blobs.folder.parent.resolve()
        labels = {BUNDLE_LABEL: self.id, STORE_LABEL: str(store), SETTINGS_LABEL: json.dumps(chosen)}
        return replace(launch, labels=labels, environment=launch.environment | {BUNDLE_VARIABLE: self.id})

    def check(self, contents: bool = True) -> None:
        what = f"The installed bundle {self.id}"
        verify_blobs(self.blobs, self.manifest.blobs, what, REPAIR, contents)
        for name, blob in self.manifest.files.items():
            # A copy of the store has files in place of the links.
            path = self.folder / name
            linked = path.exists() and path.samefile(self.blobs.path(blob))
            if not linked and not (path.exists() and filecmp.cmp(path, self.blobs.path(blob), shallow=not contents)):
                raise OutpostError(f"{what} is damaged: {path} is missing or was changed.", REPAIR)

    def ensure_image(self, daemon: Daemon, checked: bool = False) -> str:
        """The store has the image too, so a pruned engine is no loss."""
        if daemon.inspect("image", self.image_name) is None:
            if not checked:
                self.check()
            load_image(daemon, self.manifest.image, self.blobs, self.image_name)
        return self.image_name


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = absolute(folder or Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "outpost"))
        self.blobs = Blobs(self.folder / "blobs")

    def state(self) -> State:
        if not (path := self.folder / STATE).exists():
            return State()
        try:
            return State.model_validate_json(path.read_bytes())
        except ValueError as error:
            fix = "If a later release wrote it, upgrade Outpost. If not, put just {} in it and install a bundle again."
            raise OutpostError(f"{path} cannot be read.", fix) from error

    def current(self) -> Release:
        if (current := self.state().current) is None:
            raise OutpostError(f"No bundle is installed in {self.folder}.", "toolkit bundle install FOLDER")
        return self.release(current)

    def previous(self) -> Release:
        if (previous := self.state().previous) is None:
            raise OutpostError(f"{self.folder} has no earlier bundle to return to.", "Install the one that you want.")
        return self.release(previous)

    def history(self) -> History:
        try:
            return History.model_validate_json((self.folder / HISTORY).read_bytes())
        except FileNotFoundError:
            return History()
        except ValueError:  # A damaged record must not stand in the way of an install.
            log.warning("%s cannot be read, and counts as empty.", self.folder / HISTORY)
            return History()

    def record(self, history: History) -> None:
        with writing_to(self.folder):
            write_atomically(self.folder / HISTORY, history.model_dump_json().encode())

    def servers(self, daemon: Daemon) -> list[Server]:
        """Those of its bundles. A container from an earlier release does not name its store."""
        own, installed = str(self.folder.resolve()), {folder.name for folder in self.folder.glob("releases/*")}
        servers = list_servers(daemon)
        return [each for each in servers if each.bundle in installed and each.labels.get(STORE_LABEL, own) == own]

    def admit(self, bundle: Path) -> tuple[Release, dict[str, bytes]]:
        """What a bundle that suits this machine would become here, and its files that are not blobs."""
        bundle_id, manifest, content = read_manifest(bundle)
        _require_board(manifest)
        files = {MANIFEST: content}
        if installer := read_installer(bundle):
            files[INSTALLER] = installer
        return Release(bundle_id, manifest, self.folder / "releases" / bundle_id, self.blobs), files

    def add(self, daemon: Daemon, bundle: Path, release: Release, files: dict[str, bytes]) -> None:
        """Copies the bundle and loads its image. Nothing that is in use changes."""
        try:
            with writing_to(self.folder):
                self._require_space(daemon, release)
                copied = self._copy(Blobs(bundle / "blobs"), release.manifest)
                self._relink(copied)
                self._link(release, files)
                _require_memory(release)
                release.ensure_image(daemon, checked=True)
        except OutpostError as error:
            # What was copied stays for the next try, unless its space is what the running deployment lacks.
            if "no space left" in error.cause:
                self.collect(daemon)
            raise

    def make_current(self, bundle_id: str) -> None:
        """The previous one is then the last that answered, rather than one that was only installed."""
        state, last_good = self.state(), self.history().last_good(besides=bundle_id)
        with writing_to(self.folder):
            if state.current != bundle_id:
                installed = last_good and (self.folder / "releases" / last_good).is_dir()
                self._switch(State(current=bundle_id, previous=last_good if installed else state.current))
            self._renew_launcher()

    def _renew_launcher(self) -> None:
        """It must run an image that stays, and one that is known to work comes first."""
        state, answered = self.state(), self.history().answered
        ids = filter(None, (answered.id if answered else None, state.current, state.previous))
        scripts = (self.folder / "releases" / each / INSTALLER for each in ids)
        if script := next(filter(Path.is_file, scripts), None):
            write_atomically(self.folder / LAUNCHER, script.read_bytes())
        else:
            (self.folder / LAUNCHER).unlink(missing_ok=True)

    def release(self, bundle_id: str) -> Release:
        folder = self.folder / "releases" / bundle_id
        try:
            return Release(bundle_id, read_manifest(folder)[1], folder, self.blobs)
        except OutpostError as error:
            raise OutpostError(error.cause, REPAIR) from error

    def _switch(self, state: State) -> None:
        write_atomically(self.folder / STATE, state.model_dump_json().encode())

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        # The container's user must be able to read what root installs.
        umask = os.umask(0o022)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                if not wait:
                    cause = f"Another install is at work in {self.folder}."
                    raise OutpostError(cause, "Wait for it to end.") from error
                log.info("Waiting for the install that is at work in %s.", self.folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not (self.folder / STATE).exists():
                # Unused files are deleted from a store, so somebody's folder must never become one.
                if set(os.listdir(self.folder)) - {f"{STATE}.partial", "lost+found"}:
                    raise OutpostError(f"{self.folder} is neither a store nor empty.", "Give --store a new folder.")
                with writing_to(self.folder):
                    self._switch(State())
            yield
        finally:
            os.umask(umask)
            os.close(descriptor)

    def _require_space(self, daemon: Daemon, release: Release) -> None:
        manifest = release.manifest
        needs = {self.folder: sum(blob.size for blob in manifest.blobs if not self.blobs.has(blob))}
        root = Path(daemon.info.get("DockerRootDir") or "/")
        if daemon.inspect("image", release.image_name) is None and os.path.exists(root):
            # The engine unpacks the whole archive, and then each layer that it lacks.
            layers = set(manifest.image.files.values())
            if current := self.state().current:
                with suppress(OutpostError):  # A damaged deployment must not stand in the way of its repair.
                    if daemon.inspect("image", (running := self.release(current)).image_name):
                        layers -= set(running.manifest.image.files.values())
            size = sum(blob.size for blob in (*manifest.image.files.values(), *layers))
            place = self.folder if root.stat().st_dev == self.folder.stat().st_dev else root
            needs[place] = needs.get(place, 0) + size
        for place, size in needs.items():
            if size and (free := shutil.disk_usage(place).free) < size + HEADROOM:
                raise OutpostError(
                    f"The bundle needs {format_size(size + HEADROOM)} of disk at {place}, "
                    f"and {format_size(free)} is free.",
                    "Free some space, or use a larger disk for --store or for the engine's data-root.",
                )

    def _copy(self, source: Blobs, manifest: Manifest) -> set[Blob]:
        """Returns the blobs that the store lacked, or held damaged."""
        carried = manifest.carried
        self.blobs.folder.mkdir(exist_ok=True)
        verify_blobs(source, carried, "The bundle", contents=False)
        with Progress("Checking what is installed") as progress:
            held = {blob for blob in manifest.blobs if self.blobs.is_sound(blob, progress)}
        if lacking := [name for blob, name in manifest.blobs.items() if blob not in held and blob not in carried]:
            raise OutpostError(
                f"This bundle holds only what changed since {manifest.since}, and the store lacks {lacking[0]}.",
                f"Install {manifest.since} first, or create a bundle without --since.",
            )
        with Progress("Copying", sum(blob.size for blob in carried)) as progress:
            for blob, name in carried.items():
                if blob in held:
                    sound = source.is_sound(blob, progress)
                else:
                    sound = self.blobs.add(read_file(source.path(blob), progress), blob) == blob
                if not sound:
                    raise damaged("The bundle", source, {blob: name})
        sync_folder(self.blobs.folder)
        return carried.keys() - held

    def _relink(self, copied: set[Blob]) -> None:
        """A repair replaces a blob, and the other releases that share it still link to the damaged one."""
        for folder in self.folder.glob("releases/*"):
            with suppress(OutpostError, OSError):  # One that is beyond repair must not stop this install.
                other = self.release(folder.name)
                if not copied.isdisjoint(other.manifest.files.values()):
                    self._link_files(other)

    def _link_files(self, release: Release) -> None:
        """Each step is atomic, since this may be a repair of the current release."""
        folders = {release.folder / parent for name in release.manifest.files for parent in Path(name).parents}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        partial = release.folder / "partial"
        for name, blob in release.manifest.files.items():
            partial.unlink(missing_ok=True)
            os.link(self.blobs.path(blob), partial)
            partial.replace(release.folder / name)
        partial.unlink(missing_ok=True)  # Renaming a link onto its twin leaves both.
        for folder in folders:
            sync_folder(folder)

    def _link(self, release: Release, files: dict[str, bytes]) -> None:
        self._link_files(release)
        if INSTALLER in files:
            write_atomically(release.folder / INSTALLER, files[INSTALLER])
        write_manifest(release.folder, files[MANIFEST])
        sync_folder(release.folder.parent)

    def _wanted(self, daemon: Daemon) -> set[str]:
        """One that failed stays too, since its mended successor may have been made --since it."""
        state, history = self.state(), self.history()
        names = {state.current, state.previous, *(each.id for each in (history.answered, history.failed) if each)}
        names |= {server.bundle for server in self.servers(daemon)}
        return {folder.name for folder in self.folder.glob("releases/*") if folder.name in names}

    def collect(self, daemon: Daemon) -> None:
        """Deletes what no wanted release uses. A failure here undoes no install."""
        try:
            kept = [self.release(name) for name in self._wanted(daemon)]
            images = set()
            for folder in set(self.folder.glob("releases/*")) - {release.folder for release in kept}:
                with suppress(OutpostError):  # An install that was cut short loaded no image.
                    images.add(self.release(folder.name).image_name)
                shutil.rmtree(folder)
            used = {self.blobs.path(blob) for release in kept for blob in release.manifest.blobs}
            for path in set(self.blobs.folder.glob("*")) - used:
                path.unlink()
            for name in images - {release.image_name for release in kept}:
                if daemon.inspect("image", name):
                    with explained(f"{name} stays"):
                        daemon.api.remove_image(name)
        except (OutpostError, OSError) as error:
            log.warning("Not all old files were removed. %s", error.cause if isinstance(error, OutpostError) else error)


def _require_board(manifest: Manifest) -> None:
    target = choose_target(Settings(recipe=None if manifest.traits.cuda else "cpu"))
    manifest.require_fit(target.machine)
    if manifest.board and target.board_name not in (None, manifest.board):
        cause = f"The bundle is for the board {manifest.board}, and this is {target.board_name}."
        raise OutpostError(cause, f"Create one with --board {target.board_name}.")


def _require_memory(release: Release) -> None:
    """By what the board has, as the deployment that is about to be replaced holds most of what is free."""
    target = choose_target(release.settings(Settings()))
    plannable = target.board and release.manifest.traits.version == toolkit.__version__
    if plannable and not (plan := plan_model(replace(target, on_board=False))).fits:
        raise refusal(plan)
