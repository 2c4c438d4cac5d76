"""What `serve --container` gives a container. A shell script stands in for the server, and says what it was given."""

import json
import os
import shlex
import socket
import subprocess

import pytest

import toolkit
from engine.ops.cuda.pack import Pack
from tests.conftest import model_folder
from tests.toolkit.containers import engines
from tests.toolkit.helpers import COMMAND, refusal, report, run, write_pack
from tests.toolkit.machines import H200, ORIN_DRIVER, ORIN_NANO, RTX_4090
from toolkit.containers.image import Traits
from toolkit.recipe import load_recipe

TELL = 'printf "[%s]" "$@"; echo; export -p; while read -r line; do echo "$line"; done </proc/self/status'
WAIT = 'trap "echo drained; exit 0" TERM INT; echo waiting; while :; do :; done'
both_engines = pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)


def serve(model, *flags):
    return ["serve", model, "--container", "--port", engines.free_port(), *flags]


def words(*arguments):
    return " ".join(shlex.split(report("serve", "--container", "--dry-run", *arguments)["command"]))


def test_dry_run_for_each_kind_of_machine(pretend, monkeypatch):
    pretend(ORIN_NANO)
    line = words("Qwen/Qwen2.5-VL-3B-Instruct", "--api-key", "hunter2", "--memory", "5GiB")
    assert "--runtime nvidia --group-add 44" in line and "--gpus" not in line
    assert "--recipe orin --board orin-nano-8gb" in line and f"outpost:{toolkit.__version__}-orin serve" in line
    assert "--network host" in line and "TOOLKIT_HOST=127.0.0.1" in line and "target=/models,readonly" in line
    assert "--env TOOLKIT_API_KEY " in line and "hunter2" not in line
    pretend(H200)
    line = words("--network", "bridge", "--port", "8000")
    assert "--gpus all" in line and "--publish 127.0.0.1:8000:8000" in line
    monkeypatch.setenv("DOCKER_HOST", "unix:///nowhere/podman.sock")
    assert words().startswith("podman run") and "--device nvidia.com/gpu=all" in words()
    assert "Add --container" in refusal("serve", "--detach", status=2)


@both_engines
def test_a_jetsons_container(engine, model, pretend, tmp_path, monkeypatch, request):
    pretend(ORIN_NANO | ORIN_DRIVER)
    (tmp_path / "nvmap").touch()
    os.chown(tmp_path / "nvmap", 0, 987)
    monkeypatch.setattr("toolkit.containers.gpu.DEVICES", tmp_path)
    script = f"{TELL}; read -r line </model/config.json && echo readable; true >/model/new || echo read-only"
    engine.tiny_image(f"outpost:{toolkit.__version__}-orin", "orin", script=script)
    result = run(*serve(model, "--api-key", "hunter2"))
    assert result.exit_code == 0, result.output
    said = " ".join(result.stderr.replace("'", "").replace('"', "").split())
    assert "[--model-path][/model][--recipe][orin][--board][orin-nano-8gb]" in said
    assert "TOOLKIT_API_KEY=hunter2" in said and "[hunter2]" not in said and "readable" in said and "read-only" in said
    assert "Uid: 10001" in said and "Groups: 44 987" in said.replace(" 10001 NStgid", "") and "NoNewPrivs: 1" in said
    podman = request.node.callspec.params["engine"] == "podman"
    assert ("CDI_DEVICE=all" if podman else "NVIDIA_VISIBLE_DEVICES=all") in said
    assert engine.api.containers(all=True) == []


@both_engines
def test_a_recipes_device_is_mapped_as_docker_maps_it(engine, model, pretend, tmp_path):
    pretend(ORIN_NANO | ORIN_DRIVER)
    container = "{base_image: 'base:1', l4t: '36', gpu_flags: [--device, '/dev/null:/dev/lidar:rw']}"
    (tmp_path / "own.yaml").write_text(f"extends: orin\ncontainer: {container}")
    labels = Traits.wanted(load_recipe("orin"), torch=True).labels()
    engine.tiny_image("mine", labels=labels, script="[ -c /dev/lidar ] && echo has the device")
    assert "has the device" in run(*serve(model, "--recipe", tmp_path / "own.yaml", "--image", "mine")).stderr


