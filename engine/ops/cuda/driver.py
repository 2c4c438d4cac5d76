"""Loads a kernel pack into torch's context through the CUDA driver API, and launches on torch's current stream."""

import ctypes
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Protocol

import torch

from engine.errors import OutpostError
from engine.ops.cuda.pack import Pack

SHARED_MEMORY = 98 * 1024
"""What a launch may ask for: SM86 and SM89 give a block 99 KiB, and kernels declare up to 1 KiB themselves."""

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Kernels(Protocol):
    """What launchers know of the GPU."""

    sm_count: int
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


class Driver:
    def __init__(self, pack_folder: str, sm_count: int | None = None) -> None:
        torch.cuda.synchronize()  # makes torch's context this thread's
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._gpu = torch.cuda.current_device()
        properties, version = torch.cuda.get_device_properties(self._gpu), c_int()
        self._check(self._cuda.cuDriverGetVersion(byref(version)), "Reading the driver's version")
        driver_cuda = (version.value // 1000, version.value % 1000 // 10)
        image = Pack.open(pack_folder).select((properties.major, properties.minor), driver_cuda)
        self.sm_count: int = sm_count or properties.multi_processor_count
        # The pack decides, not the GPU: older code has no waits in it, and would race.
        self.overlaps = image.architecture >= 90
        self._early = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        self._functions: dict[str, c_void_p] = {}
        self._modules = {source: c_void_p() for source in image.files}
        for source, path in image.files.items():
            self._check(self._cuda.cuModuleLoadData(byref(self._modules[source]), path.read_bytes()), f"Loading {path}")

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
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)  # `current_stream` builds an object each time
        config = _LaunchConfig(*grid, threads, 1, 1, shared, stream, self._early, early and self.overlaps)
        if status := self._cuda.cuLaunchKernelEx(
            byref(config), function, byref(c_void_p(ctypes.addressof(args))), None
        ):
            self._check(status, f"Launching {name}")

    def _find(self, source: str, name: str) -> c_void_p:
        function = c_void_p()
        status = self._cuda.cuModuleGetFunction(byref(function), self._modules.get(source), name.encode())
        self._check(status, f"Finding {name} in the kernel pack")
        status = self._cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_MEMORY)
        self._check(status, f"Reserving shared memory for {name}")
        self._functions[name] = function
        return function

    def _check(self, status: int, action: str) -> None:
        if status:
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            raise OutpostError(
                f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}.",
                "Run `toolkit env --check`; `toolkit build` makes a pack for this GPU.",
            )
