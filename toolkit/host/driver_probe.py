"""Prints what the CUDA driver says, as JSON. It runs as a bare script, since a sick driver can hang or crash."""

import ctypes
import json
from typing import Any

STUB_LIBRARY, NO_DEVICE = 34, 100
SM_COUNT, INTEGRATED, PCI_BUS, MEMORY_KHZ, BUS_BITS, PCI_DOMAIN, MAJOR, MINOR = 16, 18, 33, 36, 37, 50, 75, 76


def probe() -> dict[str, Any]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"absent": str(error)}
    status = cuda.cuInit(0)
    if status:
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        problem = f"{(text.value or b'unknown error').decode()} (CUDA error {status})"
        return {"absent" if status in (STUB_LIBRARY, NO_DEVICE) else "error": problem}

    def ask(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        value = kind()
        if status := getattr(cuda, function)(ctypes.byref(value), *arguments):
            raise SystemExit(f"{function} failed with CUDA error {status}")
        return int(value.value)

    def describe(device: int) -> dict[str, Any]:
        def attribute(number: int) -> int:
            return ask("cuDeviceGetAttribute", number, device)

        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        return {
            "name": name.value.decode(),
            "capability": [attribute(MAJOR), attribute(MINOR)],
            "sms": attribute(SM_COUNT),
            "integrated": bool(attribute(INTEGRATED)),
            "total_bytes": ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
            # Tegra's clock and bus width are wrong.
            "bandwidth_gbps": None if attribute(INTEGRATED) else attribute(MEMORY_KHZ) * attribute(BUS_BITS) / 4e6,
            "bus": f"{attribute(PCI_DOMAIN):08X}:{attribute(PCI_BUS):02X}",
        }

    version = ask("cuDriverGetVersion")
    gpus = [describe(ask("cuDeviceGet", index)) for index in range(ask("cuDeviceGetCount"))]
    return {"cuda": [version // 1000, version % 1000 // 10], "gpus": gpus}


if __name__ == "__main__":
    print(json.dumps(probe()))