@both_engines
def test_a_detached_containers_log_is_bounded(engine, model, request):
    engine.server_image("mine")
    result = run(*serve(model, "--recipe", "cpu", "--image", "mine", "--detach"))
    assert result.exit_code == 0, result.output
    if request.node.callspec.params["engine"] == "docker":
        logs = engine.api.inspect_container(result.stdout.strip())["HostConfig"]["LogConfig"]
        assert logs == {"Type": "local", "Config": {"max-size": "10m", "max-file": "3"}}
    else:
        facts = engine.api.get(f"{engine.api.base_url}/v3.0.0/libpod/containers/{result.stdout.strip()}/json").json()
        assert facts["HostConfig"]["LogConfig"]["Size"] == "10.49MB"
    assert "--log-opt max-size=10m" in words(model, "--detach")


def test_the_image_with_torch_is_chosen_for_what_needs_it(model, pretend):
    pretend(ORIN_NANO)

    def has_torch(*flags):
        return report("serve", model, "--container", "--dry-run", *flags)["image"].endswith("-orin-torch")

    assert not has_torch() and has_torch("--attention-backend", "triton")
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text("{}")  # Only transformers makes a tokenizer of it.
    assert has_torch() and not has_torch("--skip-tokenizer-init")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"head_dim": 96}))
    assert has_torch("--skip-tokenizer-init")


def test_an_image_with_torch_serves_both_runtimes_and_one_without_only_the_driver(engine, model, pretend):
    pretend(ORIN_NANO | ORIN_DRIVER)
    labels = Traits.wanted(load_recipe("orin"), torch=True).labels()
    engine.tiny_image(f"outpost:{toolkit.__version__}-orin-torch", labels=labels, script="echo the larger")
    assert "the larger" in run(*serve(model)).stderr
    engine.tiny_image(slim := f"outpost:{toolkit.__version__}-orin", "orin", script="echo the smaller")
    assert "the smaller" in run(*serve(model)).stderr
    assert "the larger" in run(*serve(model, "--runtime", "torch")).stderr
    assert "has no torch" in refusal(*serve(model, "--runtime", "torch", "--image", slim))


def test_the_printed_command_does_the_same(engine, model, tmp_path):
    odd = model.rename(tmp_path / "a,b \"c\" $d 'e'")
    (tmp_path / "own.yaml").write_text("extends: cpu\ndescription: It's mine")
    engine.tiny_image("mine", script='printf "[%s]" "$@" "$TOOLKIT_RECIPE_TEXT" "$TOOLKIT_PORT" /model/*; echo')
    arguments = serve(odd, "--image", "mine", "--recipe", tmp_path / "own.yaml")
    engines.tool("docker")
    version = {"DOCKER_API_VERSION": engine.api.api_version}
    said = subprocess.check_output(run(*arguments, "--dry-run").stdout, shell=True, text=True, env=os.environ | version)
    assert "It's mine" in said and "[/model/config.json]" in said and said in run(*arguments).stderr


@pytest.mark.slow
def test_no_nvidia_runtime_stops_before_pulling(model, pretend, monkeypatch):
    pretend(ORIN_NANO | ORIN_DRIVER)
    with engines.dockerd() as plain:
        monkeypatch.setenv("DOCKER_HOST", plain.url)
        message = refusal(*serve(model, "--registry", f"127.0.0.1:{engines.free_port()}"))
    assert "no nvidia runtime" in message and "nvidia-ctk runtime configure" in message and "Pulling" not in message


def test_the_image_is_pulled_or_else_built(engine, model, registry, monkeypatch):
    name = f"{registry}/served/outpost:{toolkit.__version__}-cpu"
    engine.tiny_image("base:1", script="echo built here")
    monkeypatch.setattr("toolkit.containers.registry.build_context", lambda *_, **__: {"Dockerfile": "FROM base:1"})
    arguments = serve(model, "--recipe", "cpu", "--registry", f"{registry}/served")
    assert "built here" in run(*arguments).stderr
    engine.tiny_image(name, script="echo from the registry")
    engine.api.push(name)
    engine.api.remove_image(name)
    engine.api.remove_image(f"outpost:{toolkit.__version__}-cpu")
    assert "from the registry" in run(*arguments).stderr


