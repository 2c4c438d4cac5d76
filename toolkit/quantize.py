"""Checks that a model can be quantised here, finds it text, and has the engine calibrate it."""

import gc
import logging
import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import OutpostError
from engine.memory.footprint import footprint
from engine.memory.packing import UNIT_COLUMNS
from engine.memory.weights import matrices
from engine.paths import expanded
from engine.specs.decoder_tensors import layer_tensors
from engine.specs.hub import stored_bytes
from engine.specs.model import ModelSpec, read_spec
from toolkit.launch import model_source, plan_model, start
from toolkit.plan import Plan, replan
from toolkit.schema import UsageError, format_size
from toolkit.target import Target

if TYPE_CHECKING:
    from engine.media.prompt import Prompt
    from engine.quantize.text import Windows

log = logging.getLogger(__name__)

MOST_TOKENS = 36 << 10
"""Of calibration text, with the held-out part counted twice."""
FEW_TOKENS = 4096
LONGEST_CASE = 4096
ELSEWHERE = "Quantise on a machine with more memory, and copy the folder here."


def quantize_model(target: Target, output: Path, calibration: Path | None, group: int) -> dict[str, Any]:
    """Returns the report."""
    output = expanded(output).resolve()
    _check_output(output)
    plan = plan_model(target)
    _check_model(plan)
    from engine.device.context import is_out_of_memory
    from engine.quantize.calibrate import quantize
    from engine.quantize.text import hold_out

    source = model_source(target)
    windows, held_out = hold_out(_read(calibration, plan) if calibration else _as_prompts(_written_by_the_model(plan)))
    if any(each.spans for each in windows + held_out):
        _check_room_for_the_tower(plan)
    if (tokens := sum(len(each.tokens) for each in windows)) < FEW_TOKENS and calibration:
        log.warning("Calibrating on only %d tokens. %d or more give a better model.", tokens, FEW_TOKENS)
    folder = source.fetch()
    spec, config = read_spec(folder), replace(plan.config, model_path=str(folder))
    try:
        quality = quantize(spec, config, windows, held_out, output, group)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutpostError(f"Memory ran out while calibrating: {error}", ELSEWHERE) from error
    half = replace(config, dtype="float16")
    return {
        "model": source.name,
        "output": str(output),
        "quantization": config.quantization,
        **asdict(quality),
        "calibration_tokens": tokens,
        "held_out_tokens": sum(len(each.tokens) for each in held_out),
        "checkpoint_bytes": stored_bytes(output),
        "original_checkpoint_bytes": stored_bytes(folder),
        "weights_bytes": footprint(read_spec(output), half).weights,
        "original_weights_bytes": footprint(spec, replace(half, quantization="none")).weights,
    }


def _read(path: Path, plan: Plan) -> list["Prompt"]:
    from engine.frontend.intake import Intake
    from engine.quantize.text import read_case_prompts, read_windows
    from engine.text.tokenizer import Tokenizer

    folder = model_source(plan.target).fetch(weights=False)
    if path.suffix.lower() != ".jsonl":
        return _as_prompts(read_windows(path, Tokenizer(folder), plan.spec.max_positions))
    longest = min(LONGEST_CASE, plan.spec.max_positions)
    config = replace(plan.config, model_path=str(folder), context_length=longest, max_total_tokens=LONGEST_CASE)
    return read_case_prompts(path, Intake(config, plan.spec, Tokenizer(folder)))


def _as_prompts(windows: "Windows") -> list["Prompt"]:
    from engine.media.prompt import Prompt

    return [Prompt(window) for window in windows]


def _check_room_for_the_tower(plan: Plan) -> None:
    """It runs in float32 before the layers do, and its features are kept."""
    spec, config = plan.spec, replace(plan.config, runtime="torch", dtype="float32", quantization="none")
    assert spec.vision
    whole = footprint(spec, config)
    tower = whole.weights - footprint(replace(spec, vision=None), config).weights + whole.vision
    features = 4 * MOST_TOKENS * spec.hidden_size * (1 + len(spec.vision.early_layers))
    if (needed := plan.overhead + features + max(tower, working_bytes(spec))) > plan.budget.limit:
        cause = f"Calibrating on pictures needs {format_size(needed)}; the budget is {format_size(plan.budget.limit)}."
        raise OutpostError(cause, ELSEWHERE)


def _check_output(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"{output} exists, and is not an empty folder.", "Give --output a new folder.")
    if output.is_mount():
        raise UsageError(f"{output} is a mount point, which cannot be replaced whole.", "Name a folder inside it.")
    parent = next(folder for folder in output.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise OutpostError(f"Cannot make a folder in {parent}.", "Give --output a place that you may write to.")


def _check_model(plan: Plan) -> None:
    spec, name = plan.spec, plan.target.settings.model_path
    if not spec.layers:
        raise OutpostError(f"{name} has no decoder to quantise.", "Serve it with --quantization int8.")
    if spec.scheme:
        raise OutpostError(f"{name} is already quantised: {spec.scheme}.", "Serve it, or name its 16-bit original.")
    if spec.hidden_size % UNIT_COLUMNS:
        raise OutpostError(f"{name} is {spec.hidden_size} wide; packing needs a multiple of 64.", "Serve it as it is.")
    if (needed := plan.overhead + working_bytes(spec)) > plan.budget.limit:
        raise OutpostError(
            f"Calibrating {name} needs {format_size(needed)}; the budget is {format_size(plan.budget.limit)}.",
            ELSEWHERE,
        )


def working_bytes(spec: ModelSpec) -> int:
    """In float32: the text's states, a layer and its inputs' moments, and the copies that rounding works on."""
    width, layers = spec.hidden_size, [matrices(layer_tensors(spec, index)) for index in range(spec.depth)]
    layer = max(sum(math.prod(matrix.shape) for matrix in each) for each in layers)
    inner = max([each.inner for each in spec.mlps] + [each.inner for each in spec.mixtures])
    rounding = max(3 * inner**2 + 3 * inner * width, inner**2 + 6 * inner * width) + 3 * width**2
    moments = max((each.count * (width**2 + each.inner**2) for each in spec.mixtures), default=0)
    lenders = {each.borrows for each in spec.attentions if each.borrows is not None}
    per_token = width + sum(2 * spec.attentions[index].key_size for index in lenders)
    if spec.layer_inputs_size:
        per_token += width
    largest = 2 * spec.vocab_size * max(width, spec.layer_inputs_size)
    waiting = min(spec.depth * layer + 2 * largest, max(512 << 20, largest))
    return 4 * (MOST_TOKENS * per_token + layer + rounding + moments + spec.layer_inputs_size * width) + waiting


def _written_by_the_model(plan: Plan) -> "Windows":
    """In the most precise form that fits."""
    import torch

    from engine.quantize.text import TOPICS, WRITTEN_WINDOW, write_windows

    context, requests = min(WRITTEN_WINDOW, plan.spec.max_positions), 2 * len(TOPICS)
    sizes = {"context_length": context, "max_running_requests": requests, "max_total_tokens": requests * context}
    plans = (replan(plan, None, quantization=each, **sizes) for each in ("none", "int8", "int4"))
    fitting = next((each for each in plans if each.fits), None)
    if fitting is None:
        raise OutpostError("The model does not fit here to write its own text.", "Pass --calibration FILE.")
    with start(fitting) as engine:
        log.info("The model is writing %d tokens to calibrate on.", requests * context)
        windows = write_windows(engine)
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    return windows
