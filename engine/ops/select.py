"""Gives each op to the first back end that works here, and records why the others lost."""

import logging
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import cast

from engine.config import EngineConfig
from engine.device.context import FREE_MEMORY, is_out_of_memory
from engine.errors import OutpostError
from engine.ops.interface import OPS, Ops
from engine.ops.logits import LOGITS_OPS
from engine.specs.model import ModelSpec

log = logging.getLogger(__name__)

BACKENDS = {
    "cuda": "engine.ops.cuda.backend",
    "triton": "engine.ops.triton.backend",
    "flashinfer": "engine.ops.flashinfer.backend",
    "cpu": "engine.ops.cpu.backend",
    "reference": "engine.ops.reference",
}
"""Each module has `load(config, spec)`. It returns an object with some of the ops as methods, and with why it cannot
serve others for this model in an optional dictionary, `declined`. If it can serve none, it raises."""
EXTRAS = {"triton": ("attention", "varlen_attention"), "flashinfer": ("attention",)}
"""The ops of the back ends that need an optional package. Importing one costs time and memory, so it is done only if
one of these is still open."""


@dataclass(frozen=True)
class Selection:
    ops: Ops
    backends: dict[str, str]
    """The back end of each op."""
    obstacles: dict[str, OutpostError]
    """Why a back end did not get an op that it was preferred for."""

    @property
    def lost(self) -> dict[str, str]:
        """The obstacles, worded for a log."""
        return {name: str(error) for name, error in self.obstacles.items()}


def select_ops(config: EngineConfig, spec: ModelSpec | None = None) -> Selection:
    """Without a `spec`, tells which back ends work on this machine; the ops are then not sized for a model."""
    forced = config.attention_backend
    turns = [(name, EXTRAS.get(name, OPS)) for name in config.backends]
    if forced != "auto":
        turns.insert(0, (forced, ("attention",)))
    if unknown := [name for name, _ in turns if name not in BACKENDS]:
        raise OutpostError(f"There is no back end named {unknown[0]!r}.", f"Choose from: {', '.join(BACKENDS)}.")
    # Asking for `cuda` where it is listed anyway is a preference, which other back ends may stand in for.
    binding = forced not in ("auto", "reference") and not (forced == "cuda" and forced in config.backends)

    ops = SimpleNamespace()
    chosen: dict[str, str] = {}
    obstacles: dict[str, OutpostError] = {}
    loaded: dict[str, object] = {}
    if spec and spec.hosted:
        chosen = {op: "torch" for op in OPS if op not in ("embed", "gather", "sample", *LOGITS_OPS)}
        if binding:
            raise _refusal(forced, OutpostError("transformers runs this model's layers, with torch's attention."))
    for name, offered in turns:
        wanted = [op for op in offered if op not in chosen]
        if wanted and name not in loaded:
            try:
                loaded[name] = import_module(BACKENDS[name]).load(config, spec)
            except Exception as error:
                log.debug("The %s back end failed to load", name, exc_info=True)
                loaded[name] = None
                obstacles[name] = _explain(name, error)
        backend = loaded.get(name)
        declined = getattr(backend, "declined", {})
        wanted = [op for op in wanted if hasattr(backend, op)]
        if reasons := [f"{op}: {declined[op]}" for op in wanted if op in declined]:
            obstacles[name] = OutpostError(" ".join(reasons))
        for op in wanted:
            if op not in declined:
                chosen[op] = name
                setattr(ops, op, getattr(backend, op))
        if binding and "attention" not in chosen:
            raise _refusal(forced, obstacles[forced])
    if missing := [op for op in OPS if op not in chosen]:
        causes = "".join(f"\n{name}: {error.cause}" for name, error in obstacles.items())
        fixes = " ".join(error.fix for error in obstacles.values() if error.fix) or "Mend the cause above."
        raise OutpostError(
            f"No back end can run {', '.join(missing)}.{causes}",
            f"{fixes} Or add the slower `reference` to the recipe's back ends.",
        )
    return Selection(cast(Ops, ops), {op: chosen[op] for op in OPS}, obstacles)


def _explain(name: str, error: Exception) -> OutpostError:
    if isinstance(error, OutpostError):
        # A copy, since the traceback would keep alive whatever the back end had allocated.
        return OutpostError(error.cause, error.fix)
    cause = f"{type(error).__name__}: {error}"
    if is_out_of_memory(error):
        return OutpostError(cause, FREE_MEMORY)
    if name in EXTRAS and isinstance(error, ImportError):
        # FlashInfer's back end needs Triton too.
        package = error.name if error.name in EXTRAS else name
        return OutpostError(cause, f"Run `toolkit setup --with {package}`.")
    return OutpostError(cause)


def _refusal(name: str, obstacle: OutpostError) -> OutpostError:
    cause = f"The {name} back end cannot serve attention. {obstacle.cause}"
    if obstacle.fix:
        return OutpostError(cause, f"{obstacle.fix} Or leave out --attention-backend.")
    return OutpostError(cause, "Leave out --attention-backend.")
