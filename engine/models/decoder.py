"""The one decoder that serves every native family, with its caches and its activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer, Device
from engine.memory.decoder import activation_buffers, history_buffers, mixer_buffers, pool_pages, rope_buffers, ropes
from engine.memory.packing import REFINED_SETS
from engine.models.activations import Activations
from engine.models.layer_inputs import LayerInputs
from engine.models.mixers import AttentionMixer, DeltaMixer, Mixer
from engine.models.weights import LayerWeights, Weights
from engine.ops.delta import Delta
from engine.ops.interface import Attention, Batch, Linear, Norm, Ops, Rotary
from engine.ops.packed import Packed
from engine.specs.layers import AttentionSpec, DeltaSpec, LayerSpec
from engine.specs.model import ModelSpec

MOST_REFINED_SETS = 4 * REFINED_SETS
"""Of all a step's rows together. For more, reading a split head's whole low plane once costs as little."""


class _Angles(NamedTuple):
    """One RoPE, and a buffer for a step's cosines and sines."""

    rotary: Rotary
    buffer: Buffer


class Tap(NamedTuple):
    """Where a copy goes of the residual stream as it enters a layer."""

    layer: int
    in_order: Buffer  # int32: 0, 1, 2 and so on
    out: Buffer


class _Layer(NamedTuple):
    spec: LayerSpec
    weights: LayerWeights
    mixer: Mixer


