"""Bundles of tiny images, in real engines."""

import fcntl
import itertools
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from tests.toolkit.containers import engines, tiny
from tests.toolkit.containers.fleet import killed_at
from tests.toolkit.helpers import SHAPES, refusal, report, run
from tests.toolkit.machines import AGX, ORIN_NANO, RTX_4090, jetson, meminfo
from toolkit.containers.activation import install
from toolkit.containers.manifest import write_manifest
from toolkit.containers.store import Store


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def create(engine, model, tmp_path):
    """Each bundle has its own image, which says its name when it runs."""

    def make(name, *flags, recipe="cpu"):
        image = engine.tiny_image(name, recipe, script=f'echo I am {name}: "$@"')
        arguments = ["--recipe", recipe, "--model", model, "--image", name, "--output", tmp_path / name, *flags]
        facts = report("bundle", "create", *arguments)
        engine.api.remove_image(image, force=True)
        return tmp_path / name, facts

    return make


def served(*flags):
    result = run("serve", "--bundle", "--port", engines.free_port(), *flags)
    assert result.exit_code == 0, result.output
    return result.stderr


def largest(folder):
    return max(folder.glob("blobs/*"), key=lambda path: path.stat().st_size)


def test_serving_ends_with_the_container_even_if_its_log_does_not(create, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr("toolkit.containers.run._follow", lambda *_: over.wait())
    report("bundle", "install", create("brief")[0])
    assert "I am brief" not in served()
    over.set()


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
def test_install_update_and_roll_back(engine, create, model, store, tmp_path):
    assert "No bundle is installed" in refusal("serve", "--bundle")
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    one, first = create(
        "one", "--context-length", 512, "--api-key", "hunter2", "--chat-template", tmp_path / "chat.jinja"
    )
    assert first["licence"] == "apache-2.0" and "apache-2.0" in run("bundle", "verify", one).stdout
    assert not any(b"hunter2" in path.read_bytes() for path in one.rglob("*") if path.is_file())
    (model / "generation_config.json").write_text("{}")
    two, second = create("two", "--since", one)
    assert second["size_bytes"] < 50_000 < first["size_bytes"]  # Neither the weights nor the shell's layer.
    assert f"Install {first['id']} first" in refusal("bundle", "install", two)

    report("bundle", "install", one)
    assert "no earlier bundle" in refusal("bundle", "rollback")
    assert all(text in served() for text in ("I am one", "--context-length 512", "--chat-template /mnt/"))
    assert "--context-length 256" in served("--context-length", 256)
    report("bundle", "install", two)
    report("bundle", "install", two)
    assert "I am two" in served()
    for name in engine.names():  # As `docker system prune --all` would.
        engine.api.remove_image(name)
    assert report("bundle", "rollback")["id"] == first["id"] and "I am one" in served()
    assert report("bundle", "rollback")["id"] == second["id"]

    report("bundle", "install", create("three")[0])
    assert len(engine.names()) == len(list(store.glob("releases/*"))) == 2
    assert b"{{ messages }}" not in [path.read_bytes() for path in store.glob("blobs/*")]


def test_damage_is_found_and_changes_nothing(create, model):
    one, first = create("one")
    report("bundle", "install", one)
    (model / "generation_config.json").write_text("{}")
    two, _ = create("two")
    for path in (path for path in two.rglob("*") if path.is_file()):
        for position in (0, path.stat().st_size - 1):
            engines.flip_byte(path, position)
            assert "damaged" in refusal("bundle", "verify", two)
            if position:
                assert "damaged" in refusal("bundle", "install", two)
            engines.flip_byte(path, position)
    cut = largest(two)
    cut.write_text("<html>Please log in</html>")
    assert "has 26 bytes" in refusal("bundle", "install", two)
    cut.unlink()
    assert "is missing" in refusal("bundle", "verify", two)
    assert report("bundle", "verify")["id"] == first["id"] and "I am one" in served()


def test_installing_again_repairs_the_store(create, store):
    one, _ = create("one")
    report("bundle", "install", one)
    engines.flip_byte(next(store.glob("releases/*/model/model.safetensors")))
    assert "model/model.safetensors" in refusal("bundle", "verify")
    report("bundle", "install", one)
    report("bundle", "verify")


def test_a_repair_reaches_the_releases_that_share_the_file(create, store):
    (one, facts), (two, _) = create("one"), create("two")
    for bundle in (one, two):
        report("bundle", "install", bundle)
    engines.flip_byte(next(store.glob("releases/*/model/model.safetensors")))
    report("bundle", "install", two)
    assert report("bundle", "rollback")["id"] == facts["id"]


def test_a_kill_at_any_step_leaves_a_whole_deployment(engine, create, model, store, tmp_path):
    ids = []
    for name in ("one", "two", "three"):
        (model / "generation_config.json").write_text(json.dumps({"name": name}))
        bundle, facts = create(name)
        ids.append(facts["id"])
        if name != "three":
            report("bundle", "install", bundle)
    subprocess.run(["cp", "-a", store, tmp_path / "before"], check=True)
    names, outcomes = set(engine.names()), []
    for step in itertools.count():
        killed = killed_at(step, lambda: install(Store(store), bundle))
        release = Store(store).current()
        release.check()
        assert release.image_name in engine.names()
        outcomes.append(release.id)
        if not killed:
            break
        if step % 8 == 0:
            assert f"I am {'two' if release.id == ids[1] else 'three'}" in served()
            assert install(Store(store), bundle).id == ids[2]
        shutil.rmtree(store)
        subprocess.run(["cp", "-a", tmp_path / "before", store], check=True)
        for name in set(engine.names()) - names:
            engine.api.remove_image(name)
    assert outcomes.count(ids[1]) > 20 and outcomes.count(ids[2]) > 3
    assert outcomes == sorted(outcomes, key=ids.index) and ids[0] not in outcomes


def test_a_full_disk(create, model, store, monkeypatch):
    one, first = create("one")
    tiny.write_model(model, vocab_size=48 << 10)  # 12 MiB
    two, _ = create("two")
    store.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", store], check=True)
    try:
        with engines.dockerd() as later:  # An engine sees only the mounts that are older than itself.
            monkeypatch.setenv("DOCKER_HOST", later.url)
            monkeypatch.setattr("toolkit.containers.store.HEADROOM", 0)
            report("bundle", "install", one)
            free = shutil.disk_usage(store).free
            assert "The bundle needs" in refusal("bundle", "install", two)
            # As if something else filled the disk after the check.
            monkeypatch.setattr(Store, "_require_space", lambda *_: None)
            assert "no space left" in refusal("bundle", "install", two)
            assert shutil.disk_usage(store).free == free
            assert report("bundle", "verify")["id"] == first["id"] and "I am one" in served()
    finally:
        subprocess.run(["umount", store], check=True)


def test_the_wrong_board_is_refused(create, model, pretend, store):
    pretend(meminfo(16000))
    bundle, _ = create("nano", "--board", "orin-nano-8gb", recipe="orin")
    shutil.copy(SHAPES / "qwen2.5-7b" / "config.json", model)
    (model / "model.safetensors").unlink()
    large, _ = create("large", "--load-format", "dummy", recipe="orin")
    too_small = ["--board", "orin-nano-8gb", "--load-format", "dummy", "--image", "absent", "--output", store]
    assert "--quantization" in refusal("bundle", "create", model, *too_small)
    for files, reason in [
        (RTX_4090, "it is for a Jetson"),
        (jetson(AGX, "p3701-0005", "39.2.0", 62840), "this is R39"),
        (jetson(AGX, "p3701-0005", "36.4.3", 62840), "this is agx-orin-64gb"),
    ]:
        pretend(files)
        assert reason in refusal("bundle", "install", bundle)
    assert not store.exists()
    pretend(ORIN_NANO)
    installed = report("bundle", "install", bundle)
    assert "--quantization" in refusal("bundle", "install", large)
    assert report("bundle", "verify")["id"] == installed["id"]


@pytest.mark.parametrize("name", ["../outside", "/outside", "model/../../../outside", "manifest.json", "model/a/b"])
def test_a_name_cannot_leave_its_folder(store, tmp_path, name):
    bundle = shutil.copytree(SAMPLE, tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"][name] = manifest["files"]["recipe.yaml"]
    write_manifest(bundle, json.dumps(manifest).encode())
    assert "faulty manifest.json" in refusal("bundle", "install", bundle)
    assert not store.exists()


def test_folders_in_use_are_left_alone(create, model, store, tmp_path):
    one, _ = create("one")
    assert "is not empty" in refusal("bundle", "create", model, "--image", "absent", "--output", one)
    assert "neither a store nor empty" in refusal("bundle", "install", one, "--store", one)
    assert "is not a bundle" in refusal("bundle", "install", model)
    (model / "model.safetensors").unlink()
    with pytest.raises(AssertionError, match="safetensors"):
        create("two")
    report("bundle", "install", one)
    lock = os.open(store, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "Another install" in refusal("bundle", "install", one)
    os.close(lock)


SAMPLE = Path(__file__).parents[1] / "samples" / "bundle-format-1"


def test_format_1_still_opens(tmp_path):
    assert report("bundle", "verify", SAMPLE)["model"] == "sample"
    later = shutil.copytree(SAMPLE, tmp_path / "later")
    write_manifest(later, b'{"format": 3}')
    assert "Upgrade Outpost" in refusal("bundle", "verify", later)


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
def test_format_1_still_installs(engine, pretend):
    pretend(meminfo(16000))
    report("bundle", "install", SAMPLE)
    command = report("serve", "--bundle", "--dry-run")
    assert "--context-length 512" in command["command"] and engine.api.inspect_image(command["image"])


def test_a_store_of_the_first_release_opens_whole(engine, create, store, pretend):
    """That release's own `create` and `install` made it, of two bundles."""
    pretend(meminfo(16000))
    shutil.copytree(SAMPLE.with_name("store-format-1"), store)
    state = json.loads((store / "state.json").read_text())
    status = report("bundle", "status")
    assert (status["current"]["id"], status["previous"]["id"]) == (state["current"], state["previous"])
    for name, setting in (("previous", "--context-length 512"), ("current", "--context-length 256")):
        assert report("bundle", "rollback")["id"] == report("bundle", "verify")["id"] == state[name]
        command = report("serve", "--bundle", "--dry-run")
        assert setting in command["command"] and engine.api.inspect_image(command["image"])
    newest = report("bundle", "install", create("newest")[0])["id"]
    # It would refuse any other key, and may still be what systemd runs.
    assert json.loads((store / "state.json").read_text()) == state | {"current": newest, "previous": state["current"]}
