"""Adapters that are held beside their base. They wrap the `linear` op, so the decoder does not know of them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.config import EngineConfig
from engine.device.context import current_device
from engine.device.interface import Buffer, host_type
from engine.memory.adapters import low_rank_buffers, step_buffers
from engine.memory.buffers import BufferSpec
from engine.memory.steps import HOST_STAGES
from engine.models.checkpoint import Array
from engine.models.opening import open_checkpoint, read_matrix
from engine.ops.interface import Linear, Norm, Ops
from engine.ops.low_rank import LowRank
from engine.scheduling.scheduler import Work
from engine.specs.adapter import Adapter
from engine.specs.files import CheckpointFiles
from engine.specs.model import ModelSpec
from engine.specs.tensors import MatrixSpec, NormSpec
from engine.specs.unmerged import BY_ITSELF, original_norms, read_unmerged

log = logging.getLogger(__name__)


class AdaptedOps:
    def __init__(self, spec: ModelSpec, config: EngineConfig, ops: Ops) -> None:
        self._ops, self._device = ops, current_device(config)
        unmerged = read_unmerged(spec, config)
        _warn_of_other_chats(config)
        step = self._device.allocate(step_buffers(unmerged, config))
        self._chosen = step["chosen"]
        self._stages = list(self._device.pinned(BufferSpec((HOST_STAGES, len(self._chosen)), "int32")))

        held = self._device.allocate_each([low_rank_buffers(each, unmerged, config.dtype) for each in unmerged.ranks])
        self.nbytes = sum(buffer.nbytes for buffers in held for buffer in buffers.values())
        stored = open_checkpoint(config.model_path, spec).unused if config.load_format == "auto" else None
        originals = [original_norms(spec, config, name) for name in config.adapters]

        def norm_weight(norm: NormSpec, original: dict[str, list[float]]) -> Array:
            """As the adapter was trained behind it. The one in memory may have had column sizes moved into it."""
            if stored is None or norm.module in original:
                return np.array(original.get(norm.module, 1), np.float32)
            weight: Array = stored[f"{norm.module}.weight"].read().astype(np.float32) + np.float32(norm.offset)
            return weight

        self._layers: dict[str, LowRank] = {}
        for (layer, rank), buffers in zip(unmerged.ranks.items(), held, strict=True):
            matrix = layer.matrix
            for index, adapter in enumerate(unmerged.adapters):
                down, up = _fused(adapter, matrix, rank)
                if matrix.after:
                    down *= norm_weight(matrix.after, originals[index])
                for name, values in (("down", down), ("up", up)):
                    self._device.upload(values.astype(host_type(config.dtype)), buffers[name][index])
            rows = tuple(part.rows for part in matrix.parts)
            update = LowRank(buffers["down"], buffers["up"], rows, self._chosen, step["pairs"])
            self._layers[matrix.parts[0].module] = update

    def __getattr__(self, op: str) -> Any:
        return getattr(self._ops, op)

    def choose(self, step: Sequence[Work], tokens: int) -> None:
        """Tells the device each token's adapter. `tokens` counts the step's padding too."""
        self._stages.reverse()
        stage, first = self._stages[0][:tokens], 0
        stage[:] = 0
        for work in step:
            stage[first : first + work.count] = work.request.adapter
            first += work.count
        self._device.upload(stage, self._chosen[:tokens])

    def linear(self, x: Buffer, layer: Linear, out: Buffer, norm: Norm | None = None, add: bool = False) -> None:
        if update := self._layers.get(layer.module):
            self._ops.adapted_linear(x, layer, update, out, norm, add)
        else:
            self._ops.linear(x, layer, out, norm, add)


def _warn_of_other_chats(config: EngineConfig) -> None:
    """Trainers save the tokenizer with every adapter, and change it in ways that may not matter. So none is refused."""
    served = CheckpointFiles(config.model_path).chat_marks()
    for name, folder in config.adapters.items():
        for mark, own in CheckpointFiles(folder).chat_marks().items():
            if own and own != served[mark]:
                log.warning(
                    "The adapter %s has another %s than its base, and gets the base's. %s", name, mark, BY_ITSELF
                )


def _fused(adapter: Adapter, matrix: MatrixSpec, rank: int) -> tuple[Array, Array]:
    """One adapter's `down` and `up` for all the parts."""
    down = np.zeros((len(matrix.parts) * rank, matrix.columns), np.float32)
    up, first_row = np.zeros((matrix.shape[0], rank), np.float32), 0
    for index, part in enumerate(matrix.parts):
        if update := adapter.updates.get(part.module):
            down[index * rank :][: update.rank] = read_matrix(update.down)
            up[first_row : first_row + part.rows, : update.rank] = update.scale * read_matrix(update.up)
        first_row += part.rows
    return down, up
