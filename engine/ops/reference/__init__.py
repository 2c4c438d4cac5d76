"""Every op in plain torch: the definition that other back ends are tested against, and most of what a CPU runs."""

from engine.config import EngineConfig
from engine.ops.reference.delta import DeltaReference
from engine.ops.reference.loading import LoadingReference
from engine.ops.reference.logits import LogitsReference
from engine.ops.reference.low_rank import LowRankReference
from engine.ops.reference.tower import TowerReference
from engine.specs.model import ModelSpec


class ReferenceOps(LowRankReference, DeltaReference, TowerReference, LogitsReference, LoadingReference):
    pass


def load(config: EngineConfig, spec: ModelSpec | None) -> ReferenceOps:
    return ReferenceOps()
