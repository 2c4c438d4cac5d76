"""What follows a product, as kernels/epilogue.cuh takes it."""

from ctypes import Structure

from engine.device.interface import Buffer
from engine.ops.cuda.structs import fields
from engine.ops.interface import Linear
from engine.specs.layers import Activation

STORE, ADD, GATE, STORE_FLOAT, ADD_FLOAT = range(5)


class ActivationArgs(Structure):
    _fields_ = fields("", "", "first third fifth")


ACTIVATIONS: dict[Activation, ActivationArgs] = {
    "none": ActivationArgs(),
    "silu": ActivationArgs(first=1),
    "quick_gelu": ActivationArgs(first=1.702),
    "gelu_pytorch_tanh": ActivationArgs(first=1.59576912, third=0.07135481),
    "gelu": ActivationArgs(first=1.5950158, third=0.07401129, fifth=-0.000703034),  # a fit, within 0.00003 everywhere
}
"""Each is x times the sigmoid of an odd polynomial, with these coefficients."""


def epilogue_of(layer: Linear, out: Buffer, add: bool) -> int:
    in_float32 = out.itemsize == 4
    if layer.gated:
        assert not (add or in_float32), "the kernels only store what they gate, in 16 bits"
        return GATE
    if in_float32:
        return ADD_FLOAT if add else STORE_FLOAT
    return ADD if add else STORE
