"""The device of the `torch` runtime: a CPU or a GPU, whose buffers are torch's tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine.config import EngineConfig
from engine.device.interface import Device, Event, Graph, as_bytes, host_type
from engine.device.libcuda import LibCuda
from engine.errors import OutpostError
from engine.memory.buffers import BufferSpec


class _Immediate:
    """A CPU's event: its work is done by the time that it is queued."""

    def record(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


class TorchDevice(Device):
    """Works on torch's current stream."""

    def __init__(self, name: str) -> None:
        self._name, self._on_gpu = name, name == "cuda"
        self._graph_pool: Any = None

    @cached_property
    def _gpu(self) -> int:
        return torch.cuda.current_device()

    @cached_property
    def _cuda(self) -> LibCuda:
        return LibCuda()

    def reserve(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._name)

    def cut(self, block: Tensor, spec: BufferSpec) -> Tensor:
        return block[: spec.nbytes].view(getattr(torch, spec.dtype)).view(spec.shape)

    def pinned(self, spec: BufferSpec) -> NDArray[Any]:
        data = torch.empty(spec.nbytes, dtype=torch.uint8, pin_memory=self._on_gpu)
        return data.numpy().view(host_type(spec.dtype)).reshape(spec.shape)

    def upload(self, values: NDArray[Any], out: Tensor) -> None:
        if not (out.is_cuda and out.nbytes):
            _bytes_of(out).copy_(_host_bytes(values))
            return
        # Every step waits for this, and the driver takes less of the host's time than making two tensors does.
        data = np.ascontiguousarray(values)
        assert data.nbytes == out.nbytes and out.is_contiguous()
        self._cuda.call("cuMemcpyHtoDAsync_v2", out.data_ptr(), data.ctypes.data, data.nbytes, self.stream())

    def receive(self, buffer: Tensor, out: NDArray[Any]) -> None:
        if not (buffer.is_cuda and buffer.nbytes):
            _host_bytes(out).copy_(_bytes_of(buffer))
            return
        assert out.nbytes == buffer.nbytes and out.flags.c_contiguous and buffer.is_contiguous()
        self._cuda.call("cuMemcpyDtoHAsync_v2", out.ctypes.data, buffer.data_ptr(), out.nbytes, self.stream())

    def copy(self, buffer: Tensor, out: Tensor) -> None:
        _bytes_of(out).copy_(_bytes_of(buffer))

    def zero(self, out: Tensor) -> None:
        out.zero_()

    def event(self) -> Event:
        return torch.cuda.Event() if self._on_gpu else _Immediate()

    def capture(self, work: Callable[[], None]) -> Graph:
        # One graph runs at a time, so they share what back ends other than ours allocate as they go.
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # On the engine's own stream: a graph captured on another would escape an SM confinement.
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph

    def synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._gpu)  # `current_stream` builds an object each time


def as_tensor(values: NDArray[Any]) -> Tensor:
    """On the host. Unlike `from_numpy`, it knows bfloat16 and FP8."""
    return _host_bytes(values).view(getattr(torch, values.dtype.name)).view(values.shape)


def _host_bytes(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(as_bytes(values), requirements="W"))  # torch has no read-only tensors


def _bytes_of(buffer: Tensor) -> Tensor:
    return buffer.view(-1).view(torch.uint8)


@contextmanager
def opened(config: EngineConfig) -> Iterator[Device]:
    if config.device == "cpu":
        with torch.inference_mode():
            yield TorchDevice(config.device)
        return
    if not torch.cuda.is_available():
        raise OutpostError(
            f"The recipe is for a GPU, but torch {torch.__version__} cannot use one here.",
            "Run `toolkit env` for the cause, or pass `--recipe cpu` to use the CPU.",
        )
    ours = not torch.cuda.is_initialized()
    torch.cuda.synchronize()  # creates the context, and makes it this thread's
    if ours and config.tp_size == 1:  # Growing a stack waits for the device, and so for the other ranks.
        LibCuda().shrink_stacks()
    confinement = config.sm_count and _confine(config.sm_count)
    stream = confinement.Stream() if confinement else torch.cuda.Stream()
    # cuDNN's attention builds a plan for every new length, and in decoding each step has one.
    attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with torch.inference_mode(), torch.cuda.stream(stream), attention:
        yield TorchDevice(config.device)
        stream.synchronize()


_confinements: dict[int, "torch.cuda.green_contexts.GreenContext"] = {}


def _confine(sm_count: int) -> "torch.cuda.green_contexts.GreenContext":
    # Kept for good: torch's allocator goes on using a stream for as long as it caches memory from it.
    if sm_count not in _confinements:
        if not hasattr(torch.cuda, "green_contexts"):
            raise OutpostError(f"torch {torch.__version__} cannot confine work to some SMs.", "Leave --sm-count out.")
        create = torch.cuda.green_contexts.GreenContext.create
        _confinements[sm_count] = create(num_sms=sm_count, device_id=torch.cuda.current_device())  # type: ignore[assignment]
    return _confinements[sm_count]
