"""Runs kernels/*.cu on the CPU through the real launchers, so that a machine with no GPU tests them too."""

import ctypes
import fcntl
import functools
import hashlib
import json
import re
import subprocess
from pathlib import Path

from engine.ops.cuda.kernels import SHARED_MEMORY
from engine.ops.cuda.pack import source_hash

HEADER = Path(__file__).with_name("ptx.h")
KERNELS = Path(__file__).parents[2] / "kernels"
COMPILER = ["g++", "-std=c++17", "-x", "c++", "-include", str(HEADER), "-w", "-U_FORTIFY_SOURCE"]
SHARED_LIBRARY = ["-O1", "-shared", "-fPIC"]


class Emulator:
    """Launches at once, on torch's tensors."""

    overlaps = True
    sm_shared = 100 << 10

    def __init__(self, cache, sm_count=3):
        self.cache, self.sm_count = cache, sm_count

    def launch(self, source, name, grid, threads, args, shared=0, early=True):
        assert shared <= SHARED_MEMORY and min(grid) > 0 and max(grid[1:]) < 65536
        kernel = getattr(ctypes.CDLL(kernel_library(self.cache, source)), name)
        kernel((ctypes.c_uint * 3)(*grid), threads, shared, ctypes.byref(args))


@functools.cache
def kernel_library(cache, source):
    flags = ["-march=native", "-fno-strict-aliasing", "-fvisibility=hidden"]
    return _built(cache, f"{source}.so", [*COMPILER, *SHARED_LIBRARY, *flags], KERNELS / f"{source}.cu", HEADER)


def driver_library(cache):
    """A libcuda.so.1, alone in its folder, that takes the pack from `write_pack`."""
    return _built(
        cache, "libcuda.so.1", ["g++", "-std=c++17", *SHARED_LIBRARY], Path(__file__).with_name("libcuda.cpp")
    )


def write_pack(cache, folder):
    """Orin's pack, with the path of an emulated library in place of each file's code."""
    files = {f"sm_87/{path.stem}.cubin": bytes(kernel_library(cache, path.stem)) for path in KERNELS.glob("*.cu")}
    (folder / "sm_87").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    manifest = {"format": 1, "source_hash": source_hash(KERNELS), "cuda": "12.6", "compiler": "g++", "ptx": "87"}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"architectures": ["87"], "files": digests}))
    return folder


def _built(cache, name, command, source, *headers):
    """It is kept until the source, or something that it includes, changes."""
    digest = hashlib.sha256(b"".join(map(_with_includes, (source, *headers)))).hexdigest()
    library = cache / digest[:16] / name
    library.parent.mkdir(exist_ok=True)
    with (cache / f"{digest[:16]}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, source, "-o", library.with_name("partial")], check=True)
            library.with_name("partial").rename(library)
    return library


def _with_includes(path):
    text = path.read_text()
    included = re.findall(r'#include "(.*)"', text)
    return text.encode() + b"".join(_with_includes(path.with_name(name)) for name in included)
