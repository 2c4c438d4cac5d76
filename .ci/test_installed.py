"""Tries an installed `toolkit`, named by TOOLKIT_COMMAND, as a user would: outside the checkout, on real kernels."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest

from tests.toolkit.helpers import cubin_architecture, server_process

TOOLKIT = os.environ["TOOLKIT_COMMAND"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("engine.py").write_text("raise SystemExit('the user has an engine.py of their own')")


def report(*arguments):
    return json.loads(subprocess.run([TOOLKIT, *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def test_serves_the_default_model():
    with server_process([TOOLKIT, "serve"]) as (_, url), openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        question = {"role": "user", "content": "What is the capital of France?"}
        model = client.models.list().data[0].id
        reply = client.chat.completions.create(model=model, messages=[question], temperature=0, max_tokens=16)
    assert "Paris" in reply.choices[0].message.content


def test_check_passes():
    assert report("env", "--check")["passed"]


@pytest.mark.parametrize(
    ("recipe", "architecture", "cuda"), [("orin", 87, "12.6"), ("x86-sm89", 89, "13.0"), ("gb200", 100, "13.0")]
)
def test_builds_the_pack(recipe, architecture, cuda):
    built = report("build", "--recipe", recipe, "--output", "pack")
    cubins = list(Path("pack").glob("*/*.cubin"))
    sources = Path(__file__).parents[1].glob("kernels/*.cu")
    assert {cubin.stem for cubin in cubins} == {source.stem for source in sources}
    assert {cubin_architecture(cubin) for cubin in cubins} == {architecture}
    assert built["cuda"] == cuda
    assert all(f"release {cuda}," in ptx.read_text() for ptx in Path("pack").glob("*/*.ptx"))


def test_carries_the_container_files(monkeypatch):
    assert b"ExecStart=" in subprocess.check_output([TOOLKIT, "deploy", "systemd", "--recipe", "cpu"])
    monkeypatch.setenv("DOCKER_HOST", "unix://none.sock")  # The image's context is gathered before the engine is asked.
    build = subprocess.run([TOOLKIT, "build", "--image", "--recipe", "cpu"], capture_output=True)
    assert b"No container engine" in build.stderr
