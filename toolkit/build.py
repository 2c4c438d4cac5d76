"""Makes kernel packs with CMake, keeps them in the cache, and finds the one that fits this machine."""

import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.errors import OutpostError
from engine.ops.cuda.pack import (
    MANIFEST,
    Pack,
    capability_of,
    cubin_runs,
    format_version,
    parse_version,
    ptx_runs,
    source_hash,
)
from engine.paths import expanded
from toolkit.host.memory import read_memory
from toolkit.host.source import Source
from toolkit.paths import cache_root, data_root
from toolkit.schema import GIB, UsageError
from toolkit.target import Target

log = logging.getLogger(__name__)

MEMORY_PER_JOB = 3 * GIB // 2
BLACKWELL = (10, 0)
"""Unknown to CUDA before 12.8."""


@dataclass(frozen=True)
class PackSpec:
    cuda: str
    architectures: tuple[str, ...]

    @property
    def folder(self) -> Path:
        """Its place in the cache, which changes with the sources."""
        return cache_root() / "packs" / f"cuda{self.cuda}-sm{'_'.join(self.architectures)}-{_sources()[:12]}"

    @property
    def command(self) -> str:
        return f"toolkit build --arch {','.join(self.architectures)} --cuda {self.cuda}"


def pack_spec(target: Target, architectures: Sequence[str] = (), cuda: str | None = None) -> PackSpec:
    """What the user names wins over the recipe, and the recipe over the GPU at hand."""
    recipe, gpu = target.recipe, target.machine.gpu
    if recipe.device == "cuda":
        architectures = architectures or recipe.architectures
        if gpu and not architectures:
            architectures = [gpu.architecture]
    if not architectures:
        raise UsageError(
            f"The recipe {recipe.name} names no GPU architecture to build for.",
            "Pass one, such as --arch 89, or a recipe, such as --recipe orin.",
        )
    ordered = tuple(sorted(set(architectures), key=lambda name: (capability_of(name), name)))
    # With no recipe to go by, CUDA 12 is the choice that more drivers can load.
    return PackSpec(cuda or recipe.cuda or ("12.6" if capability_of(ordered[-1]) < BLACKWELL else "13.0"), ordered)


def wanted_pack(target: Target) -> PackSpec:
    """The recipe's pack if this GPU and driver can run it, and else one that they can."""
    spec, gpu, driver = pack_spec(target), target.machine.gpu, target.machine.driver.cuda
    if gpu is None or driver is None:
        return spec
    cuda = parse_version(spec.cuda)
    native = any(cubin_runs(name, gpu.capability, driver) for name in spec.architectures)
    if gpu.capability >= BLACKWELL and cuda < (12, 8) and gpu.architecture in spec.architectures:
        return PackSpec(format_version(driver), spec.architectures)
    if cuda[0] <= driver[0] and (native or ptx_runs(spec.architectures[0], cuda, gpu.capability, driver)):
        return spec
    return PackSpec(spec.cuda if cuda[0] == driver[0] else format_version(driver), (gpu.architecture,))


def find_pack(target: Target) -> Pack | None:
    """The pack that `serve` would use, or None if it has yet to be built. One that does not fit is an error."""
    named = target.settings.kernel_pack
    if named:
        folder = expanded(named).absolute()
    elif not target.uses_pack or not (folder := _cached(wanted_pack(target))).exists():
        return None
    pack = Pack.open(folder)
    gpu, driver = target.machine.gpu, target.machine.driver.cuda
    if gpu and driver:
        pack.select(gpu.capability, driver)
    elif gpu:
        pack.select(gpu.capability, pack.cuda)
    if pack.source_hash != _sources():
        command = PackSpec(format_version(pack.cuda), pack.architectures).command
        raise OutpostError(
            f"The kernel pack {folder} was built from other sources than this release's.",
            f"{command} --output {folder}",
        )
    return pack


def ensure_pack(target: Target) -> Pack | None:
    """A pack that fits, built if need be, for a recipe that uses one. A pack that the user names is never replaced."""
    if target.settings.kernel_pack or not target.uses_pack:
        return find_pack(target)
    spec = wanted_pack(target)
    if spec != pack_spec(target):
        log.warning("This GPU and driver cannot run the recipe's kernels. Using those of `%s`.", spec.command)
    try:
        pack = find_pack(target)
    except OutpostError as error:
        log.warning("%s Building it again.", error.cause)
        pack = None
    pack = pack or build_pack(spec)
    gpu, driver = target.machine.gpu, target.machine.driver.cuda
    if gpu and driver and (image := pack.select(gpu.capability, driver)).is_ptx:
        log.warning(
            "The kernels are for SM%s, so the driver compiles their PTX for this SM%s. "
            "For native ones, leave out --recipe.",
            image.architecture,
            gpu.architecture,
        )
    return pack


