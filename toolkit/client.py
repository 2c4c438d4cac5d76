"""A client for any OpenAI-compatible server, enough for `toolkit chat`, `watch` and `bench`."""

import base64
import json
import mimetypes
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import SplitResult, urlsplit

from engine.errors import OutpostError, RequestError
from engine.media.fetch import STREAM_SCHEMES
from engine.paths import expanded
from toolkit.schema import UsageError

DEFAULT_URL = "http://127.0.0.1:30000"
_SILENCE_SECONDS = 600


class NoAnswer(OutpostError):
    """The server could not be reached, or fell silent."""


class Client:
    def __init__(self, url: str, api_key: str | None = None, silence_seconds: float = _SILENCE_SECONDS) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and names_a_host(parts)
        except ValueError:
            usable = False
        if not usable:
            raise UsageError(f"{url} is not a server's address.", f"Give one such as {DEFAULT_URL}.")
        self._api_key = api_key
        self._silence_seconds = silence_seconds
        self._opener = urllib.request.build_opener(proxies_for(parts.hostname))

    def first_model(self) -> str:
        with self._open("models") as response:
            return str(json.load(response)["data"][0]["id"])

    def chat(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed reply. A refusal is a `RequestError`; closing the iterator cancels the request."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._open("chat/completions", streamed) as response:
            finished = False
            for line in response:
                data = line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b""
                if data == b"[DONE]":
                    return
                if data:
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise RequestError(error_message(data), status=500)
                    finished |= any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
                    yield chunk
            if not finished:
                raise ConnectionError("the reply was cut off")

    @contextmanager
    def _open(self, path: str, body: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
        try:
            with self._opener.open(request, timeout=self._silence_seconds) as response:
                yield response
        except urllib.error.HTTPError as error:
            if error.code == 401:
                fix = "Pass its key with --api-key or TOOLKIT_API_KEY."
                raise OutpostError(f"{self.url} wants another API key.", fix) from error
            raise RequestError(f"{error.code}: {error_message(error.read())}", status=error.code) from error
        except (OSError, HTTPException) as error:
            cause = f"No answer from {self.url}: {getattr(error, 'reason', error)}."
            raise NoAnswer(cause, "Start a server with `toolkit serve`, or name one with --url.") from error
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError) as error:
            raise OutpostError(f"{self.url} does not speak OpenAI's protocol.", "Check --url.") from error


def names_a_host(parts: SplitResult) -> bool:
    """A malformed host or port raises ValueError, as it would when connecting."""
    return bool((parts.hostname or "").encode("idna")) and parts.port != 0


def proxies_for(host: str | None) -> urllib.request.ProxyHandler:
    """Those that the environment names, except for this machine."""
    return urllib.request.ProxyHandler({} if host in ("localhost", "127.0.0.1", "::1") else None)


def picture_part(source: str) -> dict[str, Any]:
    """A message's part for a file on this machine, or for a URL that the server will fetch."""
    if source.partition("://")[0].lower() in STREAM_SCHEMES:
        raise UsageError("That picture's address is a live stream's.", "To ask about its frames, run `toolkit watch`.")
    if not source.startswith(("http://", "https://", "data:")):
        try:
            content = base64.b64encode(expanded(source).read_bytes()).decode()
        except OSError as error:
            raise OutpostError(f"Cannot read the picture {source}: {error.strerror}.", "Check the path.") from error
        source = f"data:{mimetypes.guess_type(source)[0] or 'image/jpeg'};base64,{content}"
    return {"type": "image_url", "image_url": {"url": source}}


def error_message(body: bytes) -> str:
    try:
        error = json.loads(body)
        error = error.get("error", error)
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, AttributeError, KeyError):
        return body[:200].decode(errors="replace")
