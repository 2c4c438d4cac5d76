"""A recipe describes a kind of machine. This module reads, merges and validates the YAML files."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from packaging.requirements import Requirement
from pydantic import AfterValidator, Field, field_validator

from engine.config import Quantization, Runtime
from engine.paths import expanded
from toolkit.paths import data_root
from toolkit.schema import Size, Strict, UsageError, nearest, validate
from toolkit.settings import Settings

FORMAT = 1
SECTIONS = ("memory", "settings", "boards", "container", "torch", "extras")
TORCH_KEYS = {
    *("torch", "constraints", "memory.host_overhead", "memory.gpu_overhead"),
    *("container.base_image", "container.packages", "container.libraries"),
}


def parse_architecture(text: str) -> str:
    """Takes the spellings of nvcc, CMake and torch: sm_87, 87-real, 8.7."""
    name = re.sub(r"^(sm|compute)_?|-real$|\.", "", text.strip().lower())
    if not re.fullmatch(r"([89]|1\d)\d[af]?", name):
        raise ValueError("Give an architecture from 80 up, such as 87 or 90a")
    return name


def parse_cuda(text: str) -> str:
    if not re.fullmatch(r"(1[2-9]|[2-9]\d)\.\d+", text):
        raise ValueError("Give a CUDA release from 12.0 up, such as 12.6")
    return text


Architecture = Annotated[str, AfterValidator(parse_architecture)]
Cuda = Annotated[str, AfterValidator(parse_cuda)]
PipRequirement = Annotated[str, AfterValidator(lambda text: str(Requirement(text)))]
Backend = Literal["cuda", "triton", "flashinfer", "cpu", "reference"]


class Match(Strict):
    """How a machine is recognised. Of the built-in recipes that match, the one with the most conditions wins."""

    architectures: tuple[Architecture, ...] = ()
    min_l4t: int | None = None
    max_l4t: int | None = None


class Torch(Strict):
    requirement: PipRequirement
    index_url: str | None = None


class OlderDriver(Strict):
    """Replaces the recipe's own values where the driver is from an earlier major release of CUDA."""

    cuda: Cuda
    torch: Torch


class Container(Strict):
    base_image: str
    driver_base_image: str | None = None
    """The base of the image with no torch, if it is another. That image takes no `packages` or `libraries`."""
    platform: str | None = None
    gpu_flags: tuple[str, ...] = ()
    l4t: str = Field(default="", pattern=r"^(\d+\+?)?$")
    """The major release of a Jetson's system that the image runs on. With a +, later ones too."""
    packages: tuple[str, ...] = ()
    """For apt."""
    libraries: tuple[PipRequirement, ...] = ()
    """Wheels whose shared libraries torch needs. Their own dependencies are left out."""


class Memory(Strict):
    unified: bool | None = None
    """Whether GPU and host memory come out of one budget. None asks the device."""
    fraction: float = Field(0.9, gt=0, le=1)
    reserve: Size = 0
    kv_limit: Size | None = None
    host_overhead: Size
    gpu_overhead: Size = 0
    """Both are the torch runtime's."""


class Configured(Strict):
    settings: Settings = Field(default_factory=Settings)

    @field_validator("settings")
    @classmethod
    def _not_circular(cls, settings: Settings) -> Settings:
        if settings.recipe or settings.board:
            raise ValueError("Leave out 'recipe' and 'board': they choose these settings")
        return settings


class Board(Configured):
    modules: tuple[str, ...] = ()
    gpu_names: tuple[str, ...] = ()
    memory: Size
    """As the system reports it, which is less than the label says."""
    system_memory: Size = 0
    """What `plan --board` assumes to be in use already."""
    sms: int = Field(gt=0)
    bandwidth_gbps: float = Field(gt=0)
    gpu_mhz: int | None = Field(None, gt=0)
    """An Orin's clock in its fastest power mode."""
    default_model_quantization: Quantization | None = None
    """What makes the default model fit. A model that the user names is left as it is."""


class Recipe(Configured):
    format: int = FORMAT
    name: str
    description: str = ""
    extends: str | None = None
    match: Match = Field(default_factory=Match)
    device: Literal["cpu", "cuda"]
    runtime: Runtime = "torch"
    """What `--runtime auto` takes, unless the model or a flag needs torch."""
    cuda: Cuda | None = None
    architectures: tuple[Architecture, ...] = ()
    """Empty means that of the GPU at hand."""
    torch: Torch
    older_driver: OlderDriver | None = None
    constraints: tuple[PipRequirement, ...] = ()
    extras: dict[str, tuple[PipRequirement, ...]] = Field(default_factory=dict)
    container: Container | None = None
    memory: Memory
    backends: tuple[Backend, ...] = Field(min_length=1)
    required_backends: tuple[Backend, ...] = ()
    boards: dict[str, Board] = Field(default_factory=dict)


