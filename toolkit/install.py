"""Judges the installed torch against the recipe, and installs the right one."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from engine.errors import OutpostError
from engine.ops.cuda.pack import format_version, parse_version
from toolkit.host.software import TorchBuild, installed_torch, installed_version
from toolkit.host.source import run_tool
from toolkit.paths import cache_root, python_command
from toolkit.runtime import RuntimeChoice
from toolkit.schema import UsageError, nearest
from toolkit.target import Target
from toolkit.torch_libraries import apt_packages, library_wheels, link_into_torch, missing_libraries

OLDEST_TORCH = (2, 8)
TRANSFORMERS = "transformers>=5.17"
CONSTRAINTS = "outpost-constraints.txt"
IMAGE_RUNTIMES = "OUTPOST_IMAGE_RUNTIMES"
"""Set by an image: `driver`, or `driver,torch`."""


@dataclass(frozen=True)
class Setup:
    constraints_file: Path
    constraints: tuple[str, ...]
    steps: tuple[tuple[list[str], ...], ...]
    """Each step lists commands to try in turn, until one succeeds."""
    libraries: tuple[str, ...]
    """Wheels whose shared libraries are then linked into torch."""

    def as_shell(self) -> list[str]:
        write = f"printf '%s\\n' {shlex.join(self.constraints)} > {shlex.quote(str(self.constraints_file))}"
        return [write, *(" || ".join(map(shlex.join, step)) for step in self.steps)]


def setup_command(target: Target) -> str:
    if os.environ.get(IMAGE_RUNTIMES) == "driver":
        return "An image cannot run `toolkit setup`. Use the one with torch: toolkit serve --container --runtime torch"
    return "toolkit setup" + (f" --recipe {shlex.quote(target.settings.recipe)}" if target.settings.recipe else "")


def torch_problem(target: Target, torch: TorchBuild | None) -> OutpostError | None:
    recipe, driver, fix = target.recipe, target.machine.driver.cuda, setup_command(target)
    if torch is None:
        return OutpostError("torch is not installed.", _later_jetpack(target) or fix)
    try:
        if Version(torch.version).release < OLDEST_TORCH:
            return OutpostError(f"torch {torch.version} is older than {format_version(OLDEST_TORCH)}.", fix)
    except InvalidVersion:
        return OutpostError(f"torch has the unreadable version {torch.version!r}.", fix)
    if recipe.device == "cpu" or recipe.cuda is None:
        return None
    if torch.cuda is None:
        return OutpostError(f"torch {torch.version} was built without CUDA, so it cannot use the GPU.", fix)
    built, expected = parse_version(torch.cuda)[0], driver or parse_version(recipe.cuda)
    # A desktop driver runs builds for earlier releases too. Those do not know a Jetson's GPU.
    if built > expected[0] or (built < parse_version(recipe.cuda)[0] and (target.machine.jetson or not driver)):
        return OutpostError(
            f"torch {torch.version} was built for CUDA {torch.cuda}, but this machine has {format_version(expected)}.",
            fix,
        )
    return None


def require_runtime(target: Target, runtime: RuntimeChoice) -> None:
    if runtime.name == "torch" and (problem := torch_problem(target, installed_torch())):
        raise OutpostError(f"{problem.cause} The runtime is {runtime}.", problem.fix)


def transformers_problem(target: Target, version: str | None) -> OutpostError | None:
    if version is not None and not breaks(TRANSFORMERS, version):
        return None
    return OutpostError(
        f"Hosted models and --baseline need {TRANSFORMERS}; found {version or 'none'}.", setup_command(target)
    )


def require_transformers(target: Target) -> None:
    if problem := transformers_problem(target, installed_version("transformers")):
        raise problem


def import_problem(target: Target, error: str) -> OutpostError:
    cause, missing, recipe = f"torch does not import: {error}", missing_libraries(error), target.recipe
    if len(missing) > 1:
        cause += f". It also lacks {', '.join(missing[1:])}"
    fixes = []
    if recipe.cuda and target.machine.jetson and (packages := apt_packages(missing, recipe.cuda)):
        fixes.append(f"sudo apt-get install {' '.join(packages)}")
    if library_wheels(recipe) and any(name.startswith("libcudss") for name in missing):
        fixes.append(setup_command(target))
    return OutpostError(cause, " && ".join(fixes) or f"{setup_command(target)} --force")


def _later_jetpack(target: Target) -> str | None:
    """The fix where a Jetson is too old for the recipe's torch, which takes CUDA's libraries from the system."""
    recipe, driver = target.recipe, target.machine.driver.cuda
    if not (target.machine.jetson and recipe.cuda and driver and driver < parse_version(recipe.cuda)):
        return None
    return (
        f"Upgrade JetPack (on JetPack 6, to 6.1 or later): the recipe's torch needs CUDA {recipe.cuda}, "
        f"and this board has {format_version(driver)}. Then run: {setup_command(target)}"
    )


def plan_setup(target: Target, extras: Sequence[str] = (), index_url: str | None = None, force: bool = False) -> Setup:
    recipe, torch = target.recipe, installed_torch()
    for name in extras:
        if name not in recipe.extras:
            if name == "video":  # `build --image` takes it under the same flag.
                raise UsageError("Video is the same for every recipe, and needs only PyAV.", "pip install av")
            fix = nearest(name, recipe.extras) if recipe.extras else "Leave out --with."
            raise UsageError(f"The recipe {recipe.name} has no extra {name!r}.", fix)
    pip = [sys.executable, "-m", "pip", "install"]
    file = Path(sys.prefix if os.access(sys.prefix, os.W_OK) else cache_root(), CONSTRAINTS)
    steps: list[tuple[list[str], ...]] = []
    wanted = [requirement for name in extras for requirement in recipe.extras[name]]
    unmet = [text for text in recipe.constraints if breaks(text, installed_version(Requirement(text).name))]
    wanted += [*unmet, *_dependents(recipe.constraints, unmet)]
    if transformers_problem(target, installed_version("transformers")):
        wanted.append(TRANSFORMERS)
    if torch and not force and not torch_problem(target, torch):
        pin = f"torch=={installed_version('torch') or torch.version}"
        libraries = library_wheels(recipe) if library_wheels(recipe) and _import_error() else ()
    elif (upgrade := _later_jetpack(target)) and not index_url:
        raise OutpostError("The recipe has no torch for this JetPack. The driver runtime needs none.", upgrade)
    else:
        libraries = library_wheels(recipe)
        pin, index_url = recipe.torch.requirement, index_url or recipe.torch.index_url
        # Only torch comes from the vendor's index. The wrong build can bear the same number, hence the reinstall.
        fetch = [*pip, "--no-deps", *(["--force-reinstall"] if torch else []), pin]
        if index_url is None:
            steps.append((fetch,))
        elif "+" in pin:
            # A label such as +cpu names one build, so a mirror or wheelhouse that pip knows may supply it.
            steps.append((fetch, [*fetch, "--index-url", index_url]))
        else:
            steps.append(([*fetch, "--index-url", index_url],))
        wanted.insert(0, "torch")
    if wanted:
        steps.append(([*pip, "--constraint", str(file), *wanted],))
    if libraries:  # Their dependencies are CUDA's libraries for servers, which fail on a Jetson.
        steps.append(([*pip, "--no-deps", *libraries],))
    return Setup(file, (pin, *recipe.constraints), tuple(steps), libraries)


def _dependents(constraints: Sequence[str], unmet: Sequence[str]) -> Iterator[str]:
    """Outpost's own dependencies that a change of NumPy, say, may break or has broken. pip mends only what is named."""
    constrained = {Requirement(text).name for text in constraints}
    changing = {Requirement(text).name for text in unmet}
    for own in _needs_of("outpost-toolkit"):
        needs = [need for need in _needs_of(own.name) if need.name in constrained]
        if any(need.name in changing or breaks(str(need), installed_version(need.name)) for need in needs):
            yield f"{own.name}{own.specifier}"


