"""Refuses the checkpoints that loading would refuse, with no device and no memory for the weights."""

from typing import Any

from engine.memory.packing import TILE_ROWS
from engine.memory.weights import model_tensors
from engine.models.checkpoint import Array
from engine.models.opening import account_for, open_checkpoint
from engine.models.reading import TensorReader
from engine.models.weights import unexplained
from engine.models.whisper import WithKeyBiases
from engine.specs.model import ModelSpec
from engine.specs.tensors import Entry, MatrixSpec


class Inspector(TensorReader):
    """Takes the tensors that a loader would, reads the first rows of each matrix, and keeps nothing."""

    def _hold(self, entry: Entry, role: str, values: Array) -> Any:
        return None

    def _hold_matrix(self, spec: MatrixSpec) -> Any:
        for part in spec.parts:
            self._source(spec, part)(0, TILE_ROWS)


class _SpeechInspector(WithKeyBiases, Inspector):
    pass


def inspect_weights(spec: ModelSpec, folder: str) -> None:
    """Of a model that is not hosted."""
    checkpoint = open_checkpoint(folder, spec)
    inspector = _SpeechInspector if spec.transcribes else Inspector
    inspector(checkpoint, spec.scheme).fill(model_tensors(spec))
    account_for(checkpoint, unexplained(spec, checkpoint))
