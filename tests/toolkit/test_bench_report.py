"""`toolkit bench --report`: the page that a board's owner sends."""

import json
import os
import re
import time
from types import SimpleNamespace

import pytest

from engine.config import EngineConfig
from engine.selfcheck.model import CONFIG as SMALL_MODEL
from engine.specs.model import read_spec
from tests.toolkit.helpers import refusal, report, run
from tests.toolkit.machines import MIB, ORIN_DRIVER, ORIN_NANO, meminfo, write_tree
from tests.toolkit.test_env import rails, zones
from toolkit.bench.page import redact
from toolkit.bench.peak import Peak, read_peak
from toolkit.bench.step import tell_medians
from toolkit.catalogue import read_catalogue
from toolkit.child import ask_child
from toolkit.host.source import Source
from toolkit.host.telemetry import read_vitals
from toolkit.recipe import builtin_recipes, load_recipe
from toolkit.report import make_report
from toolkit.settings import Settings

SERIAL = "1421823045678"
CURRENT = "sys/bus/i2c/devices/1-0040/hwmon/hwmon1/curr1_input"
BOARD = {
    **ORIN_NANO,
    **ORIN_DRIVER,
    **rails("VDD_IN", "VDD_CPU_GPU_CV"),
    **zones(gpu=51000),
    "proc/device-tree/serial-number": SERIAL,
    "var/lib/nvpmodel/status": "pmode:0000",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n",
    "answers/jetson-stats.json": {"hardware": {"Serial Number": SERIAL}},
    "answers/runtime.json": {"backends": {"linear": "cuda"}, "passed": ["linear", "a small model"]},
}


