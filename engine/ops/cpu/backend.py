"""The reference's products, which for a few tokens multiply by packed weights without unpacking them."""

from types import SimpleNamespace

from torch import Tensor

from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.memory.packing import packs
from engine.ops.cpu.blocked import Blocked, block_rows
from engine.ops.packed import Packed
from engine.ops.reference.low_rank import LowRankReference
from engine.specs.model import ModelSpec

MOST_TOKENS = 64
"""For more, it pays to unpack the weights and multiply in float32."""


class CpuProducts(LowRankReference):
    def slab_product(self, x: Tensor, slab: Packed) -> Tensor:
        if isinstance(slab, Blocked) and len(x) <= MOST_TOKENS:
            return slab.multiply(x)
        return super().slab_product(x, slab)


def load(config: EngineConfig, spec: ModelSpec | None) -> SimpleNamespace:
    if config.device != "cpu":
        raise OutpostError("It serves only a CPU.")
    if spec and packs(spec, config):
        if not block_rows():
            raise OutpostError("It needs an x86 CPU with AVX2.", "Unquantised weights are faster on this one.")
        if config.dtype != "float32":
            raise OutpostError(f"It does not take quantised weights in {config.dtype}.", "Leave out --dtype.")
    products = CpuProducts()
    return SimpleNamespace(linear=products.linear, adapted_linear=products.adapted_linear, experts=products.experts)
