"""Gives each op to the first back end that works here, and records why the others lost."""

import logging
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import cast

from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.models.spec import ModelSpec
from engine.ops.interface import OPS, Ops

log = logging.getLogger(__name__)

BACKENDS = {"cuda": "engine.ops.cuda.backend", "reference": "engine.ops.reference"}
"""Each module has `load(config, spec)`. It returns an object with some of the ops as methods, and with why it cannot
serve others for this model in an optional dictionary, `declined`. If it can serve none, it raises."""


@dataclass(frozen=True)
class Selection:
    ops: Ops
    backends: dict[str, str]
    """The back end of each op."""
    lost: dict[str, str]
    """Why a back end did not get an op that it was preferred for."""


def select_ops(config: EngineConfig, spec: ModelSpec | None = None) -> Selection:
    """Without a `spec`, tells which back ends work on this machine; the ops are then not sized for a model."""
    ops = SimpleNamespace()
    chosen: dict[str, str] = {}
    lost: dict[str, str] = {}
    if spec and spec.hosted:
        chosen = {op: "torch" for op in OPS if op not in ("embed", "sample")}
    for name in config.backends:
        if name not in BACKENDS:
            raise OutpostError(f"There is no back end named {name!r}.", f"Choose from: {', '.join(BACKENDS)}.")
        try:
            backend = import_module(BACKENDS[name]).load(config, spec)
        except Exception as error:
            log.debug("The %s back end failed to load", name, exc_info=True)
            lost[name] = str(error) if isinstance(error, OutpostError) else f"{type(error).__name__}: {error}"
            continue
        declined = getattr(backend, "declined", {})
        wanted = [op for op in OPS if op not in chosen and hasattr(backend, op)]
        if reasons := [f"{op}: {declined[op]}" for op in wanted if op in declined]:
            lost[name] = " ".join(reasons)
        for op in wanted:
            if op not in declined:
                chosen[op] = name
                setattr(ops, op, getattr(backend, op))
    if missing := [op for op in OPS if op not in chosen]:
        causes = "".join(f"\n{name}: {reason}" for name, reason in lost.items())
        raise OutpostError(
            f"No back end can run {', '.join(missing)}.{causes}",
            "Mend the cause above, or add the slower `reference` to the recipe's back ends.",
        )
    return Selection(cast(Ops, ops), {op: chosen[op] for op in OPS}, lost)
