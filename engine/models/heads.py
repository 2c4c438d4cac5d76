"""Drafters that read their model's residual stream. Each is the one decoder, with another way in.

A row takes a token's embedding, and what the model made of the token before it. For a further draft the model has
made nothing yet, and the head's own last result stands in.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer
from engine.memory.drafter import head_buffers
from engine.models.decoder import NativeDecoder, Tap
from engine.models.weights import Weights
from engine.ops.interface import Batch, Linear, Norm, Ops
from engine.specs.drafter import DrafterSpec, EagleSpec


class HeadInputs(NamedTuple):
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Linear
    feature_norms: Sequence[Norm] = ()


class Head(NativeDecoder, ABC):
    def __init__(self, spec: DrafterSpec, config: EngineConfig, weights: Weights, inputs: HeadInputs, ops: Ops) -> None:
        super().__init__(spec.decoder, config, weights, ops)
        self._device, self._weights_in = current_device(config), inputs
        self._buffers |= self._device.allocate(head_buffers(spec, config))

    @abstractmethod
    def take_from_model(self, rows: int) -> None:
        """Fills `hidden` from the model's last step."""

    @abstractmethod
    def take_own(self, results: Buffer) -> None:
        """Readies its results, in place, as its next inputs."""

    @abstractmethod
    def _enter(self, joined: Buffer, hidden: Buffer) -> None:
        """Makes `hidden` the residual stream of the first layer."""

    def embed(self, batch: Batch, sampled: Buffer) -> None:
        embedded = self._buffers["embedded"][: len(batch.tokens)]
        self.ops.embed(self.weights.embedding, batch, sampled, self.history, embedded)

    def forward(self, batch: Batch, depth: int | None = None, early: Buffer | None = None) -> None:
        step, width = self._activations(batch), self._spec.hidden_size
        joined, embedded = step.view("joined", 2 * width), self._buffers["embedded"][: len(batch.tokens)]
        self.ops.normalise(embedded, self._weights_in.embedding_norm, joined[:, :width])
        self.ops.normalise(step.hidden, self._weights_in.hidden_norm, joined[:, width:])
        self._enter(joined, step.hidden)
        super().forward(batch, depth, early)


class MtpHead(Head):
    def __init__(
        self,
        spec: DrafterSpec,
        config: EngineConfig,
        weights: Weights,
        inputs: HeadInputs,
        ops: Ops,
        model: NativeDecoder,
    ) -> None:
        super().__init__(spec, config, weights, inputs, ops)
        self._model = model
        self._picture_rows: list[slice] = []

    def keep_pictures(self, rows: list[slice]) -> None:
        """The next `embed` gives `rows` the model's present inputs from one row on, which hold the tower's features."""
        self._picture_rows = rows
        for each in rows:
            self._device.copy(self._model.hidden[each.start + 1 : each.stop + 1], self._buffers["pictures"][each])

    def embed(self, batch: Batch, sampled: Buffer) -> None:
        super().embed(batch, sampled)
        for rows in self._picture_rows:
            self._device.copy(self._buffers["pictures"][rows], self._buffers["embedded"][rows])
        self._picture_rows = []

    def take_from_model(self, rows: int) -> None:
        self.ops.normalise(self._model.hidden[:rows], self._model.weights.norm, self.hidden[:rows])

    def take_own(self, results: Buffer) -> None:
        self.ops.normalise(results, self.weights.norm, results)

    def _enter(self, joined: Buffer, hidden: Buffer) -> None:
        self.ops.linear(joined, self._weights_in.fc, hidden)


class EagleHead(Head):
    def __init__(
        self,
        spec: DrafterSpec,
        config: EngineConfig,
        weights: Weights,
        inputs: HeadInputs,
        ops: Ops,
        model: NativeDecoder,
    ) -> None:
        super().__init__(spec, config, weights, inputs, ops)
        assert isinstance(spec.head, EagleSpec)
        self._options = spec.head
        features, in_order, width = self._buffers["features"], self._buffers["in_order"], spec.head.tapped_width
        self._device.upload(np.arange(len(in_order), dtype=np.int32), in_order)
        model.taps = [
            Tap(layer, in_order, features[:, place * width : (place + 1) * width])
            for place, layer in enumerate(spec.head.taps)
        ]

    def take_from_model(self, rows: int) -> None:
        features = self._buffers["features"][:rows]
        for place, norm in enumerate(self._weights_in.feature_norms):
            part = features[:, place * len(norm.weight) : (place + 1) * len(norm.weight)]
            self.ops.normalise(part, norm, part)
        self.ops.linear(features, self._weights_in.fc, self.hidden[:rows])

    def take_own(self, results: Buffer) -> None:
        if self._options.norm_output:
            self.ops.normalise(results, self.weights.norm, results)

    def _enter(self, joined: Buffer, hidden: Buffer) -> None:
        if self._options.norm_before_residual:
            self.ops.normalise(hidden, self._weights_in.hidden_norm, hidden)
