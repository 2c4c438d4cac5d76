"""How much system memory a new process can have. Swap never counts: a GPU cannot use it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from toolkit.host.source import Source


@dataclass(frozen=True)
class SystemMemory:
    total_bytes: int | None
    available_bytes: int | None
    """MemAvailable, or the room left in the cgroup if that is less."""
    cgroup_limit_bytes: int | None
    swap_bytes: int | None


def read_memory(source: Source) -> SystemMemory:
    info = {name: kib * 1024 for name, kib in _counters(source.read("proc/meminfo")).items()}
    total, available = info.get("MemTotal"), info.get("MemAvailable", info.get("MemFree"))
    groups = [(limit, used) for limit, used in _cgroups(source) if limit < (total or 1 << 60)]
    rooms = [max(limit - used, 0) for limit, used in groups] + ([] if available is None else [available])
    limit = min((limit for limit, _ in groups), default=None)
    return SystemMemory(total, min(rooms, default=None), limit, info.get("SwapTotal"))


def _cgroups(source: Source) -> Iterator[tuple[int, int]]:
    """The limit of our group and of each one above it, with what it holds beyond reclaimable file cache."""
    membership = source.read("proc/self/cgroup")
    versions = (
        ("", "", "memory.max", "memory.current", ""),
        ("memory", "/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for controller, mount, limit_file, usage_file, prefix in versions:
        line = re.search(rf"^\d+:{controller}:(/.*)$", membership, re.MULTILINE)
        own = PurePosixPath(line[1] if line else "/")
        for group in (own, *own.parents):
            folder = f"sys/fs/cgroup{mount}{group}"
            if (limit := source.number(f"{folder}/{limit_file}")) is not None:
                stat = _counters(source.read(f"{folder}/memory.stat"))
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield limit, max((source.number(f"{folder}/{usage_file}") or 0) - cache, 0)


def _counters(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?[ \t]+(\d+)", text, re.MULTILINE)}