def is_current(folder: Path, spec: PackSpec) -> bool:
    try:
        pack = Pack.open(folder)
    except OutpostError:
        return False
    same_major = pack.cuda[0] == parse_version(spec.cuda)[0]
    return same_major and (pack.source_hash, pack.architectures) == (_sources(), spec.architectures)


def build_pack(spec: PackSpec, compiler: str = "auto") -> Pack:
    """Builds into the cache, unless the pack is there already."""
    folder = spec.folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_current(folder, spec) and (compiler == "auto" or compiler in Pack.open(folder).compiler.lower()):
            log.info("The kernel pack is up to date.")
            return Pack.open(folder)
        log.info("Building kernels for SM%s with CUDA %s.", ", SM".join(spec.architectures), spec.cuda)
        with tempfile.TemporaryDirectory(prefix="outpost-build-") as scratch:
            _run_cmake(spec, compiler, Path(scratch))
            return export_pack(Pack.open(Path(scratch, "pack")), folder)


def check_output(folder: Path) -> None:
    """Only a pack's own files are ever replaced."""
    names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    if not all(re.fullmatch(rf"{MANIFEST}|(sm|compute)_\d+[af]?", name) for name in names):
        raise OutpostError(f"{folder} holds files that are no part of a kernel pack.", "Give --output a new folder.")


def export_pack(pack: Pack, folder: Path) -> Pack:
    """Copies a pack. The manifest comes last, so that an interrupted copy is no pack at all."""
    check_output(folder)
    manifest = folder / MANIFEST
    if manifest.is_file() and manifest.read_bytes() == (pack.folder / MANIFEST).read_bytes():
        spec = PackSpec(format_version(pack.cuda), pack.architectures)
        if is_current(folder, spec):
            return Pack.open(folder)
    manifest.unlink(missing_ok=True)
    for old in folder.glob("*_*"):
        shutil.rmtree(old)
    for name in (*pack.files, MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(pack.folder / name, folder / name)
    return Pack.open(folder)


def build_jobs(cores: int, available_bytes: int | None) -> int:
    """On a small board, memory runs out before cores do."""
    return max(1, min(cores, (available_bytes or 0) // MEMORY_PER_JOB))


def _sources() -> str:
    return source_hash(data_root() / "kernels")


def _cached(spec: PackSpec) -> Path:
    """A pack built for more architectures serves as well."""
    for folder in [spec.folder, *sorted(spec.folder.parent.glob(f"cuda{spec.cuda}-sm*-{_sources()[:12]}"))]:
        built = folder.name.split("-")[1].removeprefix("sm").split("_")
        if set(spec.architectures) <= set(built) and (folder / MANIFEST).exists():
            return folder
    return spec.folder


def _run_cmake(spec: PackSpec, compiler: str, folder: Path) -> None:
    # The wheels of cmake and ninja sit beside our Python, which need not be on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
    if cmake is None:
        raise OutpostError("CMake is not installed.", f"{sys.executable} -m pip install cmake ninja")
    configure = [
        *(cmake, "-S", str(data_root()), "-B", str(folder)),
        *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []),
        f"-DOUTPOST_ARCHITECTURES={','.join(spec.architectures)}",
        f"-DOUTPOST_CUDA={spec.cuda}",
        f"-DOUTPOST_COMPILER={compiler}",
        f"-DOUTPOST_PYTHON={sys.executable}",
    ]
    jobs = build_jobs(len(os.sched_getaffinity(0)), read_memory(Source()).available_bytes)
    for command in (configure, [cmake, "--build", str(folder), "--parallel", str(jobs)]):
        lines = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                progress = re.search(r"Compiler: |Compiling |Using NVRTC", line)
                log.log(logging.INFO if progress else logging.DEBUG, "%s", lines[-1])
        if process.returncode:
            raise OutpostError(
                "The kernels did not build:\n" + "\n".join(lines[-25:]),
                f"Check that CUDA {spec.cuda} knows these architectures (--cuda picks another release). With no "
                f"network, run `{spec.command} --output DIR` on any Linux machine and pass --kernel-pack DIR here.",
            )
