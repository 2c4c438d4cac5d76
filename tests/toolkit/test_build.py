"""The real CMake build and real compilers, on one tiny kernel. CI builds the real kernels."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine.ops.cuda.pack import Pack, source_hash
from tests.toolkit.helpers import ROOT, cubin_architecture, refusal, report, write_pack
from tests.toolkit.machines import GIB, H200, ORIN_DRIVER, ORIN_NANO, RTX_4090, computer, machine_of
from toolkit.build import PackSpec, build_jobs, ensure_pack, wanted_pack
from toolkit.settings import Settings
from toolkit.target import choose_target

KERNEL = '#include "step.cuh"\nextern "C" __global__ void bump(float* x) { x[threadIdx.x] += STEP; }\n'


@pytest.fixture
def sources(tmp_path, monkeypatch, empty_cache):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "cmake", root / "cmake")
    shutil.copy(ROOT / "CMakeLists.txt", root)
    (root / "kernels").mkdir()
    (root / "kernels/bump.cu").write_text(KERNEL)
    (root / "kernels/step.cuh").write_text("#define STEP 1\n")
    monkeypatch.setattr("toolkit.build.data_root", lambda: root)
    return root


def architectures(folder):
    return sorted(cubin_architecture(cubin) for cubin in Path(folder).glob("*/*.cubin"))


def test_orin_is_built_by_cuda_12_6_and_only_once(sources):
    built = Path(report("build", "--recipe", "orin")["path"])
    assert architectures(built) == [87]
    assert "release 12.6," in (built / "compute_87/bump.ptx").read_text()
    written = (built / "sm_87/bump.cubin").stat().st_mtime_ns
    assert report("build", "--recipe", "orin")["path"] == str(built)
    assert (built / "sm_87/bump.cubin").stat().st_mtime_ns == written

    (sources / "kernels/step.cuh").write_text("#define STEP 2\n")
    rebuilt = Path(report("build", "--recipe", "orin")["path"])
    assert (rebuilt / "sm_87/bump.cubin").read_bytes() != (built / "sm_87/bump.cubin").read_bytes()


def test_arch_wins_on_an_arm_host_without_nvcc(sources, pretend, tmp_path):
    pretend(ORIN_NANO | ORIN_DRIVER | {"answers/cpu.json": {"architecture": "aarch64"}})
    built = report("build", "--arch", "90a,8.9", "--compiler", "nvrtc", "--output", tmp_path / "out")
    assert (architectures(tmp_path / "out"), built["compiler"]) == ([89, 90], "NVRTC 12.6")
    report("build", "--output", tmp_path / "out")
    assert architectures(tmp_path / "out") == [87]


def test_a_machine_that_cannot_serve_builds_for_others(sources, pretend):
    pretend(computer("Tesla T4", (7, 5), 15360))
    assert architectures(report("build", "--arch", "87")["path"]) == [87]


def test_plain_cmake(sources):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for arguments in (["-B", "build"], ["--build", "build"]):
        subprocess.run([cmake, *arguments], cwd=sources, check=True)
    assert Pack.open(sources / "build/pack").source_hash == source_hash(sources / "kernels")
    assert b"Compiling" not in subprocess.check_output([cmake, "--build", "build"], cwd=sources)


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_pack(sources, empty_cache, tmp_path):
    (sources / "kernels/step.cuh").write_text("")
    assert '"STEP" is undefined' in refusal("build", "--recipe", "orin", "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists() and not list(empty_cache.glob("packs/*/*"))


def test_a_killed_build_leaves_no_pack(sources, empty_cache):
    code = "import sys, pathlib, toolkit.build as b; root = pathlib.Path(sys.argv.pop(1)); "
    code += "b.data_root = lambda: root; import toolkit.cli; toolkit.cli.main()"
    command = [sys.executable, "-c", code, sources, "build", "--recipe", "orin", "--arch", "80,86,87,89,90"]
    environment = os.environ | {"TMPDIR": str(sources)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True) as build:
        while "Compiling" not in (line := build.stderr.readline()):
            print(line, end="")
            assert line
        os.killpg(build.pid, signal.SIGKILL)
    assert not list(empty_cache.glob("packs/*/*"))
    assert architectures(report("build", "--recipe", "orin", "--arch", "80,86,87,89,90")["path"])[-1] == 90


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    assert "no part of a kernel pack" in refusal("build", "--recipe", "orin", "--output", tmp_path)
    assert (tmp_path / "thesis.txt").exists()


@pytest.mark.parametrize("flags", ["--recipe cpu", "--recipe orin --arch 72", "--recipe orin --cuda 11.4"])
def test_wrong_usage(flags):
    refusal("build", *flags.split(), status=2)


def test_serve_builds_a_missing_pack_and_replaces_a_damaged_one(sources, tree, caplog):
    target = choose_target(Settings(), machine_of(tree(ORIN_NANO | ORIN_DRIVER)))
    cubin = ensure_pack(target).folder / "sm_87/bump.cubin"
    cubin.write_bytes(b"")
    assert architectures(ensure_pack(target).folder) == [87] and "is damaged" in caplog.text


def test_a_cached_pack_with_more_architectures_serves(empty_cache, tree):
    folder = write_pack(PackSpec("13.0", ("87", "89")).folder, ("87", "89"), "13.0")
    assert ensure_pack(choose_target(Settings(), machine_of(tree(RTX_4090)))).folder == folder


@pytest.mark.parametrize(
    ("machine", "recipe", "expected"),
    [
        (H200, "orin", PackSpec("12.6", ("87",))),
        (H200, "gb200", PackSpec("13.0", ("90",))),
        (computer("NVIDIA GeForce RTX 5090", (12, 0), 32607), None, PackSpec("13.0", ("120",))),
        (computer("NVIDIA GeForce RTX 5090", (12, 0), 32607, cuda=(12, 9)), None, PackSpec("12.9", ("120",))),
        (ORIN_NANO | ORIN_DRIVER, "orin-jp7", PackSpec("12.6", ("87",))),
    ],
)
def test_the_wanted_pack_is_one_that_runs(tree, machine, recipe, expected):
    assert wanted_pack(choose_target(Settings(recipe=recipe), machine_of(tree(machine)))) == expected


def test_jobs_are_limited_by_memory():
    assert [build_jobs(6, gib * GIB) for gib in (0, 5, 60)] == [1, 3, 6]
