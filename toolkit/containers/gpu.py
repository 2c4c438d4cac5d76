"""How a container reaches the GPU: NVIDIA's runtime on a Jetson, --gpus elsewhere, or a CDI device."""

import shutil
from pathlib import Path

from engine.errors import OutpostError
from toolkit.containers.daemon import Daemon
from toolkit.containers.image import container_of
from toolkit.recipe import Recipe
from toolkit.schema import UsageError

Flags = list[tuple[str, str]]

KNOWN_FLAGS = ("--runtime", "--gpus", "--device", "--group-add", "--security-opt", "--env")
CDI_DEVICE = "nvidia.com/gpu=all"
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
DEVICES = Path("/dev")
VIDEO_GROUP = 44


def gpu_flags(recipe: Recipe, cdi: bool = False) -> Flags:
    if recipe.device == "cpu":
        return []
    words = [
        word for text in container_of(recipe).gpu_flags for word in (text.split("=", 1) if text[:2] == "--" else [text])
    ]
    flags = list(zip(words[::2], words[1::2], strict=False))
    if len(words) % 2 or any(flag not in KNOWN_FLAGS for flag, _ in flags):
        fix = f"Give each flag a value, and choose from: {', '.join(KNOWN_FLAGS)}."
        raise UsageError(f"The recipe {recipe.name} has gpu_flags that cannot be used: {' '.join(words)}", fix)
    if cdi:
        flags = [
            ("--device", CDI_DEVICE) if flag in ("--runtime", "--gpus") else (flag, value) for flag, value in flags
        ]
    elif "--runtime" in words and "NVIDIA_VISIBLE_DEVICES" not in " ".join(words):
        flags.append(("--env", "NVIDIA_VISIBLE_DEVICES=all"))
    return flags + [("--group-add", str(group)) for group in device_groups(recipe)]


def device_groups(recipe: Recipe) -> list[int]:
    """By number, since the image's names may stand for other numbers. Without them CUDA fails on a Jetson."""
    patterns = ("nvmap", "nvhost-*", "nvgpu/*/*", "nvidia*", "dri/renderD*")
    groups = {path.stat().st_gid for pattern in patterns for path in DEVICES.glob(pattern) if path.exists()}
    return sorted((groups | {VIDEO_GROUP} if container_of(recipe).l4t else groups) - {0})


def needs_cdi(daemon: Daemon, recipe: Recipe) -> bool:
    """Whether CDI has to stand in for the recipe's flags. An engine that has neither way to the GPU is refused."""
    flags = dict(gpu_flags(recipe))
    if not flags.keys() & {"--runtime", "--gpus"}:
        return False
    has_runtime = flags.get("--runtime", "nvidia") in (daemon.info.get("Runtimes") or ())
    has_hook = "--runtime" not in flags and shutil.which("nvidia-container-runtime-hook")
    if not daemon.podman and (has_runtime or has_hook):
        return False
    folders = CDI_FOLDERS if daemon.podman else daemon.info.get("CDISpecDirs") or ()
    specs = (path for folder in folders for kind in ("yaml", "json") for path in Path(folder).glob(f"*.{kind}"))
    if any("nvidia.com/gpu" in path.read_text() for path in specs):
        return True
    install = "" if shutil.which("nvidia-ctk") else "sudo apt-get install nvidia-container-toolkit && "
    if daemon.podman:
        mode = " --mode=csv" if container_of(recipe).l4t else ""
        fix = f"{install}sudo nvidia-ctk cdi generate{mode} --output=/etc/cdi/nvidia.yaml"
        raise OutpostError("Containers cannot reach the GPU: Podman has no CDI device for it.", fix)
    fix = f"{install}sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"
    raise OutpostError("Containers cannot reach the GPU: Docker has no nvidia runtime.", fix)