def builtin_names() -> list[str]:
    return sorted(path.stem for path in (data_root() / "recipes").glob("*.yaml"))


def builtin_recipes() -> list[Recipe]:
    return [load_recipe(name) for name in builtin_names()]


def load_recipe(name: str) -> Recipe:
    """A built-in recipe by name, or the user's by path."""
    return _load(_locate(name, Path()), ())[1]


def _locate(name: str, beside: Path) -> Path:
    if name in builtin_names():
        return data_root() / "recipes" / f"{name}.yaml"
    path = beside / expanded(name)
    if path.is_file() or "/" in name or path.suffix in (".yaml", ".yml"):
        return path
    raise UsageError(f"There is no recipe {name!r}.", nearest(name, builtin_names()))


def _load(path: Path, children: tuple[Path, ...]) -> tuple[dict[str, Any], Recipe]:
    """Validates each file of a chain as it is merged, so that an error names the file that has it."""
    if path.resolve() in children:
        raise UsageError(f"{path} extends itself.", "Make one file of the chain extend a built-in recipe.")
    own = _read(path)
    values: dict[str, Any] = {}
    if isinstance(parent := own.get("extends"), str):
        try:
            parent_path = _locate(parent, path.parent)
        except UsageError as error:
            raise UsageError(f"{path}: 'extends': {error.cause}", error.fix) from None
        values = _load(parent_path, (*children, path.resolve()))[0]
    values.pop("match", None)
    if path.parent != data_root() / "recipes" and isinstance(settings := own.get("settings"), dict):
        _yield_to(settings, values.get("boards", {}))
    if path.parent != data_root() / "recipes" and _describes_torch(own):
        values.pop("runtime", None)
    if_missing = _misspelt_board(own.get("boards"), values.get("boards", {})) if parent else _start_from_a_recipe()
    values = _merge(values, {"name": path.stem} | own)
    recipe = validate(Recipe, values, str(path), if_missing)
    if recipe.device == "cuda" and recipe.cuda is None:
        raise UsageError(f"{path}: 'cuda' is missing.", "Name the CUDA release to build with, such as 12.6.")
    return values, recipe


def _start_from_a_recipe() -> str:
    return f"Add it, or inherit it with a line such as `extends: orin`. Built in: {', '.join(builtin_names())}."


def _misspelt_board(own: object, inherited: dict[str, Any]) -> str | None:
    """Such a board is a new one, which lacks what every board needs."""
    if not isinstance(own, dict):
        return None
    for name in own:
        if name not in inherited and (close := difflib.get_close_matches(str(name).lower(), inherited, n=1)):
            return f"Add it. Or, for the board {name!r}, did you mean {close[0]!r}?"
    return None


def _yield_to(settings: dict[str, Any], inherited_boards: dict[str, Any]) -> None:
    """What a user's own file sets must not lose to a board that it merely inherits."""
    for board in inherited_boards.values():
        for name in settings:
            board.get("settings", {}).pop(name, None)
        if "model_path" in settings:
            board.pop("default_model_quantization", None)


def _describes_torch(own: dict[str, Any]) -> bool:
    """A user's file that sets what only the torch runtime reads must not lose that to an inherited runtime."""
    nested = {f"{section}.{key}" for section, keys in own.items() if isinstance(keys, dict) for key in keys}
    return not TORCH_KEYS.isdisjoint({*own, *nested})


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge, anything else replaces, and null removes."""
    merged = dict(base)
    for key, value in own.items():
        inherited = merged.get(key)
        if isinstance(value, dict):
            merged[key] = _merge(inherited if isinstance(inherited, dict) else {}, value)
        elif value is None and key in merged:
            del merged[key]
        else:
            merged[key] = value
    return merged


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(
            f"Cannot read the recipe {path}: {error}", "Correct the path or the file; indent with spaces."
        ) from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a mapping of keys.", "Start it with a line such as `extends: orin`.")
    if str(content.get("format", FORMAT)) != str(FORMAT):
        raise UsageError(
            f"{path} has format {content['format']}; this release reads format {FORMAT}.",
            "Upgrade Outpost, or correct the 'format' line.",
        )
    return content


def _is_blank(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null" and not node.value


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Leaves scalars as text for the schema to convert: YAML would read CUDA 12.10 as 12.1."""

    yaml_implicit_resolvers: ClassVar = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.append(key.value)
        # A section whose lines are all commented out is null to YAML, but is not meant to remove what is inherited.
        node.value = [(key, value) for key, value in node.value if not (_is_blank(value) and key.value in SECTIONS)]
        return super().construct_mapping(node, deep)
