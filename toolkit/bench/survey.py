"""What `toolkit bench --report` finds: the check, then each figure beside its projection. Nothing is downloaded."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.specs.files import CONFIG
from engine.specs.model import read_spec
from toolkit.bench.peak import Peak, planned_peak
from toolkit.bench.sensors import sampling
from toolkit.build import find_pack
from toolkit.catalogue import read_catalogue
from toolkit.child import ask_child
from toolkit.drafter import NO_DRAFTER
from toolkit.host.machine import read_machine
from toolkit.host.source import Source
from toolkit.launch import engine_config, model_source, runnable
from toolkit.plan import Plan, make_plan
from toolkit.report import make_report
from toolkit.schema import UsageError, file_error
from toolkit.settings import Settings
from toolkit.target import Target, choose_target

log = logging.getLogger(__name__)

CHECK_SECONDS = 180
STEP_SECONDS = 240
TOTAL_SECONDS = 540
"""A step gets no more than what is left of these."""
SMALLER = "Stop other programs, or name a smaller model. If it persists, send this page."
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True}
ONE_MODEL = {"also": (), "lora_paths": (), "tp_size": 1, **NO_DRAFTER}


@dataclass
class Survey:
    machine: dict[str, Any]
    """The report of `env --check`."""
    seconds: float = 0
    stands_in: bool = False
    """This machine is not the board that --board names."""
    model: str | None = None
    """Its name, if the catalogue lists it."""
    plan: Plan | None = None
    measured: dict[str, float | None] = field(default_factory=dict)
    projected: dict[str, float | None] = field(default_factory=dict)
    failures: dict[str, OutpostError] = field(default_factory=dict)
    """By step."""

    def fail(self, step: str, error: OutpostError) -> None:
        log.error("Failed: %s. %s", step, error)
        self.failures[step] = error


def run_survey(settings: Settings, source: Source, runs: int) -> Survey:
    began = time.monotonic()
    with _pip_offline():
        machine = make_report(settings.model_copy(update={"model_path": None}), source, True, CHECK_SECONDS)
    survey = Survey(machine)
    if errors := [problem for problem in machine["problems"] if problem["severity"] == "error"]:
        survey.fail("check", OutpostError(errors[0]["message"], errors[0]["fix"]))
    with tempfile.TemporaryDirectory(prefix="outpost-shape-") as scratch:
        try:
            target = choose_target(settings, read_machine(source))
            survey.stands_in = not target.on_board
            survey.model, folder = _shape(target, Path(scratch))
            survey.plan = plan = _plan(target, folder)
            # Memory is planned for this machine, but a stand-in's SMs and clock say nothing of the board's speed.
            of_board = replace(plan, target=replace(plan.target, on_board=target.on_board))
            survey.projected = {
                "decode_tokens_per_second": of_board.projected_tokens_per_second,
                "picture_first_token_ms": of_board.projected_picture_ms,
                "peak_bytes": planned_peak(plan),
                "memory_taken_bytes": planned_peak(plan) if plan.budget.unified else None,
            }
            config = _config(plan)
        except UsageError:
            raise
        except OutpostError as error:
            survey.fail("start", error)
        except OSError as error:
            survey.fail("start", file_error(error))
        else:
            _measure(survey, plan, config, source, runs, began + TOTAL_SECONDS)
    survey.seconds = time.monotonic() - began
    return survey


@contextmanager
def _pip_offline() -> Iterator[None]:
    """A missing kernel pack is then built by a compiler that is here already, or not at all."""
    before = os.environ.get("PIP_NO_INDEX")
    os.environ["PIP_NO_INDEX"] = "1"
    try:
        yield
    finally:
        del os.environ["PIP_NO_INDEX"]
        if before is not None:
            os.environ["PIP_NO_INDEX"] = before


def _shape(target: Target, scratch: Path) -> tuple[str | None, Path]:
    """The model's name if it is a listed one, and a folder with its config."""
    source = model_source(target)
    if entry := read_catalogue().get(source.name):
        (scratch / CONFIG).write_text(json.dumps(entry["config"]))
        return source.name, scratch
    if folder := source.cached():
        return None, folder
    raise OutpostError(
        "The model is not on this machine, and a report downloads nothing.",
        "Name one that `toolkit models` lists, or run `toolkit models pull` first.",
    )


def _plan(target: Target, folder: Path) -> Plan:
    settings = target.settings.model_copy(update=RANDOM_WEIGHTS | ONE_MODEL | {"model_path": str(folder)})
    spec = read_spec(folder)
    if not spec.generates:
        raise UsageError("A report is of a model that generates text.", "Name another model, or none.")
    return make_plan(replace(target, settings=settings, on_board=True), spec, folder)


def _config(plan: Plan) -> EngineConfig:
    if runnable(plan.target).uses_pack and find_pack(plan.target) is None:
        raise OutpostError("The kernels are not built.", "Run `toolkit build`, which may download a compiler.")
    return engine_config(plan)


def _measure(survey: Survey, plan: Plan, config: EngineConfig, source: Source, runs: int, deadline: float) -> None:
    """Each step has an engine of its own, so one that crashes or hangs costs no other."""
    steps = ["decode", "picture"] if plan.spec.vision and not plan.spec.hosted else ["decode"]
    gpu = plan.target.machine.gpu
    arguments = {"runs": runs, "free_before": gpu.free_bytes if gpu else None}
    found: dict[str, Any] = {}
    peaks = []
    with sampling(source) as readings:
        for step in steps:
            seconds = max(min(STEP_SECONDS, deadline - time.monotonic()), 0)
            log.info("Timing: %s, for at most %.0f s.", step, seconds)
            told = ask_child("toolkit.bench.step", seconds, config, step=step, **arguments)
            if "error" in told:
                survey.fail(step, OutpostError(told.pop("error"), told.pop("fix", SMALLER)))
            if "peak" in told:
                peaks.append(Peak(**told.pop("peak")))
            found |= told
    decoding = found.pop("decoding", ())
    if "decode_tokens_per_second" in found:
        watts = found["decode_watts"] = readings.mean("power_watts", decoding)
        found["joules_per_token"] = watts / found["decode_tokens_per_second"] if watts else None
    if peaks:
        found |= _memory(peaks, plan.budget.unified)
    before, most = readings.first("memory_used_bytes"), readings.most("memory_used_bytes")
    if plan.budget.unified and before and most:
        found["memory_taken_bytes"] = most - before
    survey.measured = found | {
        "idle_watts": readings.first("power_watts"),
        "most_watts": readings.most("power_watts"),
        "hottest_celsius": readings.most("temperature_celsius"),
    }


def _memory(peaks: list[Peak], unified: bool) -> dict[str, float | None]:
    peak = max(peaks, key=lambda each: each.total(unified))
    return {
        "peak_bytes": peak.total(unified),
        "host_bytes": peak.host if unified else None,
        "gpu_buffer_bytes": peak.buffers or None,
        "gpu_context_bytes": peak.gpu - peak.buffers if peak.gpu else None,
    }
