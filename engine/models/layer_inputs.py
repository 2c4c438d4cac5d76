"""Gemma 4 gives each layer an input of its own for each token: a row of a table, and a projection of the embedding.

The table is nearly half of the model and a token reads one row of it, so it stays on disk.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.device.interface import Device, host_type, type_of
from engine.models.activations import Activations
from engine.models.checkpoint import Array
from engine.ops.interface import Linear, Norm, Ops
from engine.specs.model import ModelSpec

ROWS_AT_ONCE = 64
"""So that the host holds little."""


class LayerInputWeights(NamedTuple):
    table: Callable[[NDArray[np.int32]], Array]
    projection: Linear
    norm: Norm


class OwnInput(NamedTuple):
    """How one layer takes its input in."""

    gate: Linear
    projection: Linear
    norm: Norm


class LayerInputs:
    def __init__(self, spec: ModelSpec, weights: LayerInputWeights, device: Device, ops: Ops) -> None:
        self._spec, self._weights, self._device, self._ops = spec, weights, device, ops
        self._size = spec.layers[0].own_input
        placeholders = (spec.vision.image_token, spec.vision.video_token) if spec.vision else ()
        self._placeholders = [token for token in placeholders if token is not None]

    def look_up(self, ids: NDArray[np.int32], step: Activations) -> None:
        """On the host, which must therefore know every token of the step."""
        assert ids.min() >= 0
        for placeholder in self._placeholders:
            ids = np.where(ids == placeholder, self._spec.pad_token, ids)
        inputs = step.view("layer_inputs", self._spec.layer_inputs_size)
        for start in range(0, len(ids), ROWS_AT_ONCE):
            rows = self._weights.table(ids[start : start + ROWS_AT_ONCE]).astype(np.float32) * math.sqrt(self._size)
            self._device.upload(rows.astype(host_type(type_of(inputs))), inputs[start : start + ROWS_AT_ONCE])

    def add_projection(self, step: Activations) -> None:
        """Once pictures have taken their placeholders' embeddings."""
        size = self._spec.layer_inputs_size
        projected, inputs = step.view("projected", size), step.view("layer_inputs", size)
        self._ops.linear(step.hidden, self._weights.projection, projected)
        self._ops.add_norm(projected.view(-1, self._size), self._weights.norm, inputs.view(-1, self._size))

    def take_in(self, index: int, weights: OwnInput, step: Activations) -> None:
        """Adds to the residual stream, after the layer's MLP."""
        ops, spec = self._ops, self._spec
        gated, branch = step.view("inner", self._size), step.view("branch", spec.hidden_size)
        inputs = step.view("layer_inputs", spec.layer_inputs_size).view(len(gated), spec.depth, self._size)
        ops.linear(step.hidden, weights.gate, gated)
        ops.multiply(inputs[:, index : index + 1], gated)
        ops.linear(gated, weights.projection, branch)
        ops.add_norm(branch, weights.norm, step.hidden)
