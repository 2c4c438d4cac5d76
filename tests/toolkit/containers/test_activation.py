"""Upgrades that prove themselves, in real engines. A small script stands in for the server."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import yaml

from tests.toolkit.containers import engines, tiny
from tests.toolkit.containers.fleet import Robot, change_made, killed_at
from tests.toolkit.helpers import COMMAND, refusal, report, run
from toolkit.containers import description


@pytest.fixture
def robot(tmp_path):
    return Robot(tmp_path / "store")


@pytest.fixture
def create(model, tmp_path):
    """The name says how its server behaves."""

    def make(engine, name):
        if not any("stand-in" in each for each in engine.names()):
            engine.server_image("stand-in")
        flags = ["--recipe", "cpu", "--image", "stand-in", "--served-model-name", name, "--output", tmp_path / name]
        return tmp_path / name, report("bundle", "create", model, *flags)["id"]

    return make


def installed(robot):
    return {folder.name for folder in robot.store.glob("releases/*")}


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
def test_broken_upgrades_roll_back_and_a_sound_one_takes_over(engine, create, robot):
    one, first = create(engine, "one")
    robot.start(one, "--api-key", "hunter2")
    for name, cause in [("crashes", "It stopped."), ("fails", "gave 500")]:
        bundle, broken = create(engine, name)
        said = refusal(*robot.activation(bundle))
        assert cause in said and f"Rolled back: the bundle {first} serves again" in said
        assert robot.serving("hunter2") == first and installed(robot) == {first, broken}
        status = robot.status()
        assert (status["current"]["id"], status["previous"], status["failed"]["id"]) == (first, None, broken)
        assert cause in status["failed"]["cause"] and f"I am {name}" in "".join(status["failed"]["log"])
    text = run("bundle", "status").stdout
    assert f"{first} in outpost-{robot.port}: running, healthy" in text and f"failed    {broken}" in text

    # It gets the port and the key of the one that it replaces.
    two, second = create(engine, "two")
    assert report(*robot.activation(two))["id"] == robot.serving("hunter2") == second
    with pytest.raises(KeyError):
        robot.serving("wrong")
    (container,) = engine.api.containers(all=True)
    assert container["Labels"]["outpost.bundle"] == second and "hunter2" not in json.dumps(container["Labels"])
    status = robot.status()
    assert (status["previous"]["id"], status["failed"]) == (first, None) and installed(robot) == {first, second}
    assert report("bundle", "rollback", "--activate")["id"] == robot.serving("hunter2") == first


def test_a_server_that_never_loads_or_never_replies_is_given_up(engine, create, robot):
    first = robot.start(create(engine, "one")[0])
    for name, cause in [("never-loads", "not ready after 1 s"), ("hangs", "in time|not ready after")]:
        assert re.search(cause, refusal(*robot.activation(create(engine, name)[0], "--timeout", 1)))
        assert robot.settled_on(engine) == first


def test_the_last_bundle_that_answered_is_never_evicted(engine, create, robot):
    one, first = create(engine, "one")
    report("bundle", "install", one)
    assert run("serve", "--bundle", "--detach", "--port", robot.port).exit_code == 0
    engine.api.remove_container(f"outpost-{robot.port}", force=True)
    for name in ("crashes", "fails"):
        last = report("bundle", "install", create(engine, name)[0])["id"]
    assert installed(robot) == {first, last} and report("bundle", "rollback")["id"] == first
    assert "did not answer" in refusal("bundle", "rollback", "--activate", "--port", robot.port)
    assert engine.api.containers(all=True) == [] and robot.status()["current"]["id"] == first


def test_serve_replaces_the_running_container_and_its_flags_are_kept(engine, create, robot, tmp_path, monkeypatch):
    first = robot.start(create(engine, "one")[0])
    serve = ["serve", "--bundle", "--port", robot.port]
    report("bundle", "install", create(engine, "crashes")[0])
    assert "Rolled back" in refusal(*serve) and robot.serving() == first
    second = report("bundle", "install", create(engine, "two")[0])["id"]
    monkeypatch.chdir(tmp_path)
    assert "bind source path does not exist" in refusal(*serve, "--allowed-media-dir", "absent")
    assert run(*serve, "--detach", "--context-length", 256, "--allowed-media-dir", "one").exit_code == 0
    assert robot.settled_on(engine) == second
    monkeypatch.chdir("/")
    said = run(*robot.activation(create(engine, "three")[0])).stderr
    assert "--context-length 256" in said and f"--allowed-media-dir {tmp_path}/one" in said


def test_serve_keeps_the_key_and_shows_a_failure(engine, create, robot):
    serve = ["serve", "--bundle", "--detach", "--port", robot.port]
    broken = report("bundle", "install", create(engine, "fails")[0])["id"]
    assert run(*serve, "--api-key", "hunter2").exit_code == 0 and robot.status()["failed"]["id"] == broken
    sound = report("bundle", "install", create(engine, "one")[0])["id"]
    assert run(*serve).exit_code == 0 and robot.serving("hunter2") == sound
    with pytest.raises(KeyError):
        robot.serving()


def test_a_bundle_that_was_started_with_no_trial_is_the_one_to_return_to(engine, create, robot):
    """As Compose starts one."""
    robot.start(create(engine, "one")[0])
    before = (robot.store / "history.json").read_bytes()
    second = report(*robot.activation(create(engine, "two")[0]))["id"]
    (robot.store / "history.json").write_bytes(before)
    report("bundle", "install", create(engine, "three")[0])
    assert report("bundle", "rollback")["id"] == second


def test_what_would_stop_an_upgrade_halfway_is_refused_first(engine, create, robot, tmp_path):
    first, two = robot.start(create(engine, "one")[0]), create(engine, "two")[0]
    (robot.store / "state.json").write_text("")
    assert "put just {} in it" in refusal(*robot.activation(two)) and robot.serving() == first
    (robot.store / "state.json").write_text("{}")
    second = report(*robot.activation(two))["id"]
    assert robot.settled_on(engine) == second and robot.status()["previous"]["id"] == first

    adapter = tiny.write_adapter(tmp_path / "adapter")
    assert run("serve", "--bundle", "--detach", "--port", robot.port, "--lora-paths", f"a={adapter}").exit_code == 0
    adapter.rename(tmp_path / "hidden")
    assert f"was given --lora-paths {adapter}" in refusal("bundle", "rollback", "--activate")


def test_a_server_in_the_foreground_is_replaced_or_brought_back(engine, create, robot):
    """As systemd runs it."""
    one, first = create(engine, "one")
    report("bundle", "install", one)
    with subprocess.Popen([*COMMAND, "serve", "--bundle", "--port", str(robot.port)]) as process:
        try:
            engines.wait_for(lambda: process.poll() is not None or robot.status()["answered"])
            assert "Rolled back" in refusal(*robot.activation(create(engine, "never-loads")[0], "--timeout", 2))
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert robot.settled_on(engine) == first


def test_a_container_of_the_first_release_is_replaced(engine, create, robot):
    one, first = create(engine, "one")
    name = report("bundle", "install", one) and report("serve", "--bundle", "--dry-run")["image"]
    variables = {"TOOLKIT_HOST": "127.0.0.1", "TOOLKIT_PORT": robot.port, "TOOLKIT_API_KEY": "hunter2"}
    mounts = {f"{robot.store}/releases/{first}/model": {"bind": "/model"}}
    host = engine.api.create_host_config(network_mode="host", binds=mounts)
    options = {"environment": variables, "labels": {"outpost.owner": ""}, "host_config": host}
    engine.api.start(engine.api.create_container(name, name=f"outpost-{robot.port}", **options))
    for later in ("crashes", "fails"):
        report("bundle", "install", create(engine, later)[0])
    assert first in installed(robot) and robot.status()["servers"][0]["bundle"] == first
    assert report(*robot.activation(create(engine, "two")[0]))["id"] == robot.serving("hunter2")
    assert len(engine.api.containers(all=True)) == 1


def test_what_is_not_ours_is_left_alone(engine, create, robot, tmp_path):
    one, first = create(engine, "one")
    engine.api.create_container("stand-in", name=f"outpost-{robot.port}")
    assert "belongs to the container" in refusal(*robot.activation(one, "--port", robot.port))
    engine.api.remove_container(f"outpost-{robot.port}")
    robot.start(one)
    neighbour = Robot(tmp_path / "other store")
    neighbour.start(one)
    assert robot.settled_on(engine) == neighbour.settled_on(engine) == first


def test_compose_serves_a_bundle_and_keeps_it_installed(engine, create, robot, tmp_path):
    one, first = create(engine, "one")
    report("bundle", "install", one)
    (tmp_path / "compose.yaml").write_text(text := run("deploy", "compose", "--bundle", "--port", robot.port).stdout)
    assert yaml.safe_load(text)["services"]["outpost"]["pull_policy"] == "never"
    version = {"DOCKER_API_VERSION": engine.api.api_version}
    subprocess.run([*engines.compose(), "up", "--detach"], cwd=tmp_path, env=os.environ | version, check=True)
    assert engines.wait_for(robot.serving) == first
    (container,) = engine.api.containers()
    logs = engine.api.inspect_container(container)["HostConfig"]["LogConfig"]
    assert logs == {"Type": "local", "Config": description.LOG_OPTIONS}
    for name in ("two", "three"):
        report("bundle", "install", create(engine, name)[0])
    assert first in installed(robot) and robot.status()["servers"][0]["healthy"]
    assert "Cannot listen" in refusal(*robot.activation(one, "--port", robot.port)) and robot.serving() == first


def is_a_step(change):
    """What a later `recover`, or Docker after a power cut, could tell from the step before."""
    return "/containers/" in change or change in ("rename history.json", "rename state.json")


def test_each_step_is_on_the_disk_before_the_next_relies_on_it(engine, create, robot, monkeypatch):
    robot.start(create(engine, "one")[0])
    two, _ = create(engine, "two")
    steps, watching = [], [True]

    def watch(event, arguments):
        if watching and (change := change_made(event, arguments)) and is_a_step(change):
            steps.append("remove" if change.startswith("DELETE") else re.split("[/ ]", change)[-1])

    monkeypatch.setattr("os.sync", lambda: steps.append("sync"))
    sys.addaudithook(watch)
    report(*robot.activation(two))
    watching.clear()
    trial, takeover = "create update sync stop start sync history.json", "update sync remove state.json rename sync"
    assert " ".join(steps) == f"{trial} {takeover}"


def test_a_kill_at_any_step_leaves_one_that_serves(engine, create, robot):
    """Only `toolkit` dies. Nobody runs another command."""
    bundles = dict(reversed(create(engine, name)) for name in ("one", "two"))
    serving, outcomes = robot.start(next(iter(bundles.values()))), []
    for step in itertools.count():
        (other,) = bundles.keys() - {serving}
        if not killed_at(step, lambda: run(*robot.activation(bundles[other])), is_a_step):  # noqa: B023
            break
        engines.wait_for(lambda: not any(server["on_trial"] for server in robot.status()["servers"]))
        serving = robot.settled_on(engine)
        outcomes.append("new" if serving == other else "old")
    assert outcomes == ["old"] * 5 + ["new"] * 4


def test_a_power_cut_at_any_step_leaves_one_that_serves(own_engine, create, tmp_path):
    """A robot for each step of a sound upgrade and of a broken one. Then they all lose power together."""
    (one, first), (two, second), (broken, _) = (create(own_engine, name) for name in ("one", "two", "fails"))
    robots = {two: [], broken: []}
    for bundle, group in robots.items():
        for step in itertools.count():
            group.append(robot := Robot(tmp_path / f"{bundle.name}-{step}"))
            robot.start(one)
            if not killed_at(step, lambda: run(*robot.activation(bundle)), is_a_step, guard_too=True):  # noqa: B023
                break
    own_engine.cut_power()
    serving = {bundle: [engines.wait_for(robot.serving) for robot in group] for bundle, group in robots.items()}
    assert serving[broken] == [first] * 10
    # Between the new one's restart policy and the old one's removal, Docker starts both. Each has answered.
    assert serving[two] in ([first] * 6 + [either] + [second] * 3 for either in (first, second))

    for robot in (*robots[two], *robots[broken]):
        report("bundle", "recover", "--store", robot.store)
    assert [robot.settled_on(own_engine) for robot in robots[two]] == [first] * 5 + [second] * 5
    assert {robot.settled_on(own_engine) for robot in robots[broken]} == {first}
    assert robots[two][3].status()["failed"]["cause"] == "Its trial was cut short."


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGHUP, 1)])
def test_a_signal_rolls_back_and_a_lost_terminal_changes_nothing(engine, create, robot, number, status):
    first = robot.start(create(engine, "one")[0])
    arguments = robot.activation(create(engine, "never-loads")[0], "--timeout", 600 if status == 130 else 2)
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        assert any("I am never-loads" in line for line in process.stderr)
        process.stderr.close()
        process.send_signal(number)
    assert process.returncode in (status, 120)  # Python's own, when it cannot flush its output.
    assert robot.settled_on(engine) == first
    assert ("cut short" if status == 130 else "not ready") in robot.status()["failed"]["cause"]


def test_status_needs_neither_a_store_nor_an_engine(robot):
    status = robot.status()
    assert (status["current"], status["servers"]) == (None, []) and "No container engine" in status["engine_error"]
    assert re.search(r"server +unknown.*\ncurrent +none", run("bundle", "status").stdout) and not robot.store.exists()
