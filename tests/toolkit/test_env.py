import json
import os
import random
import shutil
import subprocess

import pytest

from engine.device.context import FREE_MEMORY
from engine.device.libcuda import OUT_OF_MEMORY
from engine.selfcheck.model import CONFIG as SMALL_MODEL
from tests.conftest import SMOLLM, model_folder
from tests.serving import write_chatter
from tests.toolkit.helpers import COMMAND, refusal, report, run, write_pack
from tests.toolkit.machines import JETPACK_6_0, ORIN_DRIVER, ORIN_NANO, RTX_4090, write_tree
from toolkit.host.source import Source, run_tool
from toolkit.host.telemetry import read_rails, total_watts

MONITOR = "sys/bus/i2c/devices/1-0040/hwmon/hwmon1"


def rails(*labels):
    files = {f"{MONITOR}/name": "ina3221\n", f"{MONITOR}/in7_label": "sum of shunt voltages\n"}
    for channel, label in enumerate(labels, 1):
        files[f"{MONITOR}/in{channel}_label"] = f"{label}\n"
        files |= {f"{MONITOR}/in{channel}_input": "5000\n", f"{MONITOR}/curr{channel}_input": f"{1200 // channel}\n"}
    return files


def zones(**readings):
    folders = {f"sys/class/thermal/thermal_zone{number}": item for number, item in enumerate(readings.items())}
    files = {f"{folder}/type": f"{name}-thermal\n" for folder, (name, _) in folders.items()}
    return files | {f"{folder}/temp": f"{value}\n" for folder, (_, value) in folders.items()}


AILING = {
    **ORIN_NANO,
    **ORIN_DRIVER,
    **rails("VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"),
    **zones(gpu=97500, cv0=-256000, cv1=""),
    "sys/class/devfreq/17000000.gpu/max_freq": "612000000\n",
    "var/lib/nvpmodel/status": "pmode:0000",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=id_num NAME=mode_name >\n"
    "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n",
    "answers/containers.json": {"engines": {"docker": "28.2.2"}, "nvidia_toolkit": True, "nvidia_runtime": False},
    "answers/python.json": {
        "packages": {"numpy": "2.2.0", "transformers": "4.57.0"},
        "torch": {"version": "2.11.0+cu130", "cuda": "13.0"},
    },
}


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Puts modules ahead of the real ones, for child processes."""

    def add(files):
        monkeypatch.setenv("PYTHONPATH", str(write_tree(tmp_path / "modules", files)), prepend=os.pathsep)

    return add


def in_a_process(*arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments), "--json"], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_reads_the_board_and_gives_each_problem_its_fix(tree):
    found = report("env", "--sysroot", tree(AILING), "--runtime", "torch")
    assert (found["module"], found["l4t"], found["gpus"][0]["sms"]) == ("p3767-0005", "36.4.3", 8)
    assert (found["power_mode"], found["gpu_clock"]) == ({"id": 0, "name": "15W"}, {"max_mhz": 612})
    assert (found["temperatures_celsius"], found["power_watts"]) == ({"gpu": 97.5}, 6.0)
    expected = [
        ("built for CUDA 13.0", "toolkit setup"),
        ("4.57.0", "toolkit setup"),
        ("numpy<2", "toolkit setup"),
        ("15W", "nvpmodel -m 2"),
        ("throttle", "--fan"),
        ("no nvidia runtime", "nvidia-ctk runtime configure"),
    ]
    for problem, (cause, fix) in zip(found["problems"], expected, strict=True):
        assert cause in problem["message"] and fix in problem["fix"]
    text = run("env", "--sysroot", tree(AILING)).stdout
    assert all(words in text for words in ("orin-nano-8gb", "8 SMs", "15W (0)", "gpu 98 C", "6.0 W", "Fix: sudo"))


def test_the_driver_runtime_misses_neither_torch_nor_transformers(tree):
    found = report("env", "--sysroot", tree(ORIN_NANO | ORIN_DRIVER | {"answers/python.json": {"packages": {}}}))
    assert (found["runtime"], found["problems"]) == ("driver", [])


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        ("no CUDA-capable device is detected (CUDA error 100)", "usermod -aG video,render"),
        ("libcuda.so.1: cannot open shared object file: No such file or directory", "NVIDIA_VISIBLE_DEVICES=all"),
        ("libnvrm_gpu.so: cannot open shared object file: No such file or directory", "does not load"),
        ("/lib/libc.so.6: version `GLIBC_2.34' not found (required by /usr/lib/libnvrm_gpu.so)", "newer C library"),
    ],
)
def test_each_way_for_a_jetsons_driver_to_fail_has_its_own_fix(tree, answer, fix):
    saved = tree(ORIN_NANO | {"answers/driver.json": {"absent": answer}})
    (problem,) = report("env", "--sysroot", saved)["problems"]
    assert problem["severity"] == "error" and answer in problem["message"] and fix in problem["fix"]
    assert ("usermod" in problem["fix"]) == ("CUDA error" in answer)
    assert "No errors found" not in run("env", "--sysroot", saved).stdout


def test_jetpack_6_0_is_told_what_is_in_doubt(tree):
    (problem,) = report("env", "--sysroot", tree(JETPACK_6_0))["problems"]
    assert problem["severity"] == "warning" and "CUDA 12.2" in problem["message"] and "6.1" in problem["fix"]


def test_rails_add_up_where_none_is_the_total(tree):
    assert total_watts(read_rails(Source(tree(rails("VDD_GPU_SOC", "VDD_CPU_CV", "NC"))))) == 9.0


def test_an_agx_orins_memory_rail_is_not_counted_twice(tree):
    second = {name.replace("1-0040", "1-0041"): text for name, text in rails("NC", "VDDQ_VDD2_1V8AO", "NC").items()}
    found = read_rails(Source(tree(rails("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0") | second)))
    assert (found["VDDQ_VDD2_1V8AO"], total_watts(found)) == (3.0, 6.0 + 3.0 + 2.0)


@pytest.mark.slow
def test_no_missing_empty_or_unreadable_file_breaks_it(tree):
    chance = random.Random(0)
    for _ in range(25):
        folder = tree(AILING)
        for name in chance.sample(sorted(AILING), 8):
            (folder / name).unlink()
            spoil = [os.mkdir, os.mkfifo, lambda path: path.touch(), lambda path: path.write_bytes(b"\xff\0[1"), str]
            chance.choice(spoil)(folder / name)
        assert all(problem["fix"] for problem in report("env", "--sysroot", folder)["problems"])
        assert run("env", "--sysroot", folder).exit_code == 0


def test_a_hanging_tool_is_given_up_on():
    assert run_tool(["sleep", "600"], timeout=0.1) == {"error": "no answer in 0.1 s"}
    assert run_tool(["no-such-tool-anywhere"], timeout=1) == {}


def test_a_saved_tree_gives_the_same_report_and_keeps_no_secrets(tmp_path, importable, monkeypatch):
    jtop = """
