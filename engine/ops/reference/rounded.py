"""The `linear` op in the int8 arithmetic of kernels/product_int8.cu, whose cost any machine can then measure."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.memory.packing import ROUNDED_SPAN
from engine.ops.interface import Linear, Norm
from engine.ops.packed import Packed
from engine.ops.reference.decoder import DecoderReference, rms_norm

LARGEST_INPUT, LARGEST_WEIGHT = 127, 126
FIXED_POINT = 256
"""A group's scale becomes a whole number of so many parts of its row's."""
ODD_NIBBLE = 16
"""In 4 bits, an odd row's parts are so much coarser: the kernel leaves its codes in the top of their bytes."""


def rounded_linear(x: Tensor, layer: Linear, out: Tensor, norm: Norm | None = None, add: bool = False) -> None:
    weight = layer.weight
    assert isinstance(weight, Packed)
    x = rms_norm(x.float(), norm)
    x = _rounded_input(x if weight.order is None else x[:, weight.order])
    bias = None if layer.bias is None else layer.bias.float()
    DecoderReference().linear(x, replace(layer, weight=_rounded_weights(weight), bias=bias), out, add=add)


def _rounded_input(x: Tensor) -> Tensor:
    columns = x.shape[1]
    spans: Tensor = F.pad(x, (0, -columns % ROUNDED_SPAN)).unflatten(1, (-1, ROUNDED_SPAN))
    scales = spans.abs().amax(-1, keepdim=True).clamp(min=1e-20) / LARGEST_INPUT
    return spans.div(scales).round().mul(scales).flatten(1)[:, :columns]


def _rounded_weights(weight: Packed) -> Tensor:
    scales, top = weight.scales.float(), 2**weight.bits - 1  # [tiles, groups, rows]
    zeros = weight.zeros if weight.bits == 8 else torch.stack((weight.zeros & 15, weight.zeros >> 4), -1).flatten(2)
    row_scales = (scales.abs() * torch.maximum(zeros, top - zeros)).amax(1, keepdim=True) / LARGEST_WEIGHT
    parts = torch.ones_like(row_scales)
    if weight.bits == 4:
        parts[..., 1::2] = ODD_NIBBLE
    steps = (scales / row_scales.clamp(min=1e-22) * FIXED_POINT / parts).round() * parts
    fixed = replace(weight, scales=steps).unpack() + FIXED_POINT / 2
    fixed[:, 1::2] -= (fixed[:, 0::2] < 0).float()  # Two share a word, where the second lends to a negative first.
    return (fixed / FIXED_POINT).floor() * row_scales.reshape(-1, 1)[: weight.rows]
