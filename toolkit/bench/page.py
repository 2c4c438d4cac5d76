"""A survey as a page to paste. Facts are picked one by one, and whatever a failure says is redacted first."""

import getpass
import platform
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.bench.offline import PROMPT_TOKENS
from toolkit.bench.survey import Survey
from toolkit.cli.output import listed, worded
from toolkit.paths import PACKAGE, cache_root
from toolkit.recipe import builtin_recipes
from toolkit.schema import MIB, format_size
from toolkit.settings import Settings

OWN = "the owner's own"
PATH = re.compile(r"""'[^'\n]*/[^'\n]*'|"[^"\n]*/[^"\n]*"|[^\s(=]*/\S*[^\s.,:;)]""")
"""Whatever has a slash, so URLs too."""
SYSTEM_PATHS = ("/dev/nv", "/etc/", "/lib/", "/proc/", "/sys/", "/usr/lib/")
"""These are the same on every machine, and often are the cause."""


class Figure(NamedTuple):
    label: str
    unit: int = 1
    decimals: int = 1


FIGURES = {
    "decode_tokens_per_second": Figure("Decode, tokens/s"),
    "reply_tokens": Figure("Tokens of a reply", decimals=0),
    "first_token_128_ms": Figure(f"First token after {PROMPT_TOKENS} tokens, ms"),
    "picture_first_token_ms": Figure("First token after a new 1280 x 720 JPEG, ms"),
    "picture_reading_ms": Figure("of which decoding and resizing, ms"),
    "second_question_ms": Figure("First token of a second question, ms"),
    "picture_tokens": Figure("Tokens of the picture", decimals=0),
    "peak_bytes": Figure("Peak memory, MiB", MIB, 0),
    "host_bytes": Figure("of which the resident set, MiB", MIB, 0),
    "gpu_buffer_bytes": Figure("of which buffers on the GPU, MiB", MIB, 0),
    "gpu_context_bytes": Figure("of which the CUDA context, MiB", MIB, 0),
    "memory_taken_bytes": Figure("Fall in the system's available memory, MiB", MIB, 0),
    "idle_watts": Figure("Power before the engine starts, W"),
    "decode_watts": Figure("Power while decoding, W"),
    "most_watts": Figure("Highest power, W"),
    "joules_per_token": Figure("Energy for a token, J", decimals=3),
    "hottest_celsius": Figure("Highest temperature, C"),
}


def summary(survey: Survey, settings: Settings) -> dict[str, Any]:
    """All that may leave the machine."""
    warnings = (problem["message"] for problem in survey.machine["problems"] if problem["severity"] == "warning")
    return {
        "version": survey.machine["version"],
        "seconds": survey.seconds,
        "facts": {name: value for name, value in (*_machine(survey.machine), *_run(survey)) if value},
        "measured": {key: value for key, value in survey.measured.items() if value is not None},
        "projected": {key: value for key, value in survey.projected.items() if value is not None},
        "notes": list(_notes(survey)),
        "failures": {step: redact(str(error), settings) for step, error in survey.failures.items()},
        "warnings": [redact(message, settings) for message in warnings],
    }


def markdown(content: dict[str, Any]) -> str:
    failed = ", ".join(content["failures"])
    outcome = f"**Failed: {failed}.** The causes are below." if failed else "Every step passed."
    parts = [
        f"# Report of Outpost {content['version']}",
        f"{outcome} It took {content['seconds']:.0f} s.",
        _table(("Fact", "Value"), content["facts"].items()),
        _table(("Figure", "Measured", "Projected", "Measured / projected"), _figures(content)),
        " ".join(content["notes"]),
    ]
    for step, cause in content["failures"].items():
        parts += [f"## Failed: {step}", _verbatim(cause)]
    if content["warnings"]:
        parts += ["## Warnings", _verbatim("\n".join(content["warnings"]))]
    return "\n\n".join(parts) + "\n"


