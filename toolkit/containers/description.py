"""One description of a server's container. `docker run`, the engines' APIs and the service files all render it."""

import csv
import io
import math
import os
import shlex
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from engine.errors import OutpostError
from engine.paths import expanded
from engine.specs.files import nested_files
from engine.specs.hub import ModelSource
from toolkit.containers.extras import as_settings, extras_of
from toolkit.containers.gpu import Flags
from toolkit.containers.image import recipe_text
from toolkit.launch import model_source
from toolkit.recipe import builtin_names
from toolkit.schema import GIB, MIB, UsageError
from toolkit.settings import Settings
from toolkit.target import Target

Network = Literal["host", "bridge"]

IMAGE_USER = 10001
MODELS = "/models"
BUNDLE_VARIABLE = "OUTPOST_BUNDLE"
"""Tells a server its bundle's id. Images of any release take a variable, where they would refuse a new flag."""
BUNDLE_LABEL = "outpost.bundle"
STORE_LABEL = "outpost.store"
SETTINGS_LABEL = "outpost.settings"
"""What was set over the bundle's own settings, as JSON. It holds no key."""
LOG_MIB, LOG_FILES = 10, 3
LOG_OPTIONS = {"max-size": f"{LOG_MIB}m", "max-file": str(LOG_FILES)}
"""For Docker's `local` driver. Podman keeps one file."""
DISCRETE_LIMIT = 16 * GIB
"""With a discrete GPU, weights only pass through the host's memory, one tensor at a time."""
STARTUP_BYTES = 256 * MIB
"""What the process holds by the time it plans, and so cannot count as free."""


@dataclass(frozen=True)
class Launch:
    image: str
    arguments: list[str]
    environment: dict[str, str]
    api_key: str | None
    mounts: dict[str, Path]
    """Read-only, by their place in the container."""
    gpu_flags: Flags
    user: str
    network: Network
    host: str
    port: int
    memory_limit: int
    stop_seconds: int
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"outpost-{self.port}"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def variables(self) -> dict[str, str]:
        """The address goes by variable, so that the image's health check knows it too."""
        listen = {"TOOLKIT_HOST": self.host if self.network == "host" else "0.0.0.0", "TOOLKIT_PORT": str(self.port)}
        from_flags = {name: value for name, _, value in (text.partition("=") for text in self.values("--env"))}
        return listen | from_flags | self.environment

    def values(self, flag: str) -> list[str]:
        return [value for name, value in self.gpu_flags if name == flag]

    def as_shell(self, engine: str, detach: bool) -> str:
        lifetime = ("--detach", "--restart", "unless-stopped") if detach else ("--rm",)
        logs = ["--log-driver", "k8s-file" if engine == "podman" else "local", "--log-opt", f"max-size={LOG_MIB}m"]
        if engine != "podman":
            logs += ["--log-opt", f"max-file={LOG_FILES}"]
        lines: list[tuple[str, ...]] = [
            (engine, "run", *lifetime),
            ("--name", self.name, "--user", self.user, "--cap-drop", "ALL", "--security-opt", "no-new-privileges"),
            ("--memory", str(self.memory_limit), "--stop-timeout", str(self.stop_seconds)),
            tuple(logs),
            *(("--label", f"{name}={value}") for name, value in self.labels.items()),
            ("--network", "host") if self.network == "host" else ("--publish", f"{self.address}:{self.port}"),
            tuple(word for pair in self.gpu_flags if pair[0] != "--env" for word in pair),
            *(("--env", f"{name}={value}") for name, value in self.variables.items()),
            ("--env", "TOOLKIT_API_KEY") if self.api_key else (),
            *(("--mount", _mount_text(source, place)) for place, source in self.mounts.items()),
            (self.image, *self.arguments),
        ]
        return " \\\n  ".join(shlex.join(line) for line in lines if line)


def plan_launch(
    target: Target, asked: Settings, image: str, flags: Flags, network: Network, cache: Path | None
) -> Launch:
    """`cache` is the host's model cache, to be mounted. Without one, the container downloads a hub model itself."""
    settings, name = target.settings, model_source(target).name
    require_one_rank(settings)
    # The recipe's other settings stay behind: inside, those of the board may yet replace them.
    values: dict[str, Any] = asked.given() | {
        "model_path": name,
        "board": target.board_name,
        "revision": settings.revision,
    }
    values |= {"recipe": None, "host": None, "port": None}
    environment: dict[str, str] = {}
    mounts: dict[str, Path] = {}
    if asked.recipe is None or asked.recipe in builtin_names():
        values["recipe"] = target.recipe.name
    else:
        environment["TOOLKIT_RECIPE_TEXT"] = recipe_text(target.recipe)
    if folder := _folder_to_mount(model_source(target), cache):
        mounts |= _folder_mounts(folder, "/model")
        values |= {"model_path": "/model", "served_model_name": settings.served_model_name or name}
    from_hub, extras = folder is None, []
    for index, extra in enumerate(extras_of(settings)):
        if folder := _folder_to_mount(extra.source(settings), cache, extra.is_adapter):
            place = f"/mnt/{extra.setting}/{index}"
            mounts |= _folder_mounts(folder, place)
            extras.append(extra.at(place))
        else:
            from_hub = True
            extras.append(extra)
    values |= as_settings(extras)
    values["download_dir"] = MODELS if from_hub else None
    if from_hub and cache:
        mounts[MODELS] = cache
    if cache or not from_hub:
        environment["HF_HUB_OFFLINE"] = "1"
    for key, given in (("kernel_pack", settings.kernel_pack), ("chat_template", template_file(settings))):
        if given:
            values[key] = f"/mnt/{key}{Path(given).suffix}"
            mounts[values[key]] = absolute(given).resolve()
    if settings.allowed_media_dir:  # Requests name these files by the host's paths.
        values["allowed_media_dir"] = [str(absolute(folder)) for folder in settings.allowed_media_dir]
        mounts |= {folder: Path(folder) for folder in values["allowed_media_dir"]}
    return Launch(
        image=image,
        arguments=["serve", *as_flags(values)],
        environment=environment,
        api_key=settings.api_key,
        mounts=mounts,
        gpu_flags=flags,
        user=_user(mounts),
        network=network,
        host=settings.host,
        port=settings.port,
        memory_limit=memory_limit(target),
        stop_seconds=stop_seconds(settings),
    )