def test_a_model_of_speech_gets_an_image_with_pyav(engine, model, monkeypatch):
    engine.tiny_image("base:1", script="echo built here")
    extras = []
    context = {"Dockerfile": "FROM base:1"}
    monkeypatch.setattr("toolkit.containers.registry.build_context", lambda *given: extras.append(given[2]) or context)
    silent = serve(model, "--recipe", "cpu")
    hearing = [*silent, "--also", f"ears={model_folder('openai/whisper-tiny')}"]
    assert "built here" in run(*silent).stderr and "--with video" in refusal(*hearing)
    engine.api.remove_image(f"outpost:{toolkit.__version__}-cpu")
    assert "built here" in run(*hearing).stderr and extras == [[], ["video"]]


def test_an_image_built_with_no_pack_serves_only_runs_that_want_none(engine, model, pretend, tmp_path, monkeypatch):
    pretend(RTX_4090)
    engine.tiny_image("base:1", script="[ -e /pack/manifest.json ] && echo has a pack || echo has none")
    pack, built = Pack.open(write_pack(tmp_path / "pack", ("89",))), []
    monkeypatch.setattr("toolkit.containers.registry.build_pack", lambda spec: built.append(spec) or pack)
    context = {"Dockerfile": "FROM base:1\nCOPY app/pack /pack", "app/pack/.keep": ""}
    monkeypatch.setattr("toolkit.containers.registry.build_context", lambda *_, **__: context)
    container = "{base_image: 'base:1', gpu_flags: [--runtime, nvidia]}"
    (tmp_path / "own.yaml").write_text(f"extends: x86-sm89\ncontainer: {container}")
    arguments = serve(model, "--recipe", tmp_path / "own.yaml")
    assert "has none" in run(*arguments, "--disable-kernel-pack").stderr and not built
    again = run(*arguments, "--disable-kernel-pack").stderr
    assert "has none" in again and "Building" not in again
    assert "has a pack" in run(*arguments).stderr and len(built) == 1


def test_refusals(engine, model):
    closed = f"127.0.0.1:{engines.free_port()}"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refusal("serve", model, "--container", "--port", taken.getsockname()[1])
    assert "Check the registry's address" in refusal(*serve(model, "--recipe", "cpu", "--registry", closed))
    assert "Pulling" not in refusal(*serve(model, "--recipe", "cpu", "--registry", closed, "--memory", "100MiB"))
    engine.tiny_image(f"outpost:{toolkit.__version__}-cpu", labels={})
    assert "not a finished Outpost image" in refusal(*serve(model, "--recipe", "cpu"))
    engine.tiny_image("mine", script="true")
    (model / "model.safetensors").chmod(0o600)
    assert "chmod" in refusal(*serve(model, "--recipe", "cpu", "--image", "mine"))


@both_engines
@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_a_server_that_fails_is_reported_and_removed(engine, model, flags):
    engine.tiny_image("mine", script="echo the cause >&2; exit 3")
    message = refusal(*serve(model, "--recipe", "cpu", "--image", "mine", *flags))
    assert "the cause\n" in message and "stopped" in message
    assert engine.api.containers(all=True) == []


@both_engines
def test_a_killed_run_is_replaced_and_a_signal_stops_it(engine, model, tmp_path):
    engine.tiny_image("mine", script=WAIT)
    arguments, log = serve(model, "--recipe", "cpu", "--image", "mine"), tmp_path / "log"
    for ending in ("kill", "terminate"):
        with log.open("w") as file, subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=file) as process:
            try:
                engines.wait_for(lambda: process.poll() is not None or "waiting" in log.read_text())
                assert "belongs to the container" in refusal(*arguments), log.read_text()
            finally:
                getattr(process, ending)()
    assert process.returncode == 0 and "drained" in log.read_text()
    assert engine.api.containers(all=True) == []
