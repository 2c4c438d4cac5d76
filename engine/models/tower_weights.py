"""Builds a vision tower's weights from a checkpoint, one tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from engine.models.checkpoint import Stored
from engine.models.vision import VisionSpec
from engine.ops.interface import Linear, Norm

if TYPE_CHECKING:
    from engine.models.weights import Loader, Reader


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True)
class Block:
    attention_norm: Norm | LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: Norm | LayerNorm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Merger:
    """Turns each token's patches into an embedding for the decoder."""

    norm: Norm | LayerNorm
    """As wide as a patch, or as all of a token's patches."""
    layers: list[Linear]
    """With GELU between them."""


@dataclass(frozen=True)
class TowerWeights:
    patches: Tensor  # [width, 3 * frames * patch * patch]
    patch_bias: Tensor | None
    positions: Tensor | None  # [position_side ** 2, width]
    blocks: list[Block]
    merger: Merger
    early_mergers: list[Merger]


def load_tower(spec: VisionSpec, out_width: int, load: "Loader") -> TowerWeights:
    names, width, merged = spec.names, spec.width, spec.width * spec.merge**2

    def norm(name: str, size: int = width) -> Norm | LayerNorm:
        scale = load.norm(name, size, spec.norm_eps)
        return scale if spec.rms_norm else LayerNorm(scale.weight, load.tensor(f"{name}.bias", size), scale.eps)

    def block(name: str) -> Block:
        up, down = [f"{name}.{part}" for part in names.up], f"{name}.{names.down}"
        _pad_mlp(load, spec, up, down)
        return Block(
            attention_norm=norm(f"{name}.{names.norms[0]}"),
            qkv=load.linear({f"{name}.{part}": 3 * width // len(names.qkv) for part in names.qkv}, width, True),
            output=load.linear({f"{name}.{names.output}": width}, width, True),
            mlp_norm=norm(f"{name}.{names.norms[1]}"),
            up=load.linear(dict.fromkeys(up, spec.padded_inner), width, True, spec.gated),
            down=load.linear({down: width}, spec.padded_inner, True),
        )

    def merger(parts: Sequence[str], norm_size: int) -> Merger:
        layers = [{name: out_width if name == parts[-1] else merged} for name in parts[1:]]
        return Merger(norm(parts[0], norm_size), [load.linear(layer, merged, spec.merger_bias) for layer in layers])

    kernel = (spec.patch, spec.patch) if spec.tile else (spec.frames, spec.patch, spec.patch)
    return TowerWeights(
        load.tensor(f"{names.patches}.weight", width, 3, *kernel).flatten(1),
        load.tensor(f"{names.patches}.bias", width) if spec.patch_bias else None,
        load.tensor(f"{names.positions}.weight", spec.position_side**2, width) if spec.position_side else None,
        [block(f"{names.blocks}.{index}") for index in range(spec.depth)],
        merger(names.merger, width),
        [
            merger([part.format(index) for part in names.early_merger], merged)
            for index in range(len(spec.early_layers))
        ],
    )


@dataclass(frozen=True)
class _Padded(Stored):
    """Stands in the checkpoint for a smaller tensor, and reads as zeros past its ends."""

    source: "Reader"
    rows: int

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        stop = min(stop or self.shape[0], self.shape[0])
        slab = self.source(start, stop) if start < self.rows else self.source(0, self.rows)[:0]
        columns = (0, self.shape[1] - slab.shape[1]) if slab.dim() == 2 else ()
        return F.pad(slab, (*columns, 0, stop - start - len(slab)))


def _pad_mlp(load: "Loader", spec: VisionSpec, up: Sequence[str], down: str) -> None:
    if (checkpoint := load.checkpoint) is None or spec.inner == spec.padded_inner:
        return

    def pad(name: str, source: "Reader", rows: int, *shape: int) -> None:
        checkpoint.unused[name] = _Padded(name, checkpoint.folder, 0, "F32", shape, source, rows)

    width, inner, padded = spec.width, spec.inner, spec.padded_inner
    for module in up:
        pad(f"{module}.weight", load.open(module, inner, width), inner, padded, width)
        pad(f"{module}.bias", checkpoint.take(f"{module}.bias", (inner,)).read, inner, padded)
    pad(f"{down}.weight", load.open(down, width, inner), width, width, padded)
