"""Units for systemd. None of them holds a key."""

import getpass
import os
import re
import sys
from string import Template

from toolkit.containers import health
from toolkit.containers.daemon import address
from toolkit.containers.description import as_flags, memory_limit, stop_seconds, with_absolute_paths
from toolkit.containers.gpu import IN_INSTALLER, device_groups
from toolkit.paths import data_root
from toolkit.schema import MIB, UsageError
from toolkit.settings import Settings
from toolkit.target import Target

KEY_FILE = "/etc/outpost/keys.env"
INHERITED = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "TOOLKIT_CACHE", "CUDA_VISIBLE_DEVICES", "DOCKER_HOST")


def systemd_unit(target: Target, asked: Settings, container_flags: list[str]) -> str:
    """Runs this installation's `toolkit serve`, as this user."""
    settings, values = target.settings, with_absolute_paths(asked)
    if "--bundle" not in container_flags:  # With no recipe, a start before the driver is up would serve from the CPU.
        values.setdefault("recipe", target.recipe.name)
    values |= {"host": settings.host, "port": settings.port}
    variables = {name: os.environ[name] for name in INHERITED if name in os.environ}
    variables |= {"TOOLKIT_HOST": settings.host, "TOOLKIT_PORT": str(settings.port)}
    extra = [f"Environment={_systemd_word(f'{name}={value}')}" for name, value in variables.items()]
    wants = [] if "--bundle" in container_flags else ["network-online.target"]
    if container_flags:
        wants.append("podman.socket" if "podman" in address() else "docker.service")
    elif target.recipe.device == "cuda" and (groups := device_groups(target.recipe)):
        extra.append(f"SupplementaryGroups={' '.join(map(str, groups))}")
    serve = ["-m", "toolkit", "serve", *container_flags, *as_flags(values)]
    return _template("outpost.service").substitute(
        wants=" ".join(wants),
        user=getpass.getuser(),
        extra="\n".join(extra),
        key_file=_key_file(required=bool(settings.api_key)),
        start=_systemd_command(serve),
        probe=_systemd_command(["-I", health.__file__]),
        stop_seconds=stop_seconds(settings) + 10,
        memory=f"{memory_limit(target) // MIB}M",
    )


def watch_unit(arguments: list[str], secrets: list[str]) -> str:
    """Runs this installation's `toolkit watch`, as this user. `secrets` names the variables that it needs."""
    return _template("outpost-watch.service").substitute(
        user=getpass.getuser(),
        secrets=", ".join(secrets) or "nothing",
        key_file=_key_file(required=bool(secrets)),
        start=_systemd_command(["-m", "toolkit", "watch", *arguments]),
    )


def _template(name: str) -> Template:
    if os.environ.get(IN_INSTALLER):
        fix = "Install that command, or leave the restarts to Docker: a bundle's server comes back by itself."
        raise UsageError("A unit runs the machine's own `toolkit` command, and this is a bundle's.", fix)
    return Template((data_root() / "containers" / name).read_text())


def _key_file(required: bool) -> str:
    return KEY_FILE if required else f"-{KEY_FILE}"


def _systemd_command(arguments: list[str]) -> str:
    return " ".join([_systemd_word(sys.executable), *(_systemd_word(word.replace("$", "$$")) for word in arguments)])


def _systemd_word(text: str) -> str:
    if re.fullmatch(r"[\w./:=,+-]+", text):
        return text
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text.replace("%", "%%"))
    return f'"{escaped}"'
