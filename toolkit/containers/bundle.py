"""Creates and verifies bundles."""

import errno
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from engine.errors import OutpostError
from engine.specs.assembly import origin_of
from toolkit.also import further_paths
from toolkit.containers.archive import save_image
from toolkit.containers.blobs import Blob, Blobs, measure, read_file, sync_folder
from toolkit.containers.contents import adapter_files, model_files, read_licence
from toolkit.containers.daemon import connect
from toolkit.containers.description import is_folder, require_one_rank, template_file
from toolkit.containers.extras import extras_of
from toolkit.containers.gpu import gpu_flags
from toolkit.containers.image import recipe_text
from toolkit.containers.installer import INSTALLER, INSTALLER_CHECKSUM, write_installer
from toolkit.containers.manifest import (
    CHECKSUM,
    COPY_AGAIN,
    MODEL,
    RECIPE,
    TEMPLATE,
    Manifest,
    SavedExtra,
    lowest_format,
    read_manifest,
    write_manifest,
)
from toolkit.containers.progress import Progress
from toolkit.containers.registry import obtain_image
from toolkit.launch import model_source
from toolkit.schema import UsageError
from toolkit.settings import Settings
from toolkit.target import choose_target

log = logging.getLogger(__name__)

NOT_CARRIED = {"model_path", "recipe", "board", "revision", "download_dir", "api_key"}
REBUILD = "toolkit build --image"


def create_bundle(
    asked: Settings, output: Path, since: Path | None, image: str | None, registry: str | None
) -> tuple[str, Manifest]:
    target = choose_target(asked, for_driver=not asked.recipe)
    settings, source = target.settings, model_source(target)
    if settings.kernel_pack:
        raise UsageError("A bundle's kernels are those of its image.", "Leave out --kernel-pack.")
    unfinished = {"blobs", CHECKSUM, INSTALLER, INSTALLER_CHECKSUM, "lost+found"}
    if output.exists() and {entry.name.removesuffix(".partial") for entry in output.iterdir()} - unfinished:
        raise OutpostError(f"{output} is not empty.", "Give --output a new folder.")
    old_id, old, _ = read_manifest(since) if since else (None, None, b"")
    known = set(old.blobs if old else ())
    require_one_rank(settings)
    gpu_flags(target.recipe)
    daemon = connect()
    from toolkit.containers.preflight import require_servable  # Here, so that other commands start without the loader.

    require_servable(target)
    found = obtain_image(daemon, target, image, registry, for_here=False)
    folder = source.fetch(settings.load_format != "dummy", not settings.skip_tokenizer_init)
    own_files = model_files(source, folder, settings.load_format != "dummy")
    extras, paths = _gather_extras(settings)
    paths |= {f"{MODEL}/{name}": path for name, path in own_files.items()}
    carried = asked.given().keys() - NOT_CARRIED - {extra.setting for extra in extras}
    values = asked.model_dump(mode="json", include=carried)
    values["served_model_name"] = settings.served_model_name or (
        origin_of(folder).name if is_folder(source.name) else source.name
    )
    further_paths(settings.model_copy(update={"served_model_name": values["served_model_name"]}))  # No name twice.
    if template := template_file(settings):
        paths[TEMPLATE] = template
    if settings.api_key:
        log.warning("The API key stays out of the bundle. Set TOOLKIT_API_KEY where it is served.")
    for media in settings.allowed_media_dir:
        if not Path(media).is_absolute():
            log.warning("--allowed-media-dir %s depends on where the bundle is started. Give its whole path.", media)
    blobs = Blobs(output / "blobs")

    def keep(chunks: Iterable[bytes]) -> Blob:
        if (blob := blobs.add(chunks)) in known:
            blobs.path(blob).unlink()
        return blob

    with writing_to(output):
        blobs.folder.mkdir(parents=True, exist_ok=True)
        files = {RECIPE: keep([recipe_text(target.recipe).encode()])}
        with Progress("Adding the model", sum(path.stat().st_size for path in paths.values())) as progress:
            for name, path in paths.items():
                # Reading twice is cheaper than writing unchanged weights to a memory stick.
                blob = measure(read_file(path, progress)) if known else None
                files[name] = blob if blob in known else keep(read_file(path, Progress(name) if known else progress))
        if old and old.image.id == found.id.removeprefix("sha256:"):
            saved = old.image.model_copy(update={"name": found.name})
        else:
            saved = save_image(daemon, found, keep)
        manifest = Manifest(
            format=lowest_format(files),
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            recipe=target.recipe.name,
            board=asked.board,
            model=source.name,
            licence=read_licence(folder, own_files),
            settings=values,
            extras=extras,
            files=files,
            image=saved,
            since=old_id,
            omitted=tuple(sorted(blob.sha256 for blob in known & {*files.values(), *saved.files.values()})),
        )
        sync_folder(blobs.folder)
        if found.traits.installs:
            write_installer(output, saved, target.recipe)
        else:
            log.warning("The bundle gets no %s, as %s is too old. To renew it: %s", INSTALLER, found.name, REBUILD)
        return write_manifest(output, manifest.as_bytes()), manifest


def _gather_extras(settings: Settings) -> tuple[tuple[SavedExtra, ...], dict[str, Path]]:
    """Their entries in the manifest, and their files by their names in the bundle."""
    saved = []
    paths: dict[str, Path] = {}
    for index, extra in enumerate(extras_of(settings)):
        source, folder, place = extra.source(settings), extra.fetch(settings), f"extras/{index}"
        if extra.is_adapter:
            files = adapter_files(source, folder)
        else:
            files = model_files(source, folder, settings.load_format != "dummy")
        paths |= {f"{place}/{name}": path for name, path in files.items()}
        licence = read_licence(folder, files)
        saved.append(
            SavedExtra(setting=extra.setting, name=extra.name, model=extra.path, licence=licence, folder=place)
        )
    return tuple(saved), paths


def verify_blobs(
    blobs: Blobs, wanted: dict[Blob, str], what: str, fix: str = COPY_AGAIN, contents: bool = True
) -> None:
    with Progress("Verifying", sum(blob.size for blob in wanted)) as progress:
        sound = {blob for blob in wanted if (blobs.is_sound(blob, progress) if contents else blobs.has(blob))}
    if bad := [blob for blob in wanted if blob not in sound]:
        raise damaged(what, blobs, {blob: wanted[blob] for blob in bad}, fix)


def damaged(what: str, blobs: Blobs, bad: dict[Blob, str], fix: str = COPY_AGAIN) -> OutpostError:
    lines = []
    for blob, name in bad.items():
        size = blobs.path(blob).stat().st_size if blobs.path(blob).is_file() else None
        fault = "does not match its checksum" if size == blob.size else f"has {size} bytes, not {blob.size}"
        lines.append(f"  blobs/{blob.sha256} ({name}) {'is missing' if size is None else fault}")
    return OutpostError("\n".join([f"{what} is damaged:", *lines]), fix)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """A failed write names no file, and its cause is usually the disk."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OutpostError(f"There is no space left for {folder}.", "Free some, then try again.") from error
        if error.errno == errno.EFBIG:
            raise OutpostError(f"{folder} cannot take a file this large.", "Use exFAT or ext4, not FAT32.") from error
        raise