def redact(text: str, settings: Settings) -> str:
    """Without paths, URLs, and the names of the user, the host, and the user's own files."""
    folders = [str(folder) for folder in (Path.home(), Path.cwd(), cache_root(), PACKAGE.parent)]
    given = [settings.model_path, settings.kernel_pack, settings.download_dir]
    if settings.recipe not in _builtin_names():
        given += [settings.recipe, Path(settings.recipe or "").stem]
    # These may have spaces, at which the pattern would stop.
    for path in sorted(filter(None, folders + given), key=len, reverse=True):
        text = text.replace(path, path.replace(" ", "_"))
    text = PATH.sub(lambda found: found[0] if found[0].strip("'\"").startswith(SYSTEM_PATHS) else "<path>", text)
    host = platform.node()
    names = [*(name.replace(" ", "_") for name in given if name), host, host.partition(".")[0]]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def _builtin_names() -> set[str]:
    return {name for recipe in builtin_recipes() for name in (recipe.name, *recipe.boards)}


def _machine(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def public(name: str | None) -> str | None:
        return name if name is None or name in _builtin_names() else OWN

    memory, mode, pack = report["memory"], report["power_mode"], report["kernel_pack"]
    yield "Board", listed(public(report["board"]), report["model"], report["module"])
    if report["l4t"]:
        yield "JetPack", f"{report['jetpack'] or 'unknown'}, L4T {report['l4t']}"
    yield "System", listed(report["system"]["name"], report["system"]["cpu"], f"Python {report['python']}")
    for gpu in report["gpus"][:1]:
        yield (
            "GPU",
            listed(gpu["name"], gpu["sms"] and f"{gpu['sms']} SMs", worded("CUDA {}", report["driver"]["cuda"])),
        )
    yield "Power mode", listed(mode and mode["name"], worded("GPU at up to {} MHz", report["gpu_clock"].get("max_mhz")))
    if memory["total_bytes"] and memory["available_bytes"]:
        yield "Memory", f"{format_size(memory['available_bytes'])} available of {format_size(memory['total_bytes'])}"
    yield "Recipe", listed(public(report["recipe"]), pack and f"kernels by {pack['compiler']}")
    if report["passed"]:
        backends = listed(*dict.fromkeys(report["backends"].values()))
        yield "Check", f"{len(report['passed'])} parts passed, on {backends}"


def _run(survey: Survey) -> Iterator[tuple[str, str]]:
    if survey.plan is None:
        return
    config, spec = survey.plan.config, survey.plan.spec
    precision = config.dtype if config.quantization == "none" else config.quantization
    yield "Shape", f"{survey.model or f'{OWN} {spec.model_type}'}, random weights, {precision}"
    yield (
        "Engine",
        listed(
            f"{config.runtime} runtime",
            worded("confined to {} SMs", config.sm_count),
            f"{config.max_total_tokens:,} tokens of cache",
            spec.vision and f"pictures of up to {config.max_pixels:,} pixels",
        ),
    )
    runs = (worded(f"{{}} of {step}", survey.measured.get(f"{step}_runs")) for step in ("decode", "picture"))
    yield "Runs for a median", listed(*runs)


def _figures(content: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, (label, unit, decimals) in FIGURES.items():
        measured, projected = content["measured"].get(key), content["projected"].get(key)
        if measured is not None or projected is not None:
            cells = ("none" if value is None else f"{value / unit:,.{decimals}f}" for value in (measured, projected))
            yield label, *cells, f"{measured / projected:.2f}" if measured and projected else ""


def _notes(survey: Survey) -> Iterator[str]:
    measured = {key for key, value in survey.measured.items() if value is not None}
    yield "Projections are the plan's arithmetic. It makes none of power, and none of a CPU's speed."
    if survey.stands_in:
        yield "This machine is not the board: it took the board's settings, and the projected speeds are the board's."
    if survey.plan and not survey.plan.spec.vision:
        yield "The model takes no pictures: name one that does, to have them timed."
    elif survey.plan and survey.plan.spec.hosted:
        yield "Pictures are timed for native families only."
    if "gpu_buffer_bytes" in measured and "gpu_context_bytes" not in measured:
        yield "The driver does not tell the CUDA context's size, so only the fall in available memory includes it."
    if "memory_taken_bytes" in measured:
        yield "The fall in available memory counts other programs too."
    if "peak_bytes" in measured and "gpu_buffer_bytes" not in measured:
        yield "On a CPU, only the part of the planned cache that was used is resident."
    if measured and "idle_watts" not in measured:
        yield "No power sensor was found."


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    return re.sub(r"([\\|<*`\[])", r"\\\1", " ".join(text.split()))


def _verbatim(text: str) -> str:
    return textwrap.indent(text, "    ")
