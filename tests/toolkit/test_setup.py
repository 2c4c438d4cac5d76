import ctypes
import os
import shutil
import site
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import tomli
from packaging.requirements import Requirement

from tests.toolkit.helpers import ROOT, refusal, report
from tests.toolkit.machines import JETPACK_6_0, ORIN_DRIVER, ORIN_NANO, RTX_4090, jetson, machine_of
from toolkit.host.software import TorchBuild
from toolkit.install import import_problem, torch_problem
from toolkit.settings import Settings
from toolkit.target import choose_target

THOR = jetson("NVIDIA Jetson AGX Thor Developer Kit", "p3834-0008", "38.4.0", 125772, "tegra264")


@pytest.mark.parametrize(
    ("machine", "torch", "cause"),
    [
        (ORIN_NANO | ORIN_DRIVER, None, "not installed"),
        (ORIN_NANO | ORIN_DRIVER, TorchBuild("2.10.0+cpu", None), "without CUDA"),
        (ORIN_NANO | ORIN_DRIVER, TorchBuild("2.11.0+cu130", "13.0"), "built for CUDA 13.0"),
        (ORIN_NANO | ORIN_DRIVER, TorchBuild("2.5.0a0+872d972e41.nv24.08", "12.6"), "older than 2.8"),
        (ORIN_NANO | ORIN_DRIVER, TorchBuild("2.8.0a0+5228986c39.nv25.06", "12.9"), None),
        (THOR, TorchBuild("2.9.1+cu128", "12.8"), "built for CUDA 12.8"),
        (RTX_4090, TorchBuild("2.9.1+cu128", "12.8"), None),
        ({}, TorchBuild("2.14.1", "13.0"), None),
    ],
)
def test_judges_a_torch(tree, machine, torch, cause):
    problem = torch_problem(choose_target(Settings(), machine_of(tree(machine))), torch)
    assert problem is None if cause is None else cause in problem.cause and problem.fix == "toolkit setup"


def test_shows_the_recipes_commands(pretend):
    pretend(ORIN_NANO | ORIN_DRIVER)
    constraints, torch, rest, libraries = report("setup", "--dry-run", "--force", "--with", "triton")["commands"]
    assert "'numpy<2'" in constraints and "--index-url https://pypi.jetson-ai-lab.io/jp6/cu126" in torch
    assert "--constraint" in rest and "triton" in rest.split() and "--index-url" not in rest
    assert "--no-deps 'nvidia-cudss-cu12" in libraries
    assert "no extra 'flashinfer'" in refusal("setup", "--dry-run", "--with", "flashinfer", status=2)


@pytest.mark.parametrize(("numpy", "named"), [("2.3.0", True), ("1.26.4", True), ("1.27.0", False)])
def test_what_is_built_on_numpy_is_resolved_again_if_need_be(pretend, monkeypatch, numpy, named):
    pretend(ORIN_NANO | ORIN_DRIVER)
    needs = {"outpost-toolkit": ["ml_dtypes", "rich"], "ml_dtypes": ["numpy>=1.27"], "rich": ["numpy; extra == 'x'"]}
    monkeypatch.setattr("toolkit.install.requires", needs.get)
    monkeypatch.setattr("toolkit.install.installed_version", lambda name: numpy if name == "numpy" else "99")
    words = " ".join(report("setup", "--dry-run", "--force")["commands"]).split()
    assert ("ml_dtypes" in words) == named and "rich" not in words


def test_video_is_left_to_pip():
    assert "Fix: pip install av" in refusal("setup", "--recipe", "cpu", "--dry-run", "--with", "video", status=2)


def test_jetpack_6_0_is_told_which_jetpack_torch_needs(pretend):
    pretend(JETPACK_6_0)
    assert "6.1 or later" in refusal("setup", "--force", "--dry-run")
    assert "6.1 or later" in torch_problem(choose_target(Settings()), None).fix


def test_pip_installs_neither_torch_nor_transformers_on_a_jetson():
    dependencies = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

    def installed(kernel):
        wanted = map(Requirement, dependencies)
        return {each.name for each in wanted if not each.marker or each.marker.evaluate({"platform_release": kernel})}

    assert installed("6.8.0-45-generic") - installed("5.15.148-tegra") == {"torch", "transformers"}


