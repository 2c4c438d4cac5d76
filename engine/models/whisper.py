"""Whisper, on the ops that towers and decoders have. It holds one window of sound, and what was written of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from engine.config import EngineConfig
from engine.device.interface import Buffer, host_type
from engine.errors import OutpostError
from engine.memory.speech import pages_for
from engine.models.blocks import Runs, Stream, Workspace
from engine.models.checkpoint import Array
from engine.models.loader import Loader
from engine.models.reading import TensorReader
from engine.models.room import Room
from engine.models.storage import tensors_in
from engine.models.tower_weights import Block
from engine.models.weights import fill_model
from engine.ops.interface import Attention, Batch, LayerNorm, Linear, Matrix, Norm, Ops, Planned
from engine.specs.model import ModelSpec
from engine.specs.speech import HEAD_DIM, KEY_BIAS, STRIDE, TAPS, SpeechSpec


@dataclass(frozen=True)
class Crossing:
    """A decoder layer's attention to the encoder's moments."""

    norm: LayerNorm
    query: Linear
    key: Linear
    value: Linear
    output: Linear


@dataclass(frozen=True)
class WhisperWeights:
    first_convolution: Linear
    second_convolution: Linear
    moments: Buffer
    encoder: list[Block]
    encoder_norm: LayerNorm
    embedding: Matrix
    positions: Buffer
    decoder: list[Block]
    crossings: list[Crossing]
    decoder_norm: LayerNorm
    head: Linear

    @classmethod
    def of(cls, encoder: Any, decoder: Any, crossings: Any, **roles: Any) -> "WhisperWeights":
        return cls(
            encoder=[Block(**block) for block in encoder],
            decoder=[Block(**block) for block in decoder],
            crossings=[Crossing(**crossing) for crossing in crossings],
            **roles,
        )


class WithKeyBiases(TensorReader):
    def whole(self, name: str, *shape: int) -> Array:
        return np.zeros(shape, np.float32) if name.endswith(KEY_BIAS) else super().whole(name, *shape)


class _SpeechLoader(WithKeyBiases, Loader):
    pass


class Whisper:
    """For the engine thread."""

    def __init__(self, spec: ModelSpec, config: EngineConfig, ops: Ops) -> None:
        assert spec.speech
        if isinstance(ops.attention, Planned):
            raise OutpostError("Whisper does not run on FlashInfer.", "Pass --attention-backend cuda.")
        weights = WhisperWeights.of(**fill_model(spec, config, ops, _SpeechLoader)["speech"])
        self.weights_bytes = sum(tensor.nbytes for tensor in tensors_in(weights))
        workspace = Workspace(spec, config)
        tables = workspace.room("tables")
        self._encoder = _Encoder(spec.speech, weights, workspace, tables, ops, config.dtype)
        self._decoder = _Decoder(spec.speech, weights, workspace, tables, ops)

    def hear(self, window: NDArray[np.float32]) -> None:
        """Takes a spectrogram of [frames, bands] in place of the last."""
        self._decoder.attend_to(self._encoder.encode(window))

    def logits_after(self, tokens: Sequence[int], start: int) -> NDArray[np.float32]:
        """`tokens` follow the first `start` that were given since `hear`, and replace any later ones."""
        for position, token in enumerate(tokens, start):
            self._decoder.step(token, position)
        return self._decoder.logits()


class _Encoder:
    def __init__(
        self, spec: SpeechSpec, weights: WhisperWeights, workspace: Workspace, tables: Room, ops: Ops, dtype: str
    ) -> None:
        self._spec, self._weights, self._workspace, self._ops, self._dtype = spec, weights, workspace, ops, dtype
        self._stream = Stream(spec.encoder, spec.moments, workspace, ops)
        self._runs = Runs.send(np.array([spec.moments]), tables)
        self._tapped_rows = tables.send((STRIDE * np.arange(spec.moments)[:, None] + np.arange(TAPS)).ravel())
        self._by_channel = tables.send(np.arange(TAPS * spec.encoder.width).reshape(TAPS, -1).T.ravel())

    def encode(self, window: NDArray[np.float32]) -> Buffer:
        ops, weights, hidden = self._ops, self._weights, self._stream.hidden
        self._convolve(window, hidden)
        ops.add(weights.moments, hidden)
        for block in weights.encoder:
            self._stream.run(block, self._runs)
        ops.normalise(hidden, weights.encoder_norm, hidden)
        return hidden

    def _convolve(self, window: NDArray[np.float32], out: Buffer) -> None:
        """A convolution is a product over rows that have each channel's taps side by side."""
        spec, ops, workspace, width = self._spec, self._ops, self._workspace, self._spec.encoder.width
        frames = np.zeros((spec.frames, spec.frame_columns), host_type(self._dtype))
        taps = sliding_window_view(np.pad(window, ((1, 1), (0, 0))), TAPS, axis=0)
        frames[:, : TAPS * spec.bands] = taps.reshape(spec.frames, -1)
        sent, padded = workspace.half(0).take(*frames.shape), workspace.half(1).take(1 + spec.frames, width)
        workspace.device.upload(frames, sent)
        workspace.device.zero(padded[:1])
        ops.linear(sent, self._weights.first_convolution, padded[1:])

        by_tap, by_channel = (workspace.half(which).take(spec.moments, TAPS * width) for which in range(2))
        ops.gather(padded, self._tapped_rows, by_tap.view(-1, width))
        ops.pick(by_tap, self._by_channel, by_channel)
        ops.linear(by_channel, self._weights.second_convolution, out)