@pytest.fixture
def board(tree, emulated_driver, monkeypatch):
    """A saved Orin Nano, whose check has passed, with the emulator for its GPU."""
    folder = tree(BOARD)
    library, pack = emulated_driver
    monkeypatch.setattr("toolkit.cli.bench.Source", lambda: Source(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.setenv("TOOLKIT_KERNEL_PACK", str(pack))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return folder


def row(page, label):
    return re.search(rf"^\| {label}.*? \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")


@pytest.mark.slow
def test_a_board_with_no_torch_is_measured_beside_its_plan(board, tmp_path, monkeypatch):
    unwanted = {f"{name}.py": f"raise SystemExit('{name} was imported')" for name in ("torch", "transformers")}
    monkeypatch.setenv("PYTHONPATH", str(write_tree(tmp_path / "modules", unwanted)), prepend=os.pathsep)
    small = SMALL_MODEL | {"num_hidden_layers": 1, "max_position_embeddings": 144}
    shape = write_tree(tmp_path / "secret-project", {"config.json": small})
    flags = shape, "--max-pixels", 10_000, "--chunked-prefill-size", 32, "--max-running-requests", 1

    found = report("bench", *flags, "--report", tmp_path / "page.md", "--runs", 1)
    measured, projected, page = found["measured"], found["projected"], (tmp_path / "page.md").read_text()
    plan = report("plan", *flags, "--sysroot", board, "--skip-tokenizer-init")
    assert round(projected["decode_tokens_per_second"], 1) == plan["projected_tokens_per_second"]
    assert round(projected["picture_first_token_ms"]) == plan["projected_picture_ms"]
    for label, key in (("Decode", "decode_tokens_per_second"), ("First token after a new", "picture_first_token_ms")):
        ours, planned = measured[key], projected[key]
        assert row(page, label) == [f"{ours:,.1f}", f"{planned:,.1f}", f"{ours / planned:.2f}"]
    on_gpu = sum(plan[f"{part}_bytes"] for part in ("weights", "kv", "activations", "vision"))
    assert plan["weights_bytes"] + plan["kv_bytes"] < measured["gpu_buffer_bytes"] < on_gpu + plan["overhead_bytes"]
    assert measured["peak_bytes"] == measured["gpu_buffer_bytes"] + measured["host_bytes"]
    assert measured["decode_watts"] == 6.0 and row(page, "Highest temperature")[0] == "51.0"
    assert all(words in page for words in ("Every step passed", "orin-nano-8gb", "L4T 36.4.3", "15W", "2 parts passed"))
    assert not any(secret in page for secret in (SERIAL, "secret-project", str(tmp_path)))


def test_steps_go_on_after_a_failure_and_sensors_follow_the_work(board, tmp_path, monkeypatch):
    wrong = {"message": "The op `linear` is wrong in /home/me/pack.", "fix": "toolkit build", "severity": "error"}
    write_tree(board, {"answers/runtime.json": {"problems": [wrong]}})
    samples = []

    def vitals(source):
        samples.append(read_vitals(source))
        return samples[-1]

    def after_the_sensors_say(files):
        write_tree(board, files)
        taken = len(samples)
        while len(samples) < taken + 3:
            time.sleep(0.01)
        return time.monotonic()

    def child(module, seconds, config, step, **_):
        assert read_spec(config.model_path).hidden_size == 2048 and config.quantization == "int4"
        if step == "picture":
            after_the_sensors_say({CURRENT: "4000"})
            return {"error": "the process died with status -9."}
        began = after_the_sensors_say({CURRENT: "3000"} | meminfo(7620, 3220))
        decoding = [(began, after_the_sensors_say({}))]
        peak = {"host": 200 * MIB, "host_files": 0, "buffers": 2500 * MIB}
        return {"decode_tokens_per_second": 50, "decoding": decoding, "peak": peak}

    monkeypatch.setattr("toolkit.bench.sensors.read_vitals", vitals)
    monkeypatch.setattr("toolkit.bench.survey.ask_child", child)
    result = run("bench", "--report", tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text()
    assert (result.exit_code, result.stdout) == (1, page)
    assert "Failed: check, picture." in page and "Qwen/Qwen3-VL-2B-Instruct, random weights, int4" in page
    assert "    The op `linear` is wrong in <path>.\n    Fix: toolkit build" in page and "status -9" in page
    assert "/home/me/pack" in result.stderr
    expected = {
        "Power before": "6.0",
        "Power while decoding": "15.0",
        "Highest power": "20.0",
        "Energy": "0.300",
        "Peak memory": "2,700",
        "Fall in": "3,000",
        "First token after a new": "none",
    }
    assert {label: row(page, label)[0] for label in expected} == expected


def test_nothing_is_downloaded(board, tmp_path, monkeypatch):
    found = report("bench", "someone/unlisted", "--report", tmp_path / "page.md", status=1)
    assert "downloads nothing" in found["failures"]["start"]

    def check(*_):
        assert os.environ["PIP_NO_INDEX"] == "1"
        return report("env", "--sysroot", board)

    monkeypatch.setattr("toolkit.bench.survey.make_report", check)
    monkeypatch.delenv("PIP_NO_INDEX", raising=False)
    monkeypatch.delenv("TOOLKIT_KERNEL_PACK")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "empty"))
    found = report("bench", "--report", tmp_path / "page.md", status=1)
    assert "toolkit build" in found["failures"]["start"] and "PIP_NO_INDEX" not in os.environ


def test_a_board_whose_driver_fails_still_gets_its_page(board, tmp_path):
    write_tree(board, {"answers/driver.json": {"absent": "no device (CUDA error 100)"}, "answers/runtime.json": {}})
    assert run("bench", "--report", tmp_path / "page.md").exit_code == 1
    page = (tmp_path / "page.md").read_text()
    assert "Failed: check, start." in page and "usermod" in page and row(page, "Decode")[0] == "none"


def test_a_cache_that_cannot_be_written_is_a_cause_on_the_page(board, tmp_path, monkeypatch, pretend):
    pretend(BOARD)
    monkeypatch.setattr("toolkit.bench.survey.make_report", lambda asked, _, *rest: make_report(asked, Source(), *rest))
    monkeypatch.delenv("TOOLKIT_KERNEL_PACK")
    monkeypatch.setenv("TOOLKIT_CACHE", str(board / "etc/nvpmodel.conf"))
    found = report("bench", "--board", "agx-orin-64gb", "--report", tmp_path / "page.md", status=1)
    assert "Not a directory" in found["failures"]["check"] and str(tmp_path) not in found["failures"]["check"]
    assert "This machine is not the board" in (tmp_path / "page.md").read_text()


def test_a_stand_in_is_shown_beside_the_boards_own_projections(board, tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.bench.survey._measure", lambda *_: None)
    shape = write_tree(tmp_path / "shape", {"config.json": read_catalogue()["Qwen/Qwen3-VL-2B-Instruct"]["config"]})
    flags = shape, "--board", "agx-orin-64gb", "--quantization", "int4", "--max-total-tokens", 4096
    projected = report("bench", *flags, "--report", tmp_path / "page.md")["projected"]
    plan = report("plan", *flags)
    assert round(projected["picture_first_token_ms"]) == plan["projected_picture_ms"]
    assert round(projected["decode_tokens_per_second"], 1) == plan["projected_tokens_per_second"]


def test_every_default_model_has_a_shape_that_can_run(tmp_path):
    holders = [holder for recipe in builtin_recipes() for holder in (recipe, *recipe.boards.values())]
    for name in {holder.settings.model_path for holder in holders} - {None}:
        (tmp_path / "config.json").write_text(json.dumps(read_catalogue()[name]["config"]))
        spec = read_spec(tmp_path)
        assert spec.generates and (spec.vision is None or spec.vision.image_token < spec.vocab_size), name


@pytest.mark.parametrize("name", load_recipe("orin").boards)
def test_every_orins_default_model_sees_and_fits(name, tmp_path):
    chosen = report("serve", "--dry-run", "--recipe", "orin", "--board", name)["settings"]
    shape = write_tree(tmp_path, {"config.json": read_catalogue()[chosen["model_path"]]["config"]})
    plan = report("plan", shape, "--recipe", "orin", "--board", name, "--quantization", chosen["quantization"])
    assert plan["fits"] and plan["projected_picture_ms"] > 0


@pytest.mark.parametrize(("round_seconds", "expected"), [(1, (5, 3)), (20, (2, 1.5)), (100, (1, 1))])
def test_a_slow_machine_makes_fewer_runs_and_tells_each(monkeypatch, round_seconds, expected):
    told = []
    monkeypatch.setattr("toolkit.bench.step.tell", lambda **facts: told.append((facts["decode_runs"], facts["ms"])))
    monkeypatch.setattr("toolkit.bench.step.time", SimpleNamespace(monotonic=lambda: len(told) * round_seconds))
    tell_medians("decode", lambda: {"ms": len(told) or 99}, runs=5)
    assert (told[0], told[-1]) == ((1, 99), expected)


def test_a_step_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_tree(tmp_path, {"stuck.py": "import time; time.sleep(600)"}))
    assert ask_child("stuck", 1, EngineConfig("")) == {"error": "the process did not finish in 1 s."}


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("No such file: '/data/Acme Robots/x.json'", "No such file: <path>"),
        ("The pack /srv/Acme Robots/pack is damaged.", "The pack <path> is damaged."),
        ("--output ~/packs/a, or https://me:key@mirror.example/simple", "--output <path>, or <path>"),
        ("ada@rover-7.example, on rover-7, cannot adapt", "<name>@<name>, on <name>, cannot adapt"),
        ("The recipe acme needs a GPU", "The recipe <name> needs a GPU"),
        ("/usr/lib/libnvrm_gpu.so: file too short", "/usr/lib/libnvrm_gpu.so: file too short"),
    ],
)
def test_a_cause_names_no_path_user_or_host(monkeypatch, text, redacted):
    monkeypatch.setattr("platform.node", lambda: "rover-7.example")
    monkeypatch.setenv("LOGNAME", "ada")
    assert redact(text, Settings(kernel_pack="/srv/Acme Robots/pack", recipe="recipes/acme.yaml")) == redacted


