"""Fills a list of tensors from a checkpoint. All their memory is taken first, and then the files are read."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer, host_type, type_of
from engine.memory.packing import INT8, packed_buffers, packing, slab_rows
from engine.memory.weights import held_entries, own_buffers
from engine.models.checkpoint import Array, Checkpoint, ReadRows
from engine.models.matrices import MatrixWriter
from engine.models.quantized import Quantized, is_scattered, stored_format
from engine.models.reading import TensorReader
from engine.ops.interface import Matrix
from engine.ops.loading import LoadingOps
from engine.ops.packed import Packed, packed_in
from engine.specs.scheme import Format, Scheme
from engine.specs.tensors import (
    Entry,
    MatrixSpec,
)

log = logging.getLogger(__name__)


class Loader(TensorReader):
    """With no checkpoint, the weights are random."""

    def __init__(
        self, checkpoint: Checkpoint | None, config: EngineConfig, ops: LoadingOps, scheme: Scheme | None = None
    ) -> None:
        super().__init__(checkpoint, scheme)
        self.config, self._device = config, current_device(config)
        self._writer = MatrixWriter(self._device, ops)
        self._buffers: dict[Entry, dict[str, Buffer]] = {}

    def fill(self, tensors: Any) -> Any:
        new = [entry for entry in held_entries(tensors) if entry not in self._buffers]
        if new:
            lists = [own_buffers(entry, self.config, self._formats(entry)) for entry in new]
            self._buffers.update(zip(new, self._device.allocate_each(lists), strict=True))
        return super().fill(tensors)

    def whole(self, name: str, *shape: int) -> Array:
        return super().whole(name, *shape) if self.checkpoint else self._writer.normal(*shape)

    def _hold(self, entry: Entry, role: str, values: Array) -> Buffer:
        return self._set(self._buffers[entry][role], values)

    def _hold_matrix(self, spec: MatrixSpec) -> Matrix:
        return self._arranged(self._matrix(spec))

    def _set(self, buffer: Buffer, values: Array) -> Buffer:
        self._device.upload(values.astype(host_type(type_of(buffer))), buffer)
        return buffer

    def _formats(self, entry: Entry) -> list[Format | None] | None:
        """How the files hold a matrix's parts, if they have more to say than the config."""
        if not (isinstance(entry, MatrixSpec) and self.checkpoint and self.scheme):
            return None
        if entry.reworked:
            return [None] * len(entry.parts)
        return [stored_format(self.checkpoint, self.scheme, part.module) for part in entry.parts]

    def _matrix(self, spec: MatrixSpec) -> Matrix:
        buffers, packed = self._buffers[spec], packing(self.config, spec, self._formats(spec))
        out: Matrix = packed_in(buffers, packed.bits, spec.shape[0]) if packed else buffers["values"]
        if self.checkpoint is None:
            self._writer.random(out, spec.random_gain)
            if "order" in buffers:
                self._device.upload(np.arange(spec.columns, dtype=np.int32), buffers["order"])
            return out

        sources = [self._source(spec, part) for part in spec.parts]
        quantized = [source for source in sources if isinstance(source, Quantized)]
        if len(quantized) == len(sources):
            if isinstance(out, Packed) and all(source.format.bits == out.bits for source in quantized):
                if kept := self._with_stored_codes(spec, quantized, out):
                    return kept
                if packed != INT8:
                    out = self._beyond_the_plan(spec)
            group = quantized[0].format.group or spec.columns
            if all(source.is_fp8_in_runs_of(group) for source in quantized):
                self._writer.fp8(spec, [source.rows for source in quantized], out, group)
                return out
        if isinstance(out, Packed) and out.bits == 4 and spec.after:
            sizes, norm = _column_sizes(sources, spec.columns), self._fill(spec.after).weight
            self._set(norm, self._device.download(norm).astype(np.float32) * sizes)
            self._writer.numbers(spec, sources, out, 1 / sizes)
        else:
            self._writer.numbers(spec, sources, out)
        return replace(out, order=None) if isinstance(out, Packed) else out

    def _arranged(self, matrix: Matrix) -> Matrix:
        """The `cpu` back end has a layout of its own for packed weights, which the reference ops read too."""
        if not (isinstance(matrix, Packed) and self.config.device == "cpu" and "cpu" in self.config.backends):
            return matrix
        from engine.ops.cpu.blocked import rearrange  # which imports torch

        return rearrange(matrix)

    def _with_stored_codes(self, spec: MatrixSpec, sources: Sequence[Quantized], out: Packed) -> Packed | None:
        """None unless one order of the columns puts every part's into their groups."""
        order = sources[0].groups.argsort(kind="stable")
        if not all(source.fits(order, out.group) for source in sources):
            return None
        self._writer.codes(spec, [source.regrouped(order, out.group) for source in sources], out)
        if out.order is not None:
            self._device.upload(order.astype(np.int32), out.order)
        elif is_scattered(order):  # which the config did not say
            return replace(out, order=self._device.send(order.astype(np.int32)))
        return out

    def _beyond_the_plan(self, spec: MatrixSpec) -> Packed:
        modules = ", ".join(part.module for part in spec.parts)
        log.warning("Held in 8 bits, beyond the plan, as their groups do not line up: %s", modules)
        buffers = self._device.allocate(packed_buffers(*spec.shape, *INT8, self.config.dtype))
        return packed_in(buffers, INT8.bits, spec.shape[0])


def _column_sizes(readers: Sequence[ReadRows], columns: int) -> Array:
    """How large each input's weights are, about 1, judged by each projection's first slab.

    Training gives strong inputs small weights, which a step shared with larger ones rounds worst. Moving these sizes
    into the norm evens the columns out at no cost, as SINQ (arXiv:2509.22944) observes.
    """
    shares = np.zeros(columns, np.float32)
    for read in readers:
        squares = np.square(read(0, slab_rows(columns)).astype(np.float32))
        shares += np.einsum("r,rc->c", 1 / squares.sum(1).clip(min=1e-24), squares)  # Each row counts alike.
    sizes = np.sqrt(shares)
    if not 0 < sizes.mean() < np.inf:
        return np.ones(columns, np.float32)
    relative: Array = (sizes / sizes.mean()).clip(1 / 4, 4)
    return relative
