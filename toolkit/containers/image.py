"""An image's name and labels, and whether they fit a machine."""

import json
import re
from dataclasses import dataclass
from typing import Any

import toolkit
from engine.errors import OutpostError
from engine.ops.cuda.pack import cubin_runs, format_version, parse_version, ptx_runs
from toolkit.containers.daemon import Daemon
from toolkit.host.machine import Machine
from toolkit.recipe import Container, Recipe
from toolkit.schema import UsageError

VERSION = "org.opencontainers.image.version"
CPUS = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Traits:
    """What an image was made for. An empty value sets no condition."""

    recipe: str
    version: str
    cpu: str
    cuda: str
    architectures: tuple[str, ...]
    l4t: str
    """The major releases of a Jetson's system, such as 36, or 38+ for that and later ones."""
    torch: bool
    installs: bool = True
    """Whether its `toolkit` can activate a bundle, which that of the first release cannot."""
    video: bool = True
    """Whether it has PyAV. One that does not say is taken to."""

    @classmethod
    def wanted(cls, recipe: Recipe, torch: bool = False) -> "Traits":
        container, on_gpu = container_of(recipe), recipe.device == "cuda"
        return cls(
            recipe=recipe.name,
            version=toolkit.__version__,
            cpu=cpu_of(container.platform or ""),
            cuda=recipe.cuda if on_gpu and recipe.cuda else "",
            architectures=recipe.architectures if on_gpu else (),
            l4t=container.l4t,
            torch=holds_torch(recipe, torch),
        )

    @classmethod
    def read(cls, name: str, labels: dict[str, str], cpu: str) -> "Traits":
        if not (labels.get("outpost.recipe") and labels.get(VERSION)):
            fix = "Build one: toolkit build --image"
            raise OutpostError(f"{name} is not a finished Outpost image: it lacks the labels.", fix)
        architectures = tuple(filter(None, labels.get("outpost.architectures", "").split(",")))
        cuda, l4t = labels.get("outpost.cuda", ""), labels.get("outpost.l4t", "")
        torch = labels.get("outpost.runtimes") != "driver"  # Images without this label have torch.
        installs = labels.get("outpost.installs") == "true"
        video = labels.get("outpost.video") != "false"
        return cls(labels["outpost.recipe"], labels[VERSION], cpu, cuda, architectures, l4t, torch, installs, video)

    @property
    def runtimes(self) -> str:
        return "driver,torch" if self.torch else "driver"

    def labels(self) -> dict[str, str]:
        return {
            "org.opencontainers.image.title": "Outpost",
            "org.opencontainers.image.description": f"Outpost's model server, for the recipe {self.recipe}",
            VERSION: self.version,
            "outpost.recipe": self.recipe,
            "outpost.architectures": ",".join(self.architectures),
            "outpost.cuda": self.cuda,
            "outpost.l4t": self.l4t,
            "outpost.runtimes": self.runtimes,
            "outpost.installs": str(self.installs).lower(),
            "outpost.video": str(self.video).lower(),
        }

    def require_fit(self, machine: Machine, what: str, fix: str) -> None:
        if reason := self._misfit(machine):
            raise OutpostError(f"{what} does not fit this machine: {reason}.", fix)

    def require_recipe(self, recipe: Recipe, name: str, torch: bool = False) -> None:
        """Recipes may share an image if they agree on what is in it."""
        wanted = Traits.wanted(recipe, torch)
        same_cuda = self.cuda.split(".")[0] == wanted.cuda.split(".")[0]
        if not (same_cuda and self.l4t == wanted.l4t and set(wanted.architectures) <= set(self.architectures)):
            raise OutpostError(
                f"{name} was built for the recipe {self.recipe} ({self._summary()}), "
                f"which does not serve {recipe.name} ({wanted._summary()}).",
                "Name another image or --recipe, or build one: toolkit build --image",
            )
        if wanted.torch and not self.torch:
            raise OutpostError(
                f"{name} has no torch, which this recipe, model or flag needs.",
                "Leave out --image, or build one with torch: toolkit build --image --runtime torch",
            )

    def _summary(self) -> str:
        return ", ".join([f"CUDA {self.cuda}" if self.cuda else "CPU", *(f"SM{name}" for name in self.architectures)])

    def _misfit(self, machine: Machine) -> str | None:
        gpu, cpu = machine.gpu, cpu_of(machine.cpu or "")
        if self.cpu and cpu and self.cpu != cpu:
            return f"it is for {self.cpu} processors, and this one is {cpu}"
        if not self.cuda:
            return None
        if gpu is None:
            return "it needs an NVIDIA GPU, and there is none"
        jetson = machine.jetson if gpu.integrated else None
        if bool(self.l4t) != bool(jetson):
            return "it is for a Jetson" if self.l4t else "it is not for a Jetson, which needs its own torch"
        if jetson and (major := jetson.l4t_major):
            oldest = int(self.l4t.rstrip("+"))
            if major < oldest or (major > oldest and not self.l4t.endswith("+")):
                return f"it is for L4T R{self.l4t}, and this is R{major}"
        cuda = parse_version(self.cuda)
        driver = machine.driver.cuda or cuda
        if driver[0] < cuda[0]:
            return f"it needs CUDA {cuda[0]}, and the driver stops at {format_version(driver)}"
        names = self.architectures
        # PTX would carry our kernels to a later Jetson, but not its torch.
        by_ptx = names and not jetson and ptx_runs(names[0], cuda, gpu.capability, driver)
        if names and not by_ptx and not any(cubin_runs(name, gpu.capability, driver) for name in names):
            return f"it is for {self._summary()}, and the GPU is SM{gpu.architecture}"
        return None


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    size: int
    traits: Traits

    def as_json(self) -> dict[str, Any]:
        return {"image": self.name, "id": self.id, "size_bytes": self.size, **vars(self.traits)}


