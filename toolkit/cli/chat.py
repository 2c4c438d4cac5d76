import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from engine.errors import OutpostError
from toolkit.cli.options import Only
from toolkit.client import DEFAULT_URL, Client, picture_part
from toolkit.settings import Settings

HELP = "/image FILE adds a picture to the next message, /clear starts again, /exit leaves. Ctrl-C stops a reply."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A model must not be able to send commands to the terminal."""


def chat(
    settings: Annotated[Settings, Only(("api_key",))],
    message: Annotated[str | None, typer.Argument(help="Ask this and exit. Default: a conversation.")] = None,
    url: Annotated[str, typer.Option(envvar="TOOLKIT_URL", help="The server.")] = DEFAULT_URL,
    image: Annotated[list[str] | None, typer.Option(help="A picture's file or URL. May be repeated.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply. Default: what fits.")] = None,
) -> None:
    """Talk to a running server."""
    pictures = [picture_part(source) for source in image or ()]
    client = Client(url, settings.api_key)
    chosen = {"model": client.first_model(), "temperature": temperature, "max_tokens": max_tokens}
    body = {name: value for name, value in chosen.items() if value is not None}
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    history = opening
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        _note(f"{body['model']} at {client.url}\n{HELP}")
    lines = _lines(interactive) if message is None else [message]
    for line in lines:
        command, _, argument = line.partition(" ") if message is None else ("", "", "")
        try:
            if command in ("/exit", "/quit"):
                break
            elif command == "/clear":
                history, pictures = opening, []
            elif command == "/image":
                # Terminals quote or escape the name of a file that is dropped on them.
                pictures.append(picture_part(argument.strip().strip("'\"").replace("\\ ", " ")))
            elif re.fullmatch(r"/\w*", command):
                _note(HELP)
            else:
                content, pictures = [*pictures, {"type": "text", "text": line}] if pictures else line, []
                asked = [*history, {"role": "user", "content": content}]
                answer = _show_reply(client, body | {"messages": asked}, interactive)
                history = [*asked, {"role": "assistant", "content": answer}]
        except OutpostError as error:
            if not interactive:
                raise
            _note(f"Error: {error}")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):  # It gives `input` line editing and history, where Python was built with it.
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            if line := input("\n> " if interactive else "").strip():
                yield line


def _show_reply(client: Client, body: dict[str, Any], interactive: bool) -> str:
    answer = ""
    tokens = 0
    first_at = None
    cut = False
    try:
        for chunk in client.chat(body):
            first_at = first_at or time.monotonic()
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                if reasoning := choice["delta"].get("reasoning_content"):
                    _note(reasoning, newline=False)
                text = choice["delta"].get("content") or ""
                print(_CONTROL.sub("", text), end="", flush=True)
                answer += text
                if choice.get("finish_reason") == "length":
                    cut = True
    except KeyboardInterrupt:
        if not interactive:
            raise
    finally:
        if first_at:
            print()
    if cut:
        _note("The reply reached its limit of tokens.")
    if interactive and first_at and tokens > 1:
        _note(f"{tokens} tokens, {(tokens - 1) / (time.monotonic() - first_at):.1f} a second")
    return answer


def _note(text: str, newline: bool = True) -> None:
    typer.secho(_CONTROL.sub("", text), err=True, dim=True, nl=newline)
