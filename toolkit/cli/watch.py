"""`toolkit watch`, and its flags, which `toolkit deploy watch` shares."""

import functools
import inspect
import math
import re
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engine.paths import expanded
from toolkit.cli.options import Only
from toolkit.client import DEFAULT_URL, Client
from toolkit.schema import UsageError
from toolkit.settings import Settings, flag

if TYPE_CHECKING:
    from toolkit.watch.watcher import Watch

SERVER_SILENCE_SECONDS = 120
_COMMA = re.compile("[,\uff0c\u3001\u060c]")
"""Also as Chinese, Japanese and Arabic keyboards type it."""
_SOURCES = "An rtsp:// or http:// address, /dev/video0, a file or a GStreamer pipeline. NAME=SOURCE names it."
_WHEN = "Alert on this answer, word, or KEY=VALUE of a schema. May be repeated."


@dataclass(frozen=True)
class WatchFlags:
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCES)]
    ask: Annotated[str, typer.Option(help="The question.")] = "Describe what you see in one sentence."
    answers: Annotated[str | None, typer.Option(help="The answers to pick among, with commas between.")] = None
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON schema for the answer.")] = None
    url: Annotated[str, typer.Option(envvar="TOOLKIT_URL", help="The server.")] = DEFAULT_URL
    model: Annotated[str | None, typer.Option(help="The model to ask for. Default: the server's.")] = None
    every: Annotated[float, typer.Option(min=0, max=86400, help="The least seconds between questions.")] = 1.0
    clip: Annotated[float, typer.Option(min=0, max=32, help="Ask about the last so many seconds, as video.")] = 0.0
    min_change: Annotated[float, typer.Option(min=0, max=100, help="Skip a scene until this % of it changes.")] = 0.0
    max_pixels: Annotated[int, typer.Option(min=1024, help="Frames are scaled down to this area.")] = 2 * 448 * 448
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest free text or JSON.")] = 128
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many lines.")] = None
    when: Annotated[list[str] | None, typer.Option(help=_WHEN)] = None
    threshold: Annotated[float, typer.Option(min=0.001, max=1, help="The probability that --when needs.")] = 0.5
    hold: Annotated[float, typer.Option(min=0, help="Seconds for which a change must last.")] = 0.0
    webhook: Annotated[str | None, typer.Option(help="POST each alert to this URL.")] = None
    mqtt: Annotated[str | None, typer.Option(help="Publish each alert to mqtt://HOST/TOPIC.")] = None
    save: Annotated[Path | None, typer.Option(help="Save each alert's frame in this folder.")] = None


def with_watch_flags(function: Callable[..., None]) -> Callable[..., None]:
    """The parameter named `flags` becomes a flag for each field of `WatchFlags`."""
    own = dict(inspect.signature(function).parameters)
    del own["flags"]
    parameters = [*inspect.signature(WatchFlags).parameters.values(), *own.values()]

    @functools.wraps(function)
    def run(**arguments: Any) -> None:
        flags = WatchFlags(**{field.name: arguments.pop(field.name) for field in fields(WatchFlags)})
        function(flags=flags, **arguments)

    by_keyword = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    return run


@with_watch_flags
def watch(
    flags: WatchFlags,
    settings: Annotated[Settings, Only(("api_key",))],
    as_json: Annotated[bool, typer.Option("--json", help="Print lines of JSON in a terminal too.")] = False,
) -> None:
    """Ask a running server one question about cameras, again and again, and raise alerts."""
    from toolkit.watch.display import live_table, print_line
    from toolkit.watch.watcher import Watcher

    planned = read_watch(flags)
    watcher = Watcher(planned, Client(flags.url, settings.api_key, SERVER_SILENCE_SECONDS))
    in_table = sys.stdout.isatty() and not as_json
    before = signal.signal(signal.SIGTERM, lambda *_: watcher.stop.set())
    try:
        with live_table([source.name for source in planned.sources]) if in_table else nullcontext(print_line) as show:
            watcher.run(show)
    finally:
        signal.signal(signal.SIGTERM, before)


def read_watch(flags: WatchFlags) -> "Watch":
    """Checks all that can be checked with no camera, server or broker."""
    from toolkit.watch.addresses import resolve
    from toolkit.watch.alerts import Broker, Destination, Webhook
    from toolkit.watch.question import Question, read_schema
    from toolkit.watch.sources import parse_source
    from toolkit.watch.triggers import parse_condition
    from toolkit.watch.watcher import Watch

    _check(flags)
    sources = [parse_source(text) for text in flags.sources]
    if len({source.name for source in sources}) < len(sources):
        raise UsageError("Two sources have the same name.", "Name each, as in gate=SOURCE yard=SOURCE.")
    schema = read_schema(flags.schema) if flags.schema else None
    question = Question(flags.ask, _answers(flags.answers), schema, flags.model, flags.max_pixels, flags.max_tokens)
    destinations: list[Destination] = []
    if flags.webhook is not None:
        destinations.append(Webhook(resolve(flags.webhook)))
    if flags.mqtt is not None:
        destinations.append(Broker(resolve(flags.mqtt)))
    return Watch(
        sources=sources,
        question=question,
        every=flags.every,
        clip=flags.clip,
        min_change=flags.min_change,
        count=flags.count,
        conditions={when: parse_condition(when, question) for when in flags.when or ()},
        threshold=flags.threshold,
        hold=flags.hold,
        destinations=destinations,
        folder=expanded(flags.save).absolute() if flags.save else None,
    )


def _check(flags: WatchFlags) -> None:
    for name, value in vars(flags).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{flag(name)} cannot be {value}.", "Give a number.")
    if flags.answers is not None and flags.schema:
        raise UsageError("--answers and --schema exclude each other.", "Leave one out.")
    for name in ("webhook", "mqtt", "save"):
        if getattr(flags, name) and not flags.when:
            raise UsageError(f"{flag(name)} is for alerts, and nothing would raise one.", "Add --when.")
    if "@" in flags.url:
        raise UsageError("--url takes no user or password.", "Pass the server's key with --api-key or TOOLKIT_API_KEY.")
    Client(flags.url)  # It checks the address.


def _answers(listing: str | None) -> list[str]:
    if listing is None:
        return []
    answers = list(dict.fromkeys(answer.strip() for answer in _COMMA.split(listing) if answer.strip()))
    if len(answers) < 2:
        raise UsageError("--answers needs at least two.", "Put commas between them, as in open,closed.")
    return answers
