"""Each printed file is judged by the tool that will read it."""

import json
import os
import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.toolkit.containers import engines
from tests.toolkit.helpers import ROOT, refusal, run
from tests.toolkit.machines import meminfo

ODD = 'it\'s "$HOME" ${X} $(Y) 100%n; \\ #: [é]\nUser=nobody'
MACHINES = [
    ["--recipe", "orin", "--board", "orin-nano-8gb", "--model", "Qwen/Qwen2.5-VL-3B-Instruct", "--memory", "5GiB"],
    ["--recipe", "h100", "--model", "/srv/my model", "--host", "0.0.0.0", "--port", "8000"],
    ["--recipe", "cpu", "--download-dir", "/srv/models"],
]


@pytest.fixture(autouse=True)
def _on_a_laptop(pretend):
    pretend(meminfo(16000))


def printed(kind, *flags):
    result = run("deploy", kind, *flags, "--served-model-name", ODD, "--api-key", "hunter2")
    assert result.exit_code == 0, result.output
    assert "hunter2" not in result.stdout
    return result.stdout


@pytest.mark.parametrize("flags", [*MACHINES, [*MACHINES[0], "--container", "--registry", "example.com/team"]])
def test_systemd(tmp_path, flags):
    unit = tmp_path / "outpost.service"
    unit.write_text(text := printed("systemd", *flags))
    verify = [engines.tool("systemd-analyze"), "verify", unit]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert result.returncode == 0 and "outpost.service" not in result.stderr, result.stderr
    # At this level systemd prints the unit as it understood it.
    dump = subprocess.run(
        verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    ).stdout
    name = re.search(r'--served-model-name "((?:\\.|[^"\\])*)"', dump)[1]
    assert re.sub(r"\\(.)", lambda found: found[1].replace("n", "\n"), name) == ODD.replace("$", "$$")
    assert "Restart: always" in dump and re.search(r"MemoryMax: \d{10}", dump) and "health.py" in dump
    assert "\nEnvironmentFile=/etc/outpost/keys.env" in text and ("--container" in text) == ("--container" in flags)


@pytest.mark.parametrize("flags", [*MACHINES, [*MACHINES[1], "--network", "bridge"]])
def test_compose(tmp_path, flags):
    (tmp_path / "compose.yaml").write_text(printed("compose", *flags))
    command = [*engines.compose(), "config", "--format", "json"]
    assert b"TOOLKIT_API_KEY" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr
    (tmp_path / ".env").write_text("TOOLKIT_API_KEY=from-the-file")
    service = json.loads(subprocess.check_output(command, cwd=tmp_path))["services"]["outpost"]
    assert ODD.replace("$", "$$") in service["command"]  # Compose escapes its own output.
    assert service["environment"]["TOOLKIT_API_KEY"] == "from-the-file"
    assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
    assert service["logging"] == {"driver": "local", "options": {"max-size": "10m", "max-file": "3"}}
    resources = service["deploy"]["resources"]
    assert int(resources["limits"]["memory"]) > 5 << 30
    assert (service.get("runtime") == "nvidia") == ("orin" in flags)
    assert ("reservations" in resources) == ("h100" in flags)


@pytest.mark.parametrize("flags", MACHINES)
def test_kubernetes(flags):
    text = printed("kubernetes", *flags, "--registry", "example.com/team", "--revision", "1e3")
    deployment, *others = yaml.safe_load_all(text)
    for document in (deployment, *others):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert ODD.replace("$", "$$") in container["args"] and "- '1e3'" in text
    assert {"name": "TOOLKIT_HOST", "value": "0.0.0.0"} in container["env"]
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
    assert container["resources"]["limits"].keys() == {"memory"} | (set() if "cpu" in flags else {"nvidia.com/gpu"})
    container["livenessProbe"]["httpGet"]["prot"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, kubernetes_validate.utils.latest_version(), strict=True)


def test_replicas_share_no_claim_and_are_replaced_in_turn():
    text = printed("kubernetes", "--recipe", "h100", "--model", "Qwen/Qwen3-8B", "--replicas", "3")
    deployment, service = yaml.safe_load_all(text)
    kubernetes_validate.validate(deployment, kubernetes_validate.utils.latest_version(), strict=True)
    assert (deployment["spec"]["replicas"], service["kind"]) == (3, "Service")
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "volumeClaimTemplate" in text and "claimName" not in text


def test_a_service_needs_a_fixed_port():
    assert "fixed port" in refusal("deploy", "compose", "--port", "0", status=2)


def test_the_workflow_is_valid_and_covers_every_recipe():
    workflow = ROOT / ".github" / "workflows" / "images.yml"
    subprocess.run([engines.tool("actionlint"), workflow], check=True)
    matrix = yaml.safe_load(workflow.read_text())["jobs"]["build"]["strategy"]["matrix"]
    assert set(matrix["recipe"]) == {path.stem for path in (ROOT / "recipes").glob("*.yaml")}


def test_a_watch_keeps_its_passwords_out_of_its_unit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = ["gate=rtsp://admin:hunter2@camera.test/live", "videotestsrc ! 'video/x-raw, width=64'"]
    alerts = ["--webhook", "https://hub.test/hooks/hunter2", "--mqtt", "mqtt://hub.test/gate", "--save", "frames"]
    result = run("deploy", "watch", *sources, "--ask", ODD, "--answers", "open,closed", "--when", "open", *alerts)
    assert result.exit_code == 0 and "hunter2" not in result.stdout + result.stderr
    assert "set WATCH_SOURCE_1 to" in result.stderr and "\nEnvironmentFile=/etc/outpost/keys.env" in result.stdout

    (unit := tmp_path / "outpost-watch.service").write_text(result.stdout)
    verify = [engines.tool("systemd-analyze"), "verify", unit]
    checked = subprocess.run(verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert checked.returncode == 0, checked.stderr
    quoted = re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', re.search("Command Line: (.*)", checked.stdout)[1])
    words = [bare or re.sub(r"\\(.)", lambda found: found[1].replace("n", "\n"), text) for text, bare in quoted]
    assert words[3:] == [
        "watch",
        f"--ask={ODD}".replace("$", "$$"),
        "--answers=open,closed",
        "--when=open",
        "--webhook=env:WATCH_WEBHOOK",
        "--mqtt=mqtt://hub.test/gate",
        f"--save={tmp_path}/frames",
        "--",
        "gate=env:WATCH_SOURCE_1",
        sources[1],
    ]
    monkeypatch.setenv("WATCH_SOURCE_1", "rtsp://admin:hunter2@camera.test/live")
    monkeypatch.setenv("WATCH_WEBHOOK", "https://hub.test/hooks/hunter2")
    again = run("deploy", *(word.replace("$$", "$") for word in words[3:]))
    assert again.stdout == result.stdout


def test_a_bundles_own_toolkit_prints_no_unit(monkeypatch):
    monkeypatch.setenv("OUTPOST_INSTALLER", "1")
    assert "this is a bundle's" in refusal("deploy", "systemd", "--recipe", "cpu", status=2)