def _needs_of(package: str) -> list[Requirement]:
    """On this machine, with no extras."""
    if not installed_version(package):
        return []
    needs = map(Requirement, requires(package) or ())
    return [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]


def run_setup(target: Target, setup: Setup) -> None:
    setup.constraints_file.parent.mkdir(parents=True, exist_ok=True)
    setup.constraints_file.write_text("".join(f"{line}\n" for line in setup.constraints))
    for *attempts, last in setup.steps:
        # An attempt that finds nothing is expected, so only the last one may show errors.
        if any(subprocess.run(command, stdout=2, stderr=subprocess.DEVNULL).returncode == 0 for command in attempts):
            continue
        if subprocess.run(last, stdout=2).returncode:
            raise OutpostError(
                f"This failed: {shlex.join(last)}",
                "See pip's message above. If the index cannot be reached, name a mirror with --index-url.",
            )
    if problem := torch_problem(target, installed_torch()):
        raise OutpostError(f"pip finished, but {problem.cause}", "See if another index comes first: pip config list")
    link_into_torch(setup.libraries)
    if error := _import_error():
        raise import_problem(target, error)


def _import_error() -> str | None:
    return run_tool(python_command("torch.version"), timeout=300).get("error")


def breaks(constraint: str, version: str | None) -> bool:
    return version is not None and not Requirement(constraint).specifier.contains(version, prereleases=True)
