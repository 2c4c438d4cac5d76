"""Builds a recipe's image: gathers the context for containers/Dockerfile, and follows the engine's work."""

import io
import logging
import os
import re
import shlex
import tarfile
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement

from engine.errors import OutpostError
from engine.ops.cuda.pack import MANIFEST, Pack, format_version
from toolkit.containers.daemon import UNREACHABLE, Daemon, DaemonError, checked, explained
from toolkit.containers.image import Image, Traits, container_of, cpu_of, find_image, holds_torch, recipe_text
from toolkit.install import TRANSFORMERS
from toolkit.paths import PACKAGE, cache_root, data_root
from toolkit.recipe import Recipe
from toolkit.schema import UsageError, nearest

log = logging.getLogger(__name__)

HOST_ONLY = ("cmake", "ninja", "tomli")
"""Dependencies that only build packs and images. Docker's client stays, for a bundle's installer."""
WITH_TORCH = ("torch", "transformers")
PULL_FIX = "Check that the base image can be pulled for this platform, or name another with --base-image."
STEP_FIX = (
    "See the output above. Where the network is closed, supply --index-url, --torch-index-url, --apt-mirror, "
    "--cert or --wheelhouse. A torch from a mirror or wheelhouse must be the build that the recipe names."
)

Context = dict[str, Path | str]
"""Files by their name in the context: each is copied from a path, or holds the text."""


@dataclass(frozen=True)
class Mirrors:
    """Where a build gets its packages. None of this reaches the image."""

    index_url: str | None = None
    torch_index_url: str | None = None
    apt_mirror: str | None = None
    cert: Path | None = None
    wheelhouse: Path | None = None

    def files(self, recipe: Recipe) -> Context:
        cert = self.cert or os.environ.get("PIP_CERT")
        variables = {
            "PIP_INDEX_URL": self.index_url or os.environ.get("PIP_INDEX_URL"),
            "TORCH_INDEX_URL": self.torch_index_url or recipe.torch.index_url,
            "APT_MIRROR": self.apt_mirror,
            "PIP_CERT": cert and "/build/mirrors/certificates.pem",
        }
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items() if value]
        files: Context = {"mirrors/environment": "".join(lines), "wheelhouse/.keep": ""}
        if cert:
            from certifi import where

            if "BEGIN CERTIFICATE" not in (own := Path(cert).read_text(errors="replace")):
                raise UsageError(f"{cert} holds no certificate.", "Give --cert a file in PEM form.")
            files["mirrors/certificates.pem"] = f"{own}\n{Path(where()).read_text()}"
        if self.wheelhouse:
            if not (wheels := sorted(self.wheelhouse.glob("*.whl"))):
                raise UsageError(f"There are no wheels in {self.wheelhouse}.", "Fill it with `pip download --dest`.")
            files |= {f"wheelhouse/{wheel.name}": wheel for wheel in wheels}
        return files


def requirements(recipe: Recipe, extras: Sequence[str] = (), torch: bool = False) -> list[str]:
    """What the image installs, after the recipe's torch if it holds that."""
    import tomli

    project = tomli.loads((data_root() / "pyproject.toml").read_text())["project"]
    known = {name: texts for name, texts in project["optional-dependencies"].items() if name not in ("test", "lint")}
    known |= recipe.extras
    for name in extras:
        if name not in known:
            raise UsageError(f"The recipe {recipe.name} has no extra {name!r}.", nearest(name, known))
    # The markers on our own lines for these read the kernel, which in a build is the host's.
    needed = [text for text in project["dependencies"] if Requirement(text).name not in (*HOST_ONLY, *WITH_TORCH)]
    if holds_torch(recipe, torch):
        needed += ["torch", TRANSFORMERS]
    return [*needed, *(text for name in extras for text in known[name])]


def build_context(recipe: Recipe, mirrors: Mirrors, extras: Sequence[str] = (), torch: bool = False) -> Context:
    container, own = container_of(recipe), data_root() / "containers"
    for_torch: Context = {
        "packages.txt": "\n".join(container.packages),
        "torch/requirement.txt": recipe.torch.requirement,
        "torch/libraries.txt": "\n".join(container.libraries),
        "constraints.txt": "\n".join([recipe.torch.requirement, *recipe.constraints]),
    }
    return {
        "Dockerfile": own / "Dockerfile",
        "fetch": own / "fetch",
        **(for_torch if holds_torch(recipe, torch) else dict.fromkeys(for_torch, "")),
        "requirements.txt": "\n".join(requirements(recipe, extras, torch)),
        **mirrors.files(recipe),
        "app/bin/toolkit": own / "toolkit",
        "app/recipe.yaml": recipe_text(recipe),
        **dict(_tree(PACKAGE.parent / "engine", "app/engine")),
        **dict(_tree(PACKAGE, "app/toolkit")),
        **dict(_tree(data_root() / "recipes", "app/toolkit/data/recipes")),
        # A pack is checked against its sources.
        **dict(_tree(data_root() / "kernels", "app/toolkit/data/kernels")),
    }