class _Decoder:
    """Both of a layer's attentions are the paged op, with a rotation that turns nothing.

    That op always caches a key and a value for the token that asks. So a query to the encoder's moments poses as the
    last of them, and brings that moment's own key and value.
    """

    def __init__(self, spec: SpeechSpec, weights: WhisperWeights, workspace: Workspace, tables: Room, ops: Ops) -> None:
        self._spec, self._weights, self._device, self._ops = spec, weights, workspace.device, ops
        width, buffers, work = spec.decoder.width, workspace.buffers, workspace.room("work")
        self._hidden, self._logits = workspace.room("hidden").take(1, width), buffers["logits"]
        self._normed, self._attended = work.take(1, width), work.take(1, width)
        self._qkv, self._inner = work.take(1, 3 * width), work.take(1, spec.decoder.inner)
        self._query, self._key_and_value = self._qkv.view(3, width)[:1], self._qkv.view(3, width)[1:]
        self._written, self._heard = (
            [Attention(layer[0], layer[1], HEAD_DIM**-0.5) for layer in buffers[name]] for name in ("written", "heard")
        )
        self._heard_rows = [layer.view(-1, width) for layer in buffers["heard"]]

        last, first_value = spec.moments - 1, len(self._heard_rows[0]) // 2
        self._last_moment = tables.send(np.array([last, first_value + last]))
        self._rotation = tables.send(np.repeat([[1, 0]], HEAD_DIM // 2, axis=1), "float32")
        self._pages = tables.send(np.arange(pages_for(max(spec.moments, spec.positions))))
        self._as_last_moment = self._batch(*map(tables.send, _layout(0, last)))
        self._tokens, self._sequences = map(tables.send, _layout(0, 0))
        self._position = tables.send_blend(np.zeros((1, 1)))
        self._history = tables.send(np.zeros(spec.positions))

    def attend_to(self, moments: Buffer) -> None:
        for crossing, cache in zip(self._weights.crossings, self._heard, strict=True):
            for product, pages in ((crossing.key, cache.keys), (crossing.value, cache.values)):
                self._ops.linear(moments, product, pages.view(-1, moments.shape[1])[: len(moments)])

    def step(self, token: int, position: int) -> None:
        ops, weights, hidden = self._ops, self._weights, self._hidden
        for values, buffer in zip(_layout(token, position), (self._tokens, self._sequences), strict=True):
            self._device.upload(values, buffer)
        self._device.upload(np.array([[position]], np.int32), self._position.rows)
        batch = self._batch(self._tokens, self._sequences)
        ops.embed(weights.embedding, batch, sampled=self._history, history=self._history, out=hidden)
        ops.blend(weights.positions, self._position, hidden, add=True)
        for index, (block, crossing) in enumerate(zip(weights.decoder, weights.crossings, strict=True)):
            self._project(block.attention_norm, block.qkv, self._qkv)
            self._attend(self._written[index], batch, block.output)
            self._project(crossing.norm, crossing.query, self._query)
            ops.gather(self._heard_rows[index], self._last_moment, self._key_and_value)
            self._attend(self._heard[index], self._as_last_moment, crossing.output)
            self._project(block.mlp_norm, block.up, self._inner)
            ops.linear(self._inner, block.down, hidden, add=True)

    def logits(self) -> NDArray[np.float32]:
        self._project(self._weights.decoder_norm, self._weights.head, self._logits)
        return self._device.download(self._logits[0])

    def _batch(self, tokens: Buffer, sequences: Buffer) -> Batch:
        return Batch(tokens, sequences, self._pages, decodes=1, longest_query=1)

    def _project(self, norm: Norm | LayerNorm, layer: Linear, out: Buffer) -> None:
        self._ops.normalise(self._hidden, norm, self._normed)
        self._ops.linear(self._normed, layer, out)

    def _attend(self, cache: Attention, batch: Batch, output: Linear) -> None:
        self._ops.attention(self._qkv, self._rotation, cache, batch, self._attended)
        self._ops.linear(self._attended, output, self._hidden, add=True)


def _layout(token: int, position: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """A `Batch`'s tokens and sequences, for one token whose cache slot is its position."""
    return np.array([[token, position, 0, 0, 0, 0]], np.int32), np.array([[0, 1, position + 1, 0]], np.int32)
