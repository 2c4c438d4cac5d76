"""What would fit, when a plan does not. Every remedy is planned in turn, so that none is a guess."""

import math
from dataclasses import replace
from typing import Any

from engine.errors import OutpostError
from toolkit.catalogue import fit_catalogue
from toolkit.plan import Plan, replan
from toolkit.recipe import builtin_recipes
from toolkit.schema import MIB, format_size
from toolkit.settings import Settings, flag

SMALL_PICTURE_PIXELS = 2 * 448 * 448
"""Two of InternVL's tiles."""
SMALL_STEPS = {"chunked_prefill_size": 128, "max_running_requests": 2}
USEFUL_TOKENS = 256
NAMED_MODELS = 2


def refusal(plan: Plan) -> OutpostError:
    parts = " + ".join(f"{name} {format_size(size)}" for name, size in plan.parts.items() if size)
    return OutpostError(
        " ".join(
            [
                f"{plan.target.settings.model_path} does not fit: {parts} = {format_size(plan.peak)},",
                f"and the budget is {format_size(plan.budget.limit)} ({plan.budget.basis}).",
                *plan.notes,
            ]
        ),
        " Or: ".join(what_would_fit(plan)),
    )


def what_would_fit(plan: Plan) -> list[str]:
    changes = _fitting_changes(plan)
    advice = [f"Pass {' '.join(f'{flag(name)} {value}' for name, value in change.items())}." for change in changes]
    if not changes and plan.also:
        advice += ["Choose smaller models, or leave out some of --also.", *_larger_board(plan)]
    elif not changes and plan.spec.hosted:
        advice += _larger_board(plan)
    elif not changes:
        advice += _smaller_models(plan) + _larger_board(plan)
    return advice or ["Stop other programs to free memory, or use a larger machine."]


def _smaller_models(plan: Plan) -> list[str]:
    """How this one happens to be stored has no bearing on another."""
    if plan.target.settings.mem_fraction_static:  # Then the budget is not what bounds the weights.
        return []
    unquantized = replace(plan, spec=replace(plan.spec, scheme=None))
    parameters = replan(unquantized, quantization="none", dtype="float16").sizes.weights / 2
    small = replan(unquantized, quantization="int4")
    spare = small.budget.limit - (small.peak - small.sizes.weights)
    billions = math.floor(spare / (small.sizes.weights / parameters) / 1e8) / 10
    if billions <= 0:
        return []
    advice = f"Choose a model of up to about {billions:.1f} billion parameters, with --quantization int4."
    alike = [each for each in fit_catalogue(plan.target) if each.plan.fits and each.plan.spec.sees == plan.spec.sees]
    if named := [each.command for each in alike[::-1][:NAMED_MODELS]]:
        advice += f" These fit: {'; '.join(named)}. `toolkit models` lists more."
    return [advice]


def _fitting_changes(plan: Plan) -> list[dict[str, Any]]:
    settings, budget = plan.target.settings, plan.budget
    changes: list[dict[str, Any]] = []
    if plan.room >= USEFUL_TOKENS:
        changes.append({"context_length": plan.room})
    if settings.memory:
        changes.append({"memory": f"{math.ceil(plan.peak / MIB)}MiB"})
    if settings.reserve and budget.available > plan.peak:
        changes.append({"reserve": f"{(budget.available - plan.peak) // MIB}MiB"})
    if settings.runtime == "torch":
        changes.append({"runtime": "auto"})
    if plan.peak <= budget.limit:
        free = budget.available - budget.host_overhead - budget.gpu_overhead
        share = math.ceil(100 * (plan.parts["weights"] + plan.parts["kv"] + plan.parts.get("also", 0)) / free) / 100
        changes.append({"mem_fraction_static": min(share, 1.0)})
    if plan.config.dtype == "float32":
        changes.append({"dtype": "bfloat16"})
    if plan.config.has_drafter:
        changes.append({"speculative_num_draft_tokens": 0})
    if plan.spec.vision:
        changes.append({"max_pixels": SMALL_PICTURE_PIXELS})
    changes += [SMALL_STEPS, {"quantization": "int8"}, {"quantization": "int4"}]

    def fits(change: dict[str, Any]) -> bool:
        if plan.spec.hosted and "quantization" in change:
            return False
        return replan(plan, **Settings(**change).given()).fits

    return list(filter(fits, changes)) or list(filter(fits, [{"quantization": "int4", **SMALL_STEPS}]))


def _larger_board(plan: Plan) -> list[str]:
    """The smallest that holds the model, of this recipe's kind before any other."""
    own, settings = plan.target.recipe, plan.target.settings
    limits = "".join(f" and no {flag(name)}" for name in ("memory", "mem_fraction_static") if getattr(settings, name))
    boards = [(recipe, name) for recipe in (own, *builtin_recipes()) for name in recipe.boards]
    boards.sort(key=lambda pair: (pair[0] is not own, pair[0].boards[pair[1]].memory))
    for recipe, name in boards:
        target = replace(plan.target, recipe=recipe, board_name=name, on_board=False)
        packings = ("none",) if plan.spec.hosted else dict.fromkeys((plan.config.quantization, "int4"))
        for quantization in packings:
            if replan(plan, target, quantization=quantization, memory=None, mem_fraction_static=None).fits:
                remedy = "Lift the limit" if name == plan.target.board_name else "Use a larger board"
                return [f"{remedy}: it fits {name} with --quantization {quantization}{limits}."]
    return []
