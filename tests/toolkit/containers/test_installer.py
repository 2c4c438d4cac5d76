"""A bundle's install.sh. A shell script stands in for its image's `toolkit`; test_real_image.py has the real one."""

import os
import shutil
import subprocess

import pytest

from tests.toolkit.containers import engines
from tests.toolkit.helpers import ROOT, report, run
from toolkit.containers.image import Traits
from toolkit.recipe import load_recipe

TELL = 'printf "[%s]" "$@"; echo; export -p; [ -s "$3/manifest.json" ] && echo sees it; exit ${TOOLKIT_STATUS:-0}'


@pytest.fixture
def create(engine, model, tmp_path):
    def make(name, *flags, recipe="cpu", labels=None):
        image = engine.tiny_image("tiny", recipe, labels=labels, script=f"echo I am {name[:3]}; {TELL}")
        report("bundle", "create", model, "--recipe", recipe, "--image", "tiny", "--output", tmp_path / name, *flags)
        engine.api.remove_image(image, force=True)
        return tmp_path / name

    return make


def shell(script, *arguments, status=0, **variables):
    engines.tool("docker")
    command = ["sh", script, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return (result.stdout + result.stderr).replace("'", "")


def test_it_is_plain_posix_shell():
    subprocess.run([engines.tool("shellcheck"), "--shell=sh", ROOT / "containers" / "install.sh"], check=True)


def test_a_copy_that_was_cut_short_fails():
    lines = (ROOT / "containers" / "install.sh").read_bytes().splitlines(keepends=True)
    for count in range(2, len(lines)):
        assert subprocess.run(["sh", "-n"], input=b"".join(lines[:count]), capture_output=True).returncode


def test_it_runs_the_bundles_own_toolkit(engine, create, tmp_path):
    bundle = create('one, "a": $b', "--board", "orin-nano-8gb", recipe="orin")
    said = shell(bundle / "install.sh", "--port", "8000", TOOLKIT_API_KEY="hunter2")
    assert f"[bundle][install][{bundle}][--activate][--port][8000]" in said and "sees it" in said
    assert f"TOOLKIT_STORE={tmp_path}/store" in said and "TOOLKIT_API_KEY=hunter2" in said
    assert "NVIDIA_VISIBLE_DEVICES=all" in said
    # This toolkit installs nothing, as one that refuses the bundle would not.
    assert engine.names() == [] and engine.api.containers(all=True) == []
    assert "[recover]" not in shell(bundle / "install.sh", status=1, TOOLKIT_STATUS="1")
    assert "[bundle][recover]" in shell(bundle / "install.sh", status=137, TOOLKIT_STATUS="137")
    assert "TOOLKIT_STORE" in shell(bundle / "install.sh", "--store=/srv", status=2)


def test_it_takes_layers_from_the_store_and_refuses_damage(engine, create, tmp_path):
    one = create("one")
    two = create("two", "--since", one)
    assert "first install the one" in shell(two / "install.sh", status=1)
    report("bundle", "install", one)
    assert "I am two" in shell(two / "install.sh")

    for name in engine.names():
        engine.api.remove_image(name)
    said = shell(tmp_path / "store" / "toolkit.sh", "bundle", "status")
    assert "I am one" in said and "[bundle][status]\n" in said and len(engine.names()) == 1

    shutil.rmtree(tmp_path / "store")
    engine.api.remove_image(engine.names()[0])
    for blob in one.glob("blobs/*"):
        engines.flip_byte(blob)
    assert "is damaged" in shell(one / "install.sh", status=1) and engine.names() == []
    engines.flip_byte(two / "manifest.json")
    assert "is damaged" in shell(two / "install.sh", status=1)


def test_an_image_of_the_first_release_gets_none(engine, model, tmp_path):
    labels = Traits.wanted(load_recipe("cpu")).labels()
    del labels["outpost.installs"]
    engine.tiny_image("old", labels=labels)
    said = run("bundle", "create", model, "--recipe", "cpu", "--image", "old", "--output", tmp_path / "one").stderr
    assert "gets no install.sh" in said and report("bundle", "install", tmp_path / "one")
    assert not list(tmp_path.glob("*/*.sh"))