def find_image(daemon: Daemon, name: str) -> Image | None:
    if (found := daemon.inspect("image", name)) is None:
        return None
    traits = Traits.read(name, found["Config"].get("Labels") or {}, found["Architecture"])
    return Image(name, found["Id"], found["Size"], traits)


def holds_torch(recipe: Recipe, wanted: bool) -> bool:
    """A recipe for the driver runtime has two images, with and without torch. Any other has only the first."""
    return wanted or recipe.runtime == "torch"


def image_name(recipe: Recipe, registry: str | None = None, torch: bool = False) -> str:
    tag = f"{toolkit.__version__}-{recipe.name}"
    if recipe.older_driver and recipe.cuda == recipe.older_driver.cuda:
        tag += f"-cu{recipe.older_driver.cuda.replace('.', '')}"
    if torch and recipe.runtime == "driver":
        tag += "-torch"
    name = "outpost:" + re.sub(r"[^\w.-]", "-", tag, flags=re.ASCII)
    if not registry:
        return name
    registry = re.sub(r"^https?://", "", registry).rstrip("/")
    # Docker would take a bare word for somebody's account on Docker Hub.
    if not re.fullmatch(r"(localhost|[\w-]+(\.[\w-]+)+|[\w-]+(?=:))(:\d+)?(/[a-z0-9][a-z0-9._-]*)*", registry):
        fix = "Give a host and any path, in lower case, such as registry.example.com:5000/team."
        raise UsageError(f"{registry!r} does not name a registry.", fix)
    return f"{registry}/{name}"


def container_of(recipe: Recipe) -> Container:
    if recipe.container is None:
        raise UsageError(f"The recipe {recipe.name} has no 'container' section.", "Add one with a 'base_image'.")
    return recipe.container


def cpu_of(platform: str) -> str:
    """The engine's word for the processor in linux/arm64 or aarch64."""
    name = platform.removeprefix("linux/").split("/")[0]
    return CPUS.get(name, name)


def recipe_text(recipe: Recipe) -> str:
    """The recipe as one line that needs no other file. Keys are left out."""
    secret = {"settings": {"api_key"}}
    hidden: Any = {"extends": True, "boards": {"__all__": secret}, **secret}
    content = recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=hidden)
    return json.dumps(content, separators=(", ", ": "), ensure_ascii=False)
