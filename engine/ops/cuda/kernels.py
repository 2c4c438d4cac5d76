"""Loads a kernel pack into the current CUDA context, and launches on the device's stream."""

import ctypes
from ctypes import POINTER, Structure, byref, c_int, c_uint, c_void_p
from typing import Protocol

from engine.device.interface import Device
from engine.device.libcuda import (
    CAPABILITY_MAJOR,
    CAPABILITY_MINOR,
    MULTIPROCESSOR_COUNT,
    SHARED_MEMORY_PER_SM,
    LibCuda,
)
from engine.ops.cuda.pack import Pack

REBUILD = "Run `toolkit env --check`; `toolkit build` makes a pack for this GPU."
OLDER_DRIVER = (
    "The pack is from a later CUDA release than the driver. Upgrade the driver (on JetPack 6.0, to JetPack 6.1 or "
    "later), or give `toolkit build --cuda` the driver's release and serve with --kernel-pack."
)
SHARED_MEMORY = 98 * 1024
"""What a kernel may need: SM86 and SM89 give a block 99 KiB, and kernels declare up to 1 KiB themselves."""

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Kernels(Protocol):
    """What launchers know of the GPU."""

    sm_count: int
    sm_shared: int
    """An SM's shared memory, in bytes. A launch may ask for half of it, even if that is more than `SHARED_MEMORY`."""
    overlaps: bool
    """Whether a kernel may start before the previous one ends."""

    def launch(
        self,
        source: str,
        name: str,
        grid: tuple[int, int, int],
        threads: int,
        args: Structure,
        shared: int = 0,
        early: bool = True,
    ) -> None:
        """Runs kernel `name` of kernels/`source`.cu. Unless `early`, it starts only once all before it have ended."""


class _Attribute(Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(Structure):
    _fields_ = (
        *((name, c_uint) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared")),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class LoadedPack:
    def __init__(self, folder: str, device: Device, sm_count: int | None = None) -> None:
        device.synchronize()  # makes its context this thread's
        self._cuda = cuda = LibCuda()
        self._stream, self._launch = device.stream, cuda.function("cuLaunchKernelEx")
        gpu, version = cuda.number("cuCtxGetDevice"), cuda.number("cuDriverGetVersion")
        major, minor, all_sms, self.sm_shared = (
            cuda.number("cuDeviceGetAttribute", attribute, gpu)
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, MULTIPROCESSOR_COUNT, SHARED_MEMORY_PER_SM)
        )
        pack, driver = Pack.open(folder), (version // 1000, version % 1000 // 10)
        code = pack.select((major, minor), driver)
        self.sm_count = sm_count or all_sms
        # The pack decides, not the GPU: older code has no waits in it, and would race.
        self.overlaps = code.architecture >= 90
        self._early = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        self._functions: dict[str, c_void_p] = {}
        self._modules = {source: c_void_p() for source in code.files}
        for source, path in code.files.items():
            status = cuda.function("cuModuleLoadData")(byref(self._modules[source]), path.read_bytes())
            cuda.check(status, f"Loading {path}", REBUILD if pack.cuda <= driver else OLDER_DRIVER)

    def launch(
        self,
        source: str,
        name: str,
        grid: tuple[int, int, int],
        threads: int,
        args: Structure,
        shared: int = 0,
        early: bool = True,
    ) -> None:
        function = self._functions.get(name) or self._find(source, name)
        config = _LaunchConfig(*grid, threads, 1, 1, shared, self._stream(), self._early, early and self.overlaps)
        if status := self._launch(byref(config), function, byref(c_void_p(ctypes.addressof(args))), None):
            self._cuda.check(status, f"Launching {name}")

    def _find(self, source: str, name: str) -> c_void_p:
        cuda, function = self._cuda, c_void_p()
        status = cuda.function("cuModuleGetFunction")(byref(function), self._modules.get(source), name.encode())
        cuda.check(status, f"Finding {name} in the kernel pack", REBUILD)
        most_shared = max(SHARED_MEMORY, self.sm_shared // 2)
        cuda.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, most_shared)
        self._functions[name] = function
        return function
