import json
from pathlib import Path
from typing import Annotated, Any

import typer

from toolkit.advice import refusal
from toolkit.cli.options import Json, Model, Only
from toolkit.cli.output import print_json, table
from toolkit.install import require_runtime
from toolkit.launch import plan_model, runnable
from toolkit.plan import Plan
from toolkit.schema import UsageError, format_size
from toolkit.settings import Settings
from toolkit.target import choose_target

FLAGS = (
    *("model_path", "recipe", "revision", "download_dir", "memory", "kernel_pack", "runtime"),
    *("dtype", "quantization", "context_length", "max_pixels"),
)


def evaluate(
    cases: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Prompts, as lines of JSON.")],
    settings: Annotated[Settings, Only(FLAGS)],
    model: Model = None,
    compare: Annotated[str | None, typer.Option(help="int4, int8, or another checkpoint of the model.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    as_json: Json = False,
) -> None:
    """Run your own prompts and pictures on a model and on a smaller form of it, and show what changes."""
    from engine.quantize.cases import read_cases
    from toolkit import evaluate as evaluation

    read = read_cases(cases)
    # Named, so that the board's own choice of bits for its default model does not apply.
    settings = Settings(model_path=choose_target(settings).settings.model_path).over(settings)
    original, other = _plan(settings), None
    if compare in ("int4", "int8"):
        other = _plan(Settings.model_validate({"quantization": compare}).over(settings))
        if other.sizes.weights == original.sizes.weights:
            raise UsageError(
                f"--compare {compare} changes nothing in {settings.model_path}, which would be compared with itself.",
                "Name the 16-bit checkpoint as the model, with no --quantization, and compare the smaller one with it.",
            )
    elif compare:
        kept = {name: value for name, value in settings.given().items() if name not in ("quantization", "revision")}
        other = _plan(Settings.model_validate(kept | {"model_path": compare}))
    report = evaluation.evaluate(read, original, other, max_tokens)
    if as_json:
        print_json(report)
        return
    for row in report["answers"]:
        wrong = row["expected"] and not evaluation.is_right(row["original"], row["expected"])
        if row["changed"] if other else wrong or not row["expected"]:
            shown = [(f"  {key}", _quoted(row[key])) for key in ("expected", "original", "compared") if key in row]
            print(f"Line {row['line']}: {_quoted(row['prompt'])}", table(shown), sep="\n", end="\n\n")
    print(table(_totals(report)))


def _plan(settings: Settings) -> Plan:
    """Both models are refused before either loads."""
    plan = plan_model(runnable(choose_target(Settings(max_running_requests=1).over(settings))))
    if not plan.fits:
        raise refusal(plan)
    require_runtime(plan.target, plan.runtime)
    return plan


def _quoted(value: str | list[str]) -> str:
    """On one line, and with no control characters for the terminal to obey."""
    return json.dumps(value, ensure_ascii=False) if value != [] else ""


def _totals(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for role in filter(report.__contains__, ("original", "compared")):
        side = report[role]
        form = "" if side["quantization"] == "none" else f" in {side['quantization']}"
        right = f"; {side['accuracy']:.1%} of {side['judged']} right" if side["judged"] else ""
        rows.append((role, f"{side['model']}{form}, {format_size(side['weights_bytes'])}{right}"))
    if "agreement" in report:
        rows.append(("same answer", f"{report['agreement']:.1%} of {len(report['answers'])}"))
    if report.get("tokens"):
        rows.append(("same top token", f"{report['top_token_agreement']:.1%} of {report['tokens']}"))
        rows.append(("mean KL", f"{report['kl']:.4f}"))
    return rows
