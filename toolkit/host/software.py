"""Installed packages and container runtimes, read without importing or starting any of them."""

import importlib.metadata
import importlib.util
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.host.source import Source, parse_object, run_tool

PACKAGES = (
    *("torch", "transformers", "tokenizers", "huggingface_hub", "safetensors", "numpy", "pillow", "fastapi"),
    *("cmake", "triton", "flashinfer-python", "torchvision", "jetson-stats"),
)


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_torch() -> TorchBuild | None:
    """From torch/version.py: package metadata does not tell a CUDA build from a CPU one."""
    importlib.invalidate_caches()
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    text = Source().read(str(Path(spec.origin).absolute().with_name("version.py")))
    values = dict(re.findall(r"""^(__version__|cuda)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))
    return TorchBuild(values.get("__version__") or installed_version("torch") or "0", values.get("cuda"))


def read_python(source: Source) -> dict[str, Any]:
    def ask() -> dict[str, Any]:
        torch = installed_torch()
        return {
            "version": platform.python_version(),
            "packages": {name: version for name in PACKAGES if (version := installed_version(name))},
            "torch": vars(torch) if torch else None,
        }

    return source.answer("python", ask)


def read_system_name(source: Source) -> str | None:
    name = re.search(r'^PRETTY_NAME="?([^"\n]+)', source.read("etc/os-release"), re.MULTILINE)
    return name[1] if name else None


def read_container_runtime(source: Source) -> dict[str, Any]:
    def ask() -> dict[str, Any]:
        # Only the runtimes' names are kept: Docker's configuration can hold a proxy's password.
        runtimes = parse_object(Source().read("etc/docker/daemon.json")).get("runtimes")
        tools = {name: run_tool([name, "--version"], timeout=2) for name in ("docker", "podman")}
        versions = {name: re.search(r"\d+(\.\d+)+", tool.get("output", "")) for name, tool in tools.items() if tool}
        return {
            "engines": {name: version[0] if version else "no answer" for name, version in versions.items()},
            "nvidia_toolkit": shutil.which("nvidia-ctk") is not None,
            "nvidia_runtime": isinstance(runtimes, dict) and "nvidia" in runtimes,
            "inside_container": any(Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv")),
        }

    return source.answer("containers", ask)