def write_wheel(folder, name, version, files):
    """Into a package index."""
    (folder := folder / name.replace("_", "-")).mkdir(parents=True)
    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    (folder / "index.html").write_text(f'<a href="{file}">{file}</a>')
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(folder / file, "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))


def write_index(folder, cuda, files=None):
    """A package index with one stand-in for torch 2.8.0."""
    own = {"torch/__init__.py": "", "torch/version.py": f"__version__ = '2.8.0'\ncuda: str = {cuda!r}\n"}
    write_wheel(folder, "torch", "2.8.0", own | (files or {}))
    return folder.as_uri()


@pytest.fixture
def setup(tmp_path):
    """Runs the command in an environment of its own, whose usual index is the folder `pypi`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    packages = next((tmp_path / "venv").glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment |= {"PIP_INDEX_URL": (tmp_path / "pypi").as_uri()}

    def run(recipe, *flags):
        (tmp_path / "mine.yaml").write_text(f"extends: orin\nconstraints: []\n{recipe}")
        command = [tmp_path / "venv/bin/python", "-m", "toolkit", "setup", "--recipe", tmp_path / "mine.yaml", *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    return run


@pytest.mark.slow
def test_real_pip_replaces_a_torch_of_the_same_number_that_has_no_cuda(tmp_path, setup):
    recipe = "container: {libraries: []}"
    wrong = setup(recipe, "--force", "--index-url", write_index(tmp_path / "wrong", None))
    assert wrong.returncode == 1 and "pip finished, but torch 2.8.0 was built without CUDA" in wrong.stderr
    right = setup(recipe, "--index-url", write_index(tmp_path / "right", "12.6"))
    assert right.returncode == 0, right.stderr
    assert "'12.6'" in next(tmp_path.glob("venv/lib/*/site-packages/torch/version.py")).read_text()
    assert (tmp_path / "venv/outpost-constraints.txt").read_text() == "torch==2.8.0\n"
    assert "pip install" in right.stdout and "pip install" not in setup(recipe, "--dry-run").stdout


def shared_library(folder, name, *needed):
    """An empty one, which looks for those that it needs beside itself, as torch's do."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    flags = ["-shared", f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed", *(f"-l:{each}" for each in needed)]
    subprocess.run(["cc", "-xc", os.devnull, "-o", folder / name, "-L", folder, *flags], check=True)
    return (folder / name).read_bytes()


@pytest.mark.slow
def test_cudss_is_installed_without_root_and_nothing_is_ready_before_torch_imports(tmp_path, setup):
    cudss = shared_library(tmp_path, "libcudss.so.0")
    files = {
        "torch/__init__.py": "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libtorch_python.so')",
        "torch/lib/libtorch_python.so": shared_library(tmp_path, "libtorch_python.so", "libcudss.so.0"),
    }
    without = "container: {libraries: []}"
    for flags in (["--index-url", write_index(tmp_path / "vendor", "12.6", files)], []):
        failed = setup(without, *flags)
        assert failed.returncode == 1 and "libcudss.so.0" in failed.stderr and "Ready" not in failed.stdout
    write_wheel(tmp_path / "pypi", "nvidia_cudss_cu12", "0.7.1", {"nvidia/cu12/lib/libcudss.so.0": cudss})
    mended = setup("")
    assert mended.returncode == 0 and "Ready" in mended.stdout, mended.stderr


def test_every_library_that_jetpack_lacks_is_named_with_its_package(tmp_path, tree, monkeypatch):
    lacking = ("libopenblas.so.77", "libcupti.so.77", "libcudss.so.77")  # Numbers that no system has.
    for name in lacking:
        shared_library(tmp_path, name)
    (folder := tmp_path / "torch/lib").mkdir(parents=True)
    (folder / "libtorch_python.so").write_bytes(shared_library(tmp_path, "libtorch_python.so", *lacking))
    monkeypatch.setattr("toolkit.torch_libraries._library_folder", lambda: folder)
    with pytest.raises(OSError) as raised:
        ctypes.CDLL(str(folder / "libtorch_python.so"))
    problem = import_problem(choose_target(Settings(), machine_of(tree(ORIN_NANO))), str(raised.value))
    assert all(name in problem.cause for name in lacking)
    assert problem.fix == "sudo apt-get install libopenblas0 cuda-cupti-12-6 && toolkit setup"


def test_pip_is_installed_where_python_has_none_and_only_if_it_is_the_right_file(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    command = [tmp_path / "venv/bin/python", ROOT / "scripts/install_pip.py"]
    write_wheel(tmp_path / "pypi", "pip", "25.2", {})
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        mirror = {"PIP_INDEX_URL": f"http://127.0.0.1:{index.server_port}/pypi"}
        refused = subprocess.run(command, env=os.environ | mirror, capture_output=True, text=True)
        index.shutdown()
    assert refused.returncode == 1 and "checksum" in refused.stderr
    subprocess.run(command, check=True)
    assert subprocess.check_output([tmp_path / "venv/bin/pip", "--version"], text=True).startswith("pip 25.2")
