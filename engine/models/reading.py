"""Finds what each entry of a list of tensors is made of in a checkpoint. It needs no device."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from engine.device.interface import Buffer
from engine.models.checkpoint import Array, Checkpoint, ReadRows
from engine.models.matrices import interleave
from engine.models.quantized import open_quantized, stored_format
from engine.ops.interface import Experts, LayerNorm, Linear, Matrix, Norm
from engine.specs.scheme import Scheme
from engine.specs.tensors import (
    Entry,
    ExpertStacks,
    LinearSpec,
    MatrixSpec,
    NormSpec,
    Projection,
    ScalarSpec,
    TableSpec,
    TensorSpec,
)

RANDOM_TABLE_ROWS = 16


class TensorReader(ABC):
    def __init__(self, checkpoint: Checkpoint | None, scheme: Scheme | None) -> None:
        self.checkpoint, self.scheme = checkpoint, scheme
        self._loaded: dict[Entry, Any] = {}
        """An entry may have two roles, as a tied embedding does."""
        self._row_scales: dict[str, Array] = {}

    def fill(self, tensors: Any) -> Any:
        """The same tree, with each entry loaded."""
        return self._fill(tensors)

    def open(self, module: str, rows: int, columns: int) -> ReadRows:
        """One module's weights as real numbers, however they are stored."""
        assert self.checkpoint
        if self.scheme and (form := stored_format(self.checkpoint, self.scheme, module)):
            return open_quantized(self.checkpoint, form, module, rows, columns)
        return self.checkpoint.take(f"{module}.weight", (rows, columns)).read

    def whole(self, name: str, *shape: int) -> Array:
        """In float32."""
        assert self.checkpoint
        stored = self.checkpoint.unused.get(name)
        leading = (1,) * (len(stored.shape) - len(shape)) if stored else ()
        return self.checkpoint.take(name, (*leading, *shape)).read().reshape(shape).astype(np.float32)

    @abstractmethod
    def _hold(self, entry: Entry, role: str, values: Array) -> Buffer:
        """Keeps one of an entry's small tensors."""

    @abstractmethod
    def _hold_matrix(self, spec: MatrixSpec) -> Matrix:
        """Reads its parts through `_source`."""

    def _fill(self, tensors: Any) -> Any:
        if isinstance(tensors, dict):
            return {role: self._fill(branch) for role, branch in tensors.items()}
        if isinstance(tensors, list):
            return [self._fill(branch) for branch in tensors]
        if tensors not in self._loaded:
            self._loaded[tensors] = self._load(tensors)
        return self._loaded[tensors]

    def _load(self, entry: Entry) -> Any:
        match entry:
            case TensorSpec():
                return self._hold(entry, "values", self.whole(entry.name, *entry.shape))
            case ScalarSpec():
                stored = self.checkpoint and entry.name
                return float(self.whole(entry.name)) if stored else entry.otherwise
            case TableSpec():
                if self.checkpoint:
                    return self.checkpoint.take(entry.name, entry.shape).look_up
                rows = self.whole(entry.name, RANDOM_TABLE_ROWS, entry.shape[1])
                return lambda ids: rows[ids % RANDOM_TABLE_ROWS]
            case NormSpec():
                return self._norm(entry)
            case MatrixSpec():
                return self._hold_matrix(entry)
            case LinearSpec():
                return self._linear(entry)
            case ExpertStacks():
                experts, stacks = entry.experts, (self._fill(entry.gate_up), self._fill(entry.down))
                return Experts(*stacks, experts.count, experts.fan, experts.renormalize)

    def _norm(self, spec: NormSpec) -> Norm | LayerNorm:
        offset = spec.offset if self.checkpoint else 1.0
        values = (
            (self.whole(f"{spec.module}.weight", spec.size) + offset) * spec.gain if spec.module else np.ones(spec.size)
        )
        weight = self._hold(spec, "weight", values.take(spec.order) if spec.order else values)
        if spec.centred:
            return LayerNorm(weight, self._hold(spec, "bias", self.whole(f"{spec.module}.bias", spec.size)), spec.eps)
        return Norm(weight, spec.eps)

    def _linear(self, spec: LinearSpec) -> Linear:
        matrix, bias = spec.matrix, None
        weight = self._fill(matrix)
        if spec.bias:
            biases = [self.whole(f"{part.module}.bias", part.rows) for part in matrix.parts]
            if matrix.row_scale:
                biases = [each * self._row_scale(matrix) for each in biases]
            biases = [np.pad(each, (0, matrix.extra_rows)) for each in biases]
            bias = self._hold(spec, "bias", interleave(biases) if matrix.gated else np.concatenate(biases))
        return Linear(weight, bias, matrix.gated, spec.activation, matrix.parts[0].module)

    def _row_scale(self, spec: MatrixSpec) -> Array:
        if spec.row_scale not in self._row_scales:
            self._row_scales[spec.row_scale] = self.whole(spec.row_scale, spec.shape[0])
        return self._row_scales[spec.row_scale]

    def _source(self, spec: MatrixSpec, part: Projection) -> ReadRows:
        """One part, as it is to be held."""
        if spec.transposed:
            stored = _rows_of(self.whole(f"{part.module}_weight", spec.columns, part.rows).T)
        elif spec.stored_columns:
            stored = _rows_of(
                self.whole(f"{part.module}.weight", part.rows, *spec.stored_columns).reshape(part.rows, -1)
            )
        else:
            stored = self.open(part.module, part.rows, spec.columns)
        if not spec.reworked:
            return stored

        def read(start: int, stop: int) -> Array:
            slab = stored(start, stop) if start < part.rows else np.zeros((0, spec.columns), np.float32)
            if spec.column_order:
                slab = slab.take(spec.column_order, 1)
            if spec.row_scale:
                slab = slab.astype(np.float32) * self._row_scale(spec)[start:stop, None]
            padded = np.zeros((min(stop, part.rows + spec.extra_rows) - start, spec.shape[1]), slab.dtype)
            padded[: len(slab), : spec.columns] = slab
            return padded

        return read


def _rows_of(matrix: Array) -> ReadRows:
    return lambda start, stop: matrix[start:stop]