class jtop:
    board, stats = {"hardware": {"Module": "Orin Nano", "Serial Number": "1421SECRET"}}, {"GPU": 12.5}
    def __init__(self, interval): pass
    def __enter__(self): return self
    def __exit__(self, *error): pass
    def ok(self): return True
"""
    importable({"jtop.py": jtop})
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    _, live = in_a_process("env", "--recipe", "cpu", "--save", tmp_path / "saved")
    assert set(live["backends"].values()) == {"cpu", "reference"} and live["jetson_stats"]["stats"] == {"GPU": 12.5}
    assert report("env", "--recipe", "cpu", "--sysroot", tmp_path / "saved") == live
    assert not any("SECRET" in file.read_text() for file in (tmp_path / "saved").rglob("*") if file.is_file())
    assert "not empty" in refusal("env", "--sysroot", tmp_path / "saved", "--save", tmp_path / "saved")


@pytest.mark.parametrize(
    ("code", "cause", "fix"),
    [
        ("raise ImportError('libcudss.so.0: cannot open shared object file')", "libcudss.so.0", "toolkit setup"),
        ("import os; os.abort()", "died with status -6", "toolkit setup"),
    ],
)
def test_a_broken_torch_is_reported(importable, code, cause, fix):
    importable({"torch/__init__.py": code, "torch/version.py": "__version__ = '2.8.0'"})
    status, found = in_a_process("env", "--recipe", "cpu")
    assert status == 0 and cause in found["problems"][0]["message"] and fix in found["problems"][0]["fix"]


def test_check_runs_the_ops_and_loads_the_processor(smollm):
    found = report("env", "--check", smollm)
    assert found["check_passed"] and len(found["passed"]) > 2 and "processor" in found["passed"][-1]


@pytest.mark.slow
def test_check_plan_and_bench_need_neither_torch_nor_transformers(emulated_driver, importable, tmp_path, monkeypatch):
    library, pack = emulated_driver
    importable({f"{name}.py": f"raise SystemExit('{name} was imported')" for name in ("torch", "transformers")})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    flags = "--recipe", "orin", "--kernel-pack", pack
    status, found = in_a_process("env", "--check", *flags)
    assert (status, found["runtime"], set(found["backends"].values())) == (0, "driver", {"cuda"}), found["problems"]
    assert len(found["passed"]) == len(found["backends"]) + 1

    (tmp_path / "config.json").write_text(
        json.dumps(SMALL_MODEL | {"num_hidden_layers": 1, "max_position_embeddings": 96})
    )
    flags += "--load-format", "dummy", "--max-pixels", 10_000, "--chunked-prefill-size", 32, "--max-running-requests", 1
    assert in_a_process("plan", tmp_path, *flags)[1]["fits"]
    status, figures = in_a_process("bench", tmp_path, "--only-pictures", "--runs", 1, *flags)
    assert status == 0 and figures["runtime"] == "driver" and figures["picture_first_token_ms"] > 0, figures


def test_check_fails_for_a_model_that_needs_the_missing_torch(emulated_driver, pretend, tmp_path, monkeypatch):
    pretend(ORIN_NANO | ORIN_DRIVER)
    monkeypatch.setattr("toolkit.install.installed_torch", lambda: None)
    monkeypatch.setattr("toolkit.report.run_probe", lambda *_: {})
    folder = write_chatter(tmp_path, model_folder(SMOLLM))  # Its heads are too narrow for the kernels.
    result = run("env", "--check", folder, "--kernel-pack", emulated_driver[1])
    assert result.exit_code == 1 and "needs torch" in result.output and "toolkit setup" in result.output


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuLaunchKernelEx"])
def test_check_names_memory_that_runs_out_and_advises_no_build(emulated_driver, tmp_path, monkeypatch, call):
    library, pack = emulated_driver
    (tmp_path / "short.c").write_text(f"int {call}() {{ return {OUT_OF_MEMORY}; }}")
    (tmp_path / "libemulated.so").symlink_to(library)
    link = "-Wl,--no-as-needed", tmp_path / "libemulated.so"
    subprocess.run(["gcc", "-shared", "-o", tmp_path / "libcuda.so.1", tmp_path / "short.c", *link], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    status, found = in_a_process("env", "--check", "--recipe", "orin", "--kernel-pack", pack)
    said = "{message} {fix}".format(**found["problems"][0])
    assert status == 1
    assert "out of memory" in said and FREE_MEMORY in said and "build" not in said and "reinstall" not in said


def test_check_names_a_damaged_processor(smollm, tmp_path):
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(f"{smollm}/{name}", tmp_path / name)
    (tmp_path / "tokenizer.json").write_text("<html>")
    assert "processor does not load" in refusal("env", "--check", "--recipe", "cpu", tmp_path)


@pytest.fixture
def quick_probe(monkeypatch):
    """For checks that must fail before anything runs."""
    monkeypatch.setattr("toolkit.report.run_probe", lambda *_: {})


@pytest.mark.usefixtures("quick_probe")
def test_check_names_a_damaged_pack(tmp_path):
    (write_pack(tmp_path) / "sm_87/op.cubin").write_text("flipped")
    message = refusal("env", "--check", "--recipe", "orin", "--kernel-pack", tmp_path)
    assert "is damaged: sm_87/op.cubin" in message and "toolkit build" in message


@pytest.mark.usefixtures("quick_probe")
@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        ({"architectures": ("90",)}, "holds SM90, and this one is SM89"),
        ({"architectures": ("89",), "cuda": "14.0"}, "the driver only knows CUDA 13.0"),
        ({"architectures": ("89",), "source_hash": "0"}, "other sources"),
    ],
)
def test_check_names_a_pack_that_does_not_fit(tmp_path, pretend, pack, cause):
    pretend(RTX_4090)
    assert cause in refusal("env", "--check", "--kernel-pack", write_pack(tmp_path / "pack", **pack))


def test_check_names_a_back_end_that_raises_on_import(tmp_path, importable):
    hook = """
import sys
class Breaker:
    def find_spec(self, name, *_):
        if name == "engine.ops.cuda.backend":
            raise ImportError("undefined symbol: cuLaunchKernelEx")
sys.meta_path.insert(0, Breaker())
"""
    importable({"sitecustomize.py": hook})
    (tmp_path / "mine.yaml").write_text("extends: cpu\nbackends: [cuda, reference]\nrequired_backends: [cuda]")
    pack = write_pack(tmp_path / "pack", ("80", "87", "89", "90", "100", "110", "120"))
    message = refusal("env", "--check", "--recipe", tmp_path / "mine.yaml", "--kernel-pack", pack)
    assert "The cuda back end does not work: ImportError: undefined symbol: cuLaunchKernelEx" in message


@pytest.mark.gpu
def test_check_passes_on_this_gpu():
    found = report("env", "--check")
    assert set(found["backends"].values()) == {"cuda"} and found["passed"]
    assert found["gpus"][0]["sms"] and found["driver"]["cuda"] and found["kernel_pack"]