class NativeDecoder:
    def __init__(self, spec: ModelSpec, config: EngineConfig, weights: Weights, ops: Ops) -> None:
        self.weights, self.ops, self._spec = weights, ops, spec
        device = current_device(config)
        self._buffers = device.allocate(activation_buffers(spec, config) | history_buffers(config.pages))
        self.hidden, self.history = self._buffers["hidden"], self._buffers["history"]
        self.taps: Sequence[Tap] = ()
        self._first_borrower = spec.depth - spec.borrowing

        self._angles = []
        for rope in ropes(spec):
            buffers = device.allocate(rope_buffers(rope, config))
            frequencies, axes = buffers["frequencies"], buffers["axes"]
            device.upload(np.array(rope.frequencies, np.float32), frequencies)
            device.upload(np.array(rope.axes, np.int32), axes)
            self._angles.append(_Angles(Rotary(frequencies, axes, rope.gain), buffers["angles"]))

        pages = pool_pages(spec, config)
        caches = device.allocate_each([mixer_buffers(layer.mixer, config, pages) for layer in spec.layers])
        self._inputs = LayerInputs(spec, weights.layer_inputs, device, ops) if weights.layer_inputs else None
        self.attention: list[Attention] = []
        self._layers = [
            _Layer(layer, held, self._mixer(layer.mixer, held, buffers, device))
            for layer, held, buffers in zip(spec.layers, weights.layers, caches, strict=True)
        ]

    def _mixer(
        self, spec: AttentionSpec | DeltaSpec, weights: LayerWeights, buffers: dict[str, Buffer], device: Device
    ) -> Mixer:
        if isinstance(spec, DeltaSpec):
            assert weights.delta
            _, convolution, log_rates, step_biases, norm = weights.delta
            delta = Delta(spec.key_heads, convolution, log_rates, step_biases, norm.weight, norm.eps, **buffers)
            return DeltaMixer(spec, weights, delta)
        if (columns := buffers.pop("columns", None)) is not None:
            device.upload(np.array(spec.attended_columns(), np.int32), columns)
        if spec.borrows is None:
            attention = Attention(
                scale=spec.scale,
                window=spec.window,
                q_norm=weights.q_norm,
                k_norm=weights.k_norm,
                borrowed=False,
                **buffers,
            )
        else:
            attention = replace(self.attention[spec.borrows], q_norm=weights.q_norm, k_norm=None, borrowed=True)
        self.attention.append(attention)
        return AttentionMixer(spec, weights, attention, ropes(self._spec).index(spec.rope), columns)

    def embed(self, batch: Batch, sampled: Buffer) -> None:
        hidden = self.hidden[: len(batch.tokens)]
        self.ops.embed(self.weights.embedding, batch, sampled, self.history, hidden, self._spec.embedding_gain)
        if self._inputs:
            assert batch.host
            self._inputs.look_up(batch.host.tokens[:, 0], self._activations(batch))

    def forward(self, batch: Batch, depth: int | None = None, early: Buffer | None = None) -> None:
        self._prepare(batch)
        self._run_layers(batch, depth, early)

    def _prepare(self, batch: Batch) -> None:
        """What follows from the embeddings and the positions, for every layer."""
        step = self._activations(batch)
        if self._inputs:
            self._inputs.add_projection(step)
        for angles, rotation in zip(self._angles, step.rotations, strict=True):
            self.ops.rotary(angles.rotary, batch, rotation)

    def _run_layers(self, batch: Batch, depth: int | None = None, early: Buffer | None = None) -> None:
        step = self._activations(batch)
        self._tap(0, step)
        for index, layer in enumerate(self._layers[:depth]):
            if index == self._first_borrower and batch.wanted:
                batch = batch.wanted
                if len(batch.tokens) == 0:
                    return
                step = self._activations(batch)
            mixed = layer.mixer.mix(self.ops, batch, step)
            self._add(mixed, layer.weights.output, layer.weights.mixer_post_norm, step)
            if layer.spec.experts:
                self._mix_experts(layer, step)
            else:
                self._feed_forward(layer, step)
            if self._inputs and layer.weights.own_input:
                self._inputs.take_in(index, layer.weights.own_input, step)
            if layer.weights.gain != 1:
                self.ops.scale(step.hidden, layer.weights.gain)
            if early is not None and index < len(early):
                self.ops.add(early[index, : len(step.hidden)], step.hidden)
            self._tap(index + 1, step)

    def _tap(self, layer: int, step: Activations) -> None:
        for tap in self.taps:
            if tap.layer == layer:
                self.ops.gather(step.hidden, tap.in_order[: len(step.hidden)], tap.out[: len(step.hidden)])

    def logits(self, hidden: Buffer, out: Buffer, sets: int | None = None) -> None:
        head, norm = self.weights.head, self.weights.norm
        self.ops.linear(hidden, head, out, norm)
        if isinstance(head.weight, Packed) and head.weight.low:
            are_few = sets and sets * len(hidden) <= MOST_REFINED_SETS
            self.ops.refine(hidden, norm, head.weight.low, out, sets if are_few else None)
        if self._spec.logit_cap:
            self.ops.cap(out, self._spec.logit_cap)

    def _activations(self, batch: Batch) -> Activations:
        return Activations(self._buffers, [each.buffer for each in self._angles], len(batch.tokens))

    def _feed_forward(self, layer: _Layer, step: Activations) -> None:
        assert layer.weights.mlp
        self._add(self._gate(layer, step), layer.weights.mlp.down, layer.weights.mlp_post_norm, step)

    def _mix_experts(self, layer: _Layer, step: Activations) -> None:
        weights, shared = layer.weights, None
        assert weights.router and weights.experts
        if weights.mlp:
            shared = step.view("branch", self._spec.hidden_size)
            self.ops.linear(self._gate(layer, step), weights.mlp.down, shared)
        routing = step.view("routing", layer.spec.router_size)
        self.ops.linear(step.hidden, weights.router, routing, norm=weights.mlp_norm)
        self.ops.experts(step.hidden, weights.mlp_norm, routing, weights.experts, shared)

    def _gate(self, layer: _Layer, step: Activations) -> Buffer:
        """The first half of the MLP."""
        assert layer.spec.mlp and layer.weights.mlp
        inner = step.view("inner", layer.spec.mlp.inner)
        self.ops.linear(step.hidden, layer.weights.mlp.gate_up, inner, norm=layer.weights.mlp_norm)
        return inner

    def _add(self, x: Buffer, projection: Linear, post_norm: Norm | None, step: Activations) -> None:
        """Adds the projection of `x` to the residual stream."""
        if post_norm is None:
            self.ops.linear(x, projection, step.hidden, add=True)
            return
        branch = step.view("branch", self._spec.hidden_size)
        self.ops.linear(x, projection, branch)
        self.ops.add_norm(branch, post_norm, step.hidden)
