"""Gets the bytes that a caller's reference stands for. By default that reaches no local file and no inner network."""

import base64
import http.client
import io
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from engine.errors import RequestError
from engine.paths import expanded
from engine.scheduling.stages import Use, need

MAX_REDIRECTS = 5
_LONGEST_PATH = 4096
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_RESPELLED = {"-": "+", "_": "/", " ": "", "\t": "", "\r": "", "\n": ""}
"""URL-safe letters and white space, in base64."""
_PIECE_BYTES = 1 << 18
_CONTENT = Use("holding it", "Send a smaller file.")
FORMS = "Send a data URL, base64, an http(s) URL or an absolute path."
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "udp")
LIVE_STREAM = "a live stream. To ask about its frames, run `toolkit watch` with this address."

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Fetcher:
    directories: Sequence[str] = ()
    hosts: Sequence[str] = ()
    """Names, addresses and networks that may be reached although they are not public."""

    def read(self, source: str, limit: int, deadline: float) -> bytes:
        """At most `limit` bytes. A download must end by `deadline`, on the monotonic clock."""
        source = source.strip()
        scheme = source[:8].partition(":")[0].lower() if ":" in source[:8] else ""
        if scheme in ("http", "https"):
            return self._download(source, limit, deadline)
        if scheme == "file":
            return self._read_file(unquote(source[5:].removeprefix("//localhost").removeprefix("//")), limit)
        if scheme == "data":
            header = source[: max(source.find(",", 0, _LONGEST_PATH), 0)]
            if not header.lower().endswith(";base64"):
                raise RequestError("a data URL must have ;base64, before its data.")
            if header.lower().startswith("data:video/jpeg;"):  # a list of frames, which `open_video` takes apart
                check_size((len(source) - len(header)) * 3 // 4, limit)
                need(len(source), _CONTENT)
                return source.encode(errors="replace")
            return decode_base64(source, limit, start=len(header) + 1)
        elif scheme in STREAM_SCHEMES:
            raise RequestError(f"it is {LIVE_STREAM}")
        elif scheme:
            raise RequestError(f"{scheme}: URLs are not supported. {FORMS}")
        # A JPEG in base64 begins with a slash too.
        elif source.startswith("/") and not source.startswith("/9j/") and len(source) < _LONGEST_PATH:
            return self._read_file(source, limit)
        return decode_base64(source, limit)

    def _read_file(self, name: str, limit: int) -> bytes:
        refusal = RequestError(f"{name[:200]} is not in a folder that --allowed-media-dir names.")
        if not self.directories:
            raise refusal
        try:
            path = Path(name).resolve()
        except (OSError, ValueError, RuntimeError):
            raise refusal from None
        if not any(path.is_relative_to(expanded(folder).resolve()) for folder in self.directories):
            raise refusal
        return read_file(path, limit)

    def _download(self, url: str, limit: int, deadline: float) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            try:
                answer = self._get(urlsplit(url), limit, deadline)
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
            except RequestError:
                raise
            except (OSError, ValueError, http.client.HTTPException) as error:
                late = time.monotonic() >= deadline or isinstance(error, TimeoutError)
                cause = "the download took too long." if late else f"the download failed: {error}"
                raise RequestError(cause) from None
        raise RequestError(f"the URL redirects more than {MAX_REDIRECTS} times.")

    def _get(self, url: SplitResult, limit: int, deadline: float) -> bytes | str:
        """The body, or where a redirect points."""
        if url.scheme not in ("http", "https") or not url.hostname:
            raise RequestError("only http and https URLs that name a host are fetched.")
        secure = url.scheme == "https"
        port = url.port or (443 if secure else 80)
        headers = {"User-Agent": "outpost-toolkit"}
        if url.username:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        path = url.path or "/"
        target = quote(f"{path}?{url.query}" if url.query else path, safe="%/:=&?~+!$,;'@()*[]")
        with closing(http.client.HTTPConnection(url.hostname, port)) as connection:
            connection.default_port = 443 if secure else 80
            connection.sock = self._connect(url.hostname, port, deadline)
            # A socket's timeout starts afresh with each byte, so a server that drips them has to be cut off.
            with connection.sock.dup() as handle:
                timer = threading.Timer(deadline - time.monotonic(), _cut, (handle,))
                timer.start()
                try:
                    if secure:
                        connection.sock = _tls().wrap_socket(connection.sock, server_hostname=url.hostname)
                    connection.request("GET", target, headers=headers)
                    with connection.getresponse() as response:
                        answer = _answer(response, url.hostname, limit)
                finally:
                    timer.cancel()
        _time_left(deadline)  # a body that was cut off can look complete
        return answer

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        """Resolves the name once and connects to an address that was checked, so DNS cannot swap another in."""
        failure: Exception = RequestError(
            f"{host} is not a public address. To allow it, start the server with --allowed-media-host {host}."
        )
        found: list[Any] = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        allowed = [each for each in found if self._allows(host, ipaddress.ip_address(each[4][0]))]
        for index, (family, kind, protocol, _, address) in enumerate(allowed):
            seconds = _time_left(deadline) / (len(allowed) - index)
            connection = socket.socket(family, kind, protocol)
            try:
                connection.settimeout(seconds)
                connection.connect(address)
                connection.settimeout(_time_left(deadline))
                return connection
            except OSError as error:
                connection.close()
                failure = error
        raise failure

    def _allows(self, host: str, address: Address) -> bool:
        for allowed in self.hosts:
            with suppress(ValueError):  # then it is a name
                if address in ipaddress.ip_network(allowed.strip("[]"), strict=False):
                    return True
            if allowed.lower().rstrip(".") == host.rstrip("."):
                return True
        return is_public(address)


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def read_file(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise RequestError(f"{path} is not a file.")
        check_size(size := path.stat().st_size, limit)
        need(size, _CONTENT)
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}.") from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"it is larger than the limit of {limit / 2**20:g} MiB.")


def decode_base64(text: str, limit: int, start: int = 0) -> bytes:
    """A piece at a time, since each step makes a copy."""
    need(min((len(text) - start) * 3 // 4, limit), _CONTENT)
    content, rest = io.BytesIO(), ""
    try:
        while start < len(text):
            end = start + _PIECE_BYTES
            if (escape := text.find("%", end - len("%2"), end)) >= 0:
                end = escape
            rest += unquote(text[start:end])
            for letter, standard in _RESPELLED.items():
                if letter in rest:  # Looking takes a small part of the time that `replace` or `translate` would.
                    rest = rest.replace(letter, standard)
            whole = len(rest.rstrip("=")) // 4 * 4
            content.write(base64.b64decode(rest[:whole], validate=True))
            check_size(content.tell(), limit)
            start, rest = end, rest[whole:]
        rest = rest.rstrip("=")
        content.write(base64.b64decode(rest + "=" * (-len(rest) % 4), validate=True))
        check_size(content.tell(), limit)
    except RequestError:
        raise
    except ValueError:
        raise RequestError(f"it is not valid base64. {FORMS}") from None
    return content.getvalue()


def _answer(response: http.client.HTTPResponse, host: str, limit: int) -> bytes | str:
    if response.status in (301, 302, 303, 307, 308) and (location := response.getheader("Location")):
        return location
    if response.status != 200:
        raise RequestError(f"{host} answered with status {response.status}.")
    if response.headers.get_content_type() == "multipart/x-mixed-replace":
        raise RequestError(f"it is {LIVE_STREAM}")
    check_size(response.length or 0, limit)
    need(announced := response.length or 0, _CONTENT)
    body = io.BytesIO()
    while piece := response.read(_PIECE_BYTES):
        check_size(body.tell() + len(piece), limit)
        if not announced:
            need(len(piece), _CONTENT)
        body.write(piece)
    if response.length:
        raise ConnectionError(f"{host} hung up with {response.length} bytes to go.")
    return body.getvalue()


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):  # it has just closed
        connection.shutdown(socket.SHUT_RDWR)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
