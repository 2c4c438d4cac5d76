"""The resolver is fake, and sockets reach nothing but the mock, whatever the code under test does."""

import base64
import shutil
import ssl
import subprocess
import time
from urllib.parse import quote

import pytest

from engine.errors import RequestError
from engine.media import fetch
from engine.media.fetch import Fetcher
from tests.engine.media.mock import seal, web

PUBLIC = "93.184.215.14"
INNER = ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"]
INNER += ["::1", "::", "fe80::1", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::a00:1"]


@pytest.fixture(autouse=True)
def mock(monkeypatch):
    with web() as server:
        server.names = {"camera": ["127.0.0.1"], "127.0.0.1": ["127.0.0.1"], "inner": ["10.1.2.3"]}
        server.tried = seal(monkeypatch, server, server.names)
        server.url = f"http://camera:{server.server_port}"
        yield server


def read(source, limit=1000, seconds=20, hosts=("camera",), directories=()):
    return Fetcher(directories, hosts).read(source, limit, time.monotonic() + seconds)


def test_spellings_of_base64():
    data = b"\xff\xd8\xff" + bytes(range(250, 256)) * 20 + b"!"  # as a JPEG does, it begins with a slash
    text = base64.b64encode(data).decode()
    forms = [text, text.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()]
    for form in [*forms, f"data:image/jpeg;base64,{text}", f"DATA:;BASE64,{quote(text)}"]:
        assert read(form) == data


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("cat.jpg", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,abc", ";base64"),
        ("ftp://camera/a.png", "not supported"),
        ("http:///a.png", "name a host"),
        ("http://camera:port/", "failed"),
        ("http://[camera/", "failed"),
        ("http://nowhere/", "not known"),
        ("A" * 2000, "larger than the limit"),
    ],
)
def test_bad_references(source, cause):
    with pytest.raises(RequestError, match=cause):
        read(source)


def test_files_only_inside_an_allowed_folder(tmp_path):
    allowed, other = tmp_path / "shots", tmp_path / "shots-private"
    for folder in (allowed, other):
        folder.mkdir()
        (folder / "a b").write_bytes(b"content")
    (allowed / "link").symlink_to(other / "a b")
    for form in (f"{allowed}/a b", (allowed / "a b").as_uri()):
        assert read(form, directories=[str(allowed)]) == b"content"
        with pytest.raises(RequestError, match="--allowed-media-dir"):
            read(form)
    for name in ("link", "../shots-private/a b", "../shots-private/missing", "a\0"):
        with pytest.raises(RequestError, match="--allowed-media-dir"):
            read(f"{allowed}/{name}", directories=[str(allowed)])
    with pytest.raises(RequestError, match="not a file"):
        read(str(allowed), directories=[str(allowed)])
    with pytest.raises(RequestError, match="larger"):
        read(f"{allowed}/a b", limit=3, directories=[str(allowed)])


@pytest.mark.parametrize("address", INNER)
def test_inner_addresses_are_never_tried(mock, address):
    mock.names["host"] = [address]
    with pytest.raises(RequestError, match="--allowed-media-host host"):
        read("http://host/a.png")
    assert mock.tried == []


def test_only_the_address_that_was_checked_is_tried(mock):
    answers = iter([["127.0.0.1", PUBLIC], ["127.0.0.1"]])
    mock.names["camera"] = lambda: next(answers)
    with pytest.raises(RequestError, match="sealed"):
        read(mock.url, hosts=())
    assert (mock.tried, mock.seen) == ([PUBLIC], [])


@pytest.mark.parametrize("allowed", ["Camera", "127.0.0.1", "127.0.0.0/8"])
def test_a_host_is_allowed_by_name_address_or_network(mock, allowed):
    assert read(mock.url.replace("//", "//me:p%40ss@") + "/é a?b=%20", hosts=[allowed]) == b"content"
    path, headers = mock.seen[0]
    assert (path, headers["Host"]) == ("/%C3%A9%20a?b=%20", f"camera:{mock.server_port}")
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"me:p@ss"


def test_each_redirect_is_checked(mock):
    assert read(f"{mock.url}/redirect/%2Funsized") == b"content"
    for target in ("http://inner/", f"http://127.0.0.1:{mock.server_port}/", "file:///a.png"):
        mock.tried.clear()
        with pytest.raises(RequestError, match=r"--allowed-media-host|only http"):
            read(f"{mock.url}/redirect/{quote(target, safe='')}")
        assert mock.tried == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("route", "cause"),
    [("missing", "404"), ("loop", "redirects"), ("short", "hung up"), ("huge", "larger"), ("unsized", "larger")],
)
def test_bad_answers(mock, route, cause):
    mock.body = bytes(2000)
    with pytest.raises(RequestError, match=cause):
        read(f"{mock.url}/{route}")


@pytest.mark.parametrize("route", ["stall", "drip-header", "drip-body"])
def test_a_slow_server_is_cut_off(mock, route):
    with pytest.raises(RequestError, match="too long"):
        read(f"{mock.url}/{route}", seconds=0.3)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_against_the_name(monkeypatch, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=camera -addext subjectAltName=DNS:camera"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with web(context) as server:
        monkeypatch.undo()
        seal(monkeypatch, server, {"camera": ["127.0.0.1"], "other": ["127.0.0.1"]})
        with pytest.raises(RequestError, match="certificate"):
            read(f"https://camera:{server.server_port}/")
        monkeypatch.setattr(fetch, "_tls", lambda: ssl.create_default_context(cafile=certificate))
        assert read(f"https://camera:{server.server_port}/") == b"content"
        with pytest.raises(RequestError, match="mismatch"):
            read(f"https://other:{server.server_port}/", hosts=["other"])