def with_absolute_paths(asked: Settings) -> dict[str, Any]:
    """The values that were given, for a later run in another folder."""
    values = asked.given()
    paths = {key: values.get(key) for key in ("kernel_pack", "download_dir")} | {"chat_template": template_file(asked)}
    paths["model_path"] = asked.model_path if asked.model_path and is_folder(asked.model_path) else None
    paths["recipe"] = asked.recipe if asked.recipe not in builtin_names() else None
    values |= {key: str(absolute(path)) for key, path in paths.items() if path}
    values |= as_settings(each.at(absolute(each.path)) if is_folder(each.path) else each for each in extras_of(asked))
    if asked.allowed_media_dir:
        values["allowed_media_dir"] = [str(absolute(folder)) for folder in asked.allowed_media_dir]
    return values


def require_one_rank(settings: Settings) -> None:
    if settings.tp_size > 1:
        raise UsageError("A container is set up for one rank only.", "Pass --tp-size 1, or serve outside a container.")


def as_flags(values: dict[str, Any]) -> list[str]:
    return Settings.model_validate({name: value for name, value in values.items() if value is not None}).as_flags()


def memory_limit(target: Target) -> int:
    """A limit on the host's memory that leaves the plan its whole budget."""
    if not target.unified:
        return DISCRETE_LIMIT * target.settings.tp_size
    recipe, gpu = target.recipe, target.machine.gpu
    if target.settings.memory:
        limit = (target.settings.memory + STARTUP_BYTES) * target.settings.tp_size + target.reserve
    else:
        here = recipe.device == "cpu" or (gpu and gpu.integrated) or not recipe.boards
        unknown = target.machine.memory.total_bytes if here else max(board.memory for board in recipe.boards.values())
        limit = (target.board.memory if target.board else unknown or DISCRETE_LIMIT) - recipe.memory.reserve
    return math.ceil(limit / MIB) * MIB


def stop_seconds(settings: Settings) -> int:
    return math.ceil(settings.drain_timeout) + 10


def is_folder(model: str) -> bool:
    """It need not exist here: service files may be for another machine."""
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def template_file(settings: Settings) -> Path | None:
    name = settings.chat_template
    return absolute(name) if name and ("/" in name or "." in name or Path(name).is_file()) else None


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(expanded(path)))


def require_readable(launch: Launch, models: list[Path]) -> None:
    """The image's own user needs what root owns to be open to all.

    Whether a path exists is for the engine to say, as a bundle's installer does not see all of the host.
    """
    sources = [source for source in launch.mounts.values() if source.exists()]
    user = int(launch.user.split(":")[0])
    if user == 0:  # Root reads everything.
        return
    for path in (*sources, *(path for model in models for path in model.iterdir())):
        facts = path.stat()
        if facts.st_uid != user and not facts.st_mode & stat.S_IROTH and not path.name.startswith("."):
            fix = f"chmod -R a+rX {shlex.quote(str(path.resolve()))}"
            raise OutpostError(f"The container does not run as root, so it cannot read {path}.", fix)


def _user(mounts: dict[str, Path]) -> str:
    """The owner of the model's files, who can read them whatever their mode, unless that is root."""
    owner = next((source.stat() for source in mounts.values() if source.exists()), None)
    return f"{owner.st_uid}:{owner.st_gid or IMAGE_USER}" if owner and owner.st_uid else f"{IMAGE_USER}:{IMAGE_USER}"


def _folder_to_mount(source: ModelSource, cache: Path | None, adapter: bool = False) -> Path | None:
    """None for a hub name that the container finds in the cache, or downloads."""
    if not (cache or is_folder(source.name)):
        return None
    if adapter and (cache or absolute(source.name).exists()):
        return source.fetch_adapter()
    return source.assembled() or (absolute(source.name) if is_folder(source.name) else None)


def _folder_mounts(folder: Path, place: str) -> dict[str, Path]:
    """Links, such as those of the hub's snapshots, would point out of a mounted folder."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    if any(entry.is_symlink() for entry in entries):
        files = {entry.name: entry for entry in entries if entry.exists()} | nested_files(folder)
        replaced = {name.partition("/")[0] for name in files if "/" in name}
        return {f"{place}/{name}": path.resolve() for name, path in files.items() if name not in replaced}
    return {place: folder}


def _mount_text(source: Path, place: str) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(["type=bind", f"source={source}", f"target={place}", "readonly"])
    return text.getvalue().removesuffix("\r\n")
