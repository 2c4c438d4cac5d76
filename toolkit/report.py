"""The report of `toolkit env`: gathers the facts, probes the runtime, and lists the problems."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import toolkit
from engine.errors import OutpostError
from engine.ops.cuda.pack import Pack, format_version
from engine.specs.model import read_spec
from toolkit.build import ensure_pack, find_pack, wanted_pack
from toolkit.host import software, telemetry
from toolkit.host.machine import Machine, read_machine
from toolkit.host.source import Source
from toolkit.install import require_runtime
from toolkit.launch import model_source
from toolkit.plan import SMALLEST_CONTEXT, base_config
from toolkit.probe import CHECK_SECONDS, run_probe
from toolkit.problems import Problem, driver_problems, machine_problems, package_problems, probe_problems
from toolkit.runtime import choose_runtime
from toolkit.schema import UsageError, file_error
from toolkit.settings import Settings
from toolkit.target import Target, choose_target, require_gpu

log = logging.getLogger(__name__)


def make_report(
    settings: Settings, source: Source, check: bool = False, seconds: float = CHECK_SECONDS
) -> dict[str, Any]:
    """`seconds` is the time limit of the check."""
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(read, source) for read in (software.read_container_runtime, telemetry.read_jetson_stats)]
        machine, python = read_machine(source), software.read_python(source)
        containers, jetson_stats = (reading.result() for reading in slow)
    mode, temperatures = telemetry.read_power_mode(source), telemetry.read_temperatures(source)
    rails = telemetry.read_rails(source)

    problems: list[Problem] = []
    target, runtime = None, {}
    try:
        target = choose_target(settings, machine)
    except UsageError:
        raise
    except OutpostError as error:
        problems.append(Problem.of(error))
    else:
        runtime = source.answer("runtime", lambda: _examine(target, python, check, bool(settings.model_path), seconds))
        problems += [Problem(**problem) for problem in runtime.get("problems", ())]
        if not runtime:
            problems += _judge_saved_facts(target, python)
        problems += driver_problems(target)
    problems += machine_problems(machine, mode, temperatures, containers)
    problems.sort(key=lambda problem: problem.severity != "error")

    return {
        "version": toolkit.__version__,
        "recipe": target.recipe.name if target else None,
        "recipe_reason": target.reason if target else None,
        "board": target.board_name if target else None,
        "runtime": choose_runtime(target).name if target else None,
        "runtime_reason": choose_runtime(target).reason if target else None,
        **_hardware(machine, target),
        "system": {"name": software.read_system_name(source), "kernel": machine.kernel or None, "cpu": machine.cpu},
        "power_mode": {"id": mode.id, "name": mode.name} if mode else None,
        "gpu_clock": telemetry.read_gpu_clock(source),
        "temperatures_celsius": temperatures,
        "power_watts": telemetry.total_watts(rails),
        "rails_watts": rails,
        "jetson_stats": jetson_stats or None,
        "containers": containers,
        "python": python.get("version"),
        "packages": python.get("packages", {}),
        "torch_cuda": (python.get("torch") or {}).get("cuda"),
        "kernel_pack": runtime.get("kernel_pack"),
        "backends": runtime.get("backends", {}),
        "lost_backends": runtime.get("lost", {}),
        "passed": runtime.get("passed", []),
        "problems": [asdict(problem) for problem in problems],
    }


def _hardware(machine: Machine, target: Target | None) -> dict[str, Any]:
    jetson, driver = machine.jetson, machine.driver
    integrated = bool(machine.gpu and machine.gpu.integrated)
    return {
        **{name: getattr(jetson, name, None) for name in ("model", "module", "l4t", "jetpack")},
        "jetpack_guessed": bool(jetson and jetson.guess),
        "gpus": [
            {
                "name": gpu.name,
                "compute_capability": format_version(gpu.capability),
                "sms": gpu.sms,
                "total_bytes": None if gpu.integrated else gpu.total_bytes,
                "free_bytes": None if gpu.integrated else gpu.free_bytes,
            }
            for gpu in machine.gpus
        ],
        "driver": {"version": driver.version, "cuda": format_version(driver.cuda) if driver.cuda else None},
        "memory": {
            "unified": target.unified if target and target.recipe.device == "cuda" else integrated,
            **asdict(machine.memory),
        },
    }


def _judge_saved_facts(target: Target, python: dict[str, Any]) -> Iterator[Problem]:
    """For a tree with no record of a run. One that was copied by hand may lack the driver's answer too."""
    if target.machine.driver.absent or target.machine.driver.error:
        try:
            require_gpu(target)
        except OutpostError as error:
            yield Problem.of(error)
    yield from package_problems(target, python)


def _examine(target: Target, python: dict[str, Any], check: bool, with_model: bool, seconds: float) -> dict[str, Any]:
    """Goes through what `serve` needs. Each step runs only if no error so far would make it fail too."""
    problems: list[Problem] = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except OutpostError as error:
            problems.append(Problem.of(error))
        except OSError as error:
            problems.append(Problem.of(file_error(error)))

    def sound() -> bool:
        return all(problem.severity != "error" for problem in problems)

    pack = model = None
    if target.machine.gpu or target.recipe.architectures or target.settings.kernel_pack:
        with noting():
            pack = find_pack(target)
    before = len(problems)
    with noting():
        require_gpu(target)
    problems += package_problems(target, python)
    can_probe = all(problem.severity != "error" for problem in problems[before:])
    if pack is None and target.uses_pack and sound():
        if check:
            with noting():
                pack = ensure_pack(target)
        else:
            problems.append(Problem("The kernels are not built yet; `serve` will do it.", wanted_pack(target).command))
    if with_model and sound():
        with noting():
            model = model_source(target).fetch(weights=False)
            require_runtime(target, choose_runtime(target, read_spec(model)))
    found: dict[str, Any] = {}
    if can_probe:
        check = check and sound()
        log.log(logging.INFO if check else logging.DEBUG, "Running the ops and a small model in a child process.")
        config = base_config(target, None, Path(), SMALLEST_CONTEXT, SMALLEST_CONTEXT)
        config = replace(config, kernel_pack=str(pack.folder) if pack else None)
        found = run_probe(config, check, str(model) if model else None, seconds)
        problems += probe_problems(target, found, pack is not None)
    if "lost" in found:
        found["lost"] = {name: str(OutpostError(**obstacle)) for name, obstacle in found["lost"].items()}
    return {
        "kernel_pack": _describe(pack) if pack else None,
        **{name: found[name] for name in ("backends", "lost", "passed") if name in found},
        "problems": [asdict(problem) for problem in problems],
    }


def _describe(pack: Pack) -> dict[str, Any]:
    return {"path": str(pack.folder), "architectures": list(pack.architectures), "compiler": pack.compiler}