@pytest.mark.parametrize(
    ("apps", "free", "gpu_mib"),
    [("1, 77\n{pid}, 900", "0", 1000), ("1, 77", "3200", 900), ("{pid}, [N/A]", "[N/A]", None)],
)
def test_the_peak_has_the_drivers_figure_where_there_is_one(monkeypatch, apps, free, gpu_mib):
    apps = apps.format(pid=os.getpid())
    monkeypatch.setattr("toolkit.bench.peak._smi", lambda query: apps if "apps" in query else free)
    monkeypatch.setattr("engine.device.driver.reserved.most", 700 * MIB)
    monkeypatch.setattr("engine.device.driver.reserved.now", 600 * MIB)
    peak = read_peak(EngineConfig("", device="cuda", runtime="driver"), free_before=4000 * MIB)
    assert peak == Peak(peak.host, peak.host_files, 700 * MIB, gpu_mib and gpu_mib * MIB)
    assert peak.total(unified=True) == peak.host + (gpu_mib or 700) * MIB


def test_wrong_usage_is_refused_before_anything_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.bench.survey.run_survey", lambda *_: pytest.fail("it ran"))
    assert "No such file" in refusal("bench", "--report", tmp_path / "missing/page.md")
    assert "--offline" in refusal("bench", "--report", tmp_path / "page.md", "--offline", status=2)
