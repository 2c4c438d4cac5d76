"""The CUDA driver's library, which is all that our kernels need.

Names with `_v2` replaced calls with 32-bit sizes. None is used that the driver of JetPack 6.0, CUDA 12.2, lacks,
except to confine work to some SMs.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from typing import Any

from engine.errors import OutpostError

LIBRARY = "libcuda.so.1"
"""By name: each release of JetPack keeps it in another folder."""

OUT_OF_MEMORY = 2
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR, SHARED_MEMORY_PER_SM = 16, 75, 76, 81
STACK_SIZE = 0

_P = c_void_p  # a handle, an address on the device, or where a result goes
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_P,),
    "cuGetErrorString": (c_int, _P),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxGetState": (c_int, _P, _P),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxSetCurrent": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuCtxGetDevice": (_P,),
    "cuCtxSetLimit": (c_int, c_size_t),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (_P,),
    "cuMemHostAlloc": (_P, c_size_t, c_uint),
    "cuMemFreeHost": (_P,),
    "cuMemcpyHtoDAsync_v2": (_P, _P, c_size_t, _P),
    "cuMemcpyDtoHAsync_v2": (_P, _P, c_size_t, _P),
    "cuMemcpyDtoDAsync_v2": (_P, _P, c_size_t, _P),
    "cuMemsetD8Async": (_P, c_ubyte, c_size_t, _P),
    "cuStreamCreate": (_P, c_uint),
    "cuStreamDestroy_v2": (_P,),
    "cuStreamSynchronize": (_P,),
    "cuStreamBeginCapture_v2": (_P, c_int),
    "cuStreamEndCapture": (_P, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, c_ulonglong),
    "cuGraphLaunch": (_P, _P),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventSynchronize": (_P,),
    "cuEventDestroy_v2": (_P,),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleUnload": (_P,),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuLaunchKernelEx": (_P, _P, _P, _P),
    "cuDeviceGetDevResource": (c_int, _P, c_int),
    "cuDevSmResourceSplitByCount": (_P, _P, _P, _P, c_uint, c_uint),
    "cuDevResourceGenerateDesc": (_P, _P, c_uint),
    "cuGreenCtxCreate": (_P, _P, c_int, c_uint),
    "cuGreenCtxStreamCreate": (_P, _P, c_uint, c_int),
}


class LibCuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise OutpostError(
                f"NVIDIA's driver cannot be loaded: {error}",
                "Run `toolkit env` for the cause, or pass `--recipe cpu` to use the CPU.",
            ) from error
        self._functions: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def function(self, name: str) -> Any:
        """It returns a status, for `check`."""
        if name not in self._functions:
            self._functions[name] = getattr(self._library, name)
            self._functions[name].argtypes = _ARGUMENTS[name]
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.function(name)(*arguments):
            self.check(status, name)

    def handle(self, name: str, *arguments: Any) -> int:
        """For calls whose first argument receives a handle or an address."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def number(self, name: str, *arguments: Any) -> int:
        """For calls whose first argument receives an integer."""
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def check(self, status: int, action: str, fix: str = "Run `toolkit env --check`.") -> None:
        if status == 0:
            return
        text = c_char_p()
        self.function("cuGetErrorString")(status, byref(text))
        cause = f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}."
        if status == OUT_OF_MEMORY:
            raise MemoryError(cause)
        raise OutpostError(cause, fix)

    def shrink_stacks(self) -> None:
        """A context starts with 1 KiB of stack for every thread that the GPU can hold: 264 MiB on an H200.

        The driver grows it again for a kernel that needs some. It cannot tell the need of one that recurses, so a
        context that the program was already using must be left alone.
        """
        self.function("cuCtxSetLimit")(STACK_SIZE, 0)  # A refusal only costs that memory.