def build_image(
    daemon: Daemon,
    recipe: Recipe,
    context: Context,
    pack: Pack | None,
    name: str,
    torch: bool = False,
    video: bool = False,
) -> Image:
    """The name moves to the new image only when that is finished."""
    container, traits = container_of(recipe), replace(Traits.wanted(recipe, torch), video=video)
    base_image = container.base_image if traits.torch else container.driver_base_image or container.base_image
    if pack:
        traits = replace(traits, architectures=pack.architectures, cuda=format_version(pack.cuda))
        context = context | {f"app/pack/{file}": pack.folder / file for file in (*pack.files, MANIFEST)}
    daemon.inspect("image", name)  # A name that the engine cannot take is refused before the work.
    base = daemon.inspect("image", base_image)
    log.info("Building %s on %s.", name, base_image)
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_root()) as archive, explained("The image did not build", PULL_FIX):
        _write_tar(context, archive)
        events = daemon.api.build(
            fileobj=archive,
            custom_context=True,
            buildargs={
                "BASE_IMAGE": base_image,
                "KERNEL_PACK": "/opt/outpost/app/pack" if pack else "",
                "RUNTIMES": traits.runtimes,
                "VISIBLE_DEVICES": "all" if recipe.device == "cuda" else "void",
            },
            labels=traits.labels(),
            # Naming the platform can make the engine ask a registry about a base that it has already.
            platform=None if base and traits.cpu == base["Architecture"] == _cpu(daemon) else container.platform,
            # Mirrors on loopback are then in reach, and JetPack's kernel lacks modules that Docker's bridge needs.
            network_mode="host",
            rm=True,
            forcerm=True,
            decode=True,
        )
        built = _follow(events)
    daemon.tag(built, name)
    image = find_image(daemon, name)
    assert image
    return image


def _cpu(daemon: Daemon) -> str:
    return cpu_of(daemon.info["Architecture"])


def _follow(events: Iterator[dict[str, str]]) -> str:
    """Shows the steps and what they fetch, and returns the image's id."""
    tail: deque[str] = deque(maxlen=20)
    built, pending = None, ""
    try:
        for event in checked(events, "The image did not build", PULL_FIX):
            if event.get("status") in ("Pulling fs layer", "Download complete", "Pull complete"):
                log.info("Base image, layer %s: %s", event.get("id"), event["status"].lower())
            *lines, pending = (pending + event.get("stream", "")).split("\n")
            for line in filter(None, (re.sub(r"\x1b\[\d*m", "", line).strip() for line in lines)):
                if said := re.fullmatch(r"Successfully built ([0-9a-f]+)", line):
                    built = said[1]
                shown = re.match(r"(\[\d/\d\] )?step \d+/\d+ ?: (RUN|COPY|FROM)|Downloading \S+whl ", line, re.I)
                log.log(logging.INFO if shown else logging.DEBUG, "%s", line[:120] if shown else line)
                tail.append(line)
    except DaemonError as error:
        if not re.search(r"non-zero code|exit status", error.message):
            if re.search(f"{UNREACHABLE}|denied", error.message):
                raise OutpostError(error.cause, PULL_FIX) from error
            raise
        output = "\n".join([*tail, error.message])
        known = re.search(r"no space left|exec format error", output, re.IGNORECASE)
        fix = DaemonError("", known[0]).fix if known else STEP_FIX
        raise OutpostError(f"The image did not build:\n{output}", fix) from error
    if built is None:
        raise OutpostError("The engine ended the build without an image.", "See its log, then build again.")
    return built


def _tree(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_file() and parts[0] != "data" and not any(part.startswith((".", "__pycache__")) for part in parts):
            yield "/".join([name, *parts]), path


def _write_tar(context: Context, archive: IO[bytes]) -> None:
    """Owners, modes and times are fixed, so that neither the umask nor a new checkout spoils the engine's cache."""
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in sorted({str(parent) for name in context for parent in Path(name).parents} - {"."}):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
        for name, source in context.items():
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.encode()) as content:
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = content.seek(0, io.SEEK_END), 0o755 if "/bin/" in name else 0o644
                content.seek(0)
                tar.addfile(entry, content)
    archive.seek(0)
