import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.toolkit.helpers import refusal, report
from tests.toolkit.machines import ORIN_DRIVER, ORIN_NANO, RTX_4090, jetson, machine_of
from toolkit.host.software import TorchBuild
from toolkit.install import torch_problem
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
    constraints, torch, rest = report("setup", "--dry-run", "--force", "--with", "triton")["commands"]
    assert "'numpy<2'" in constraints and "--index-url https://pypi.jetson-ai-lab.io/jp6/cu126" in torch
    assert "--constraint" in rest and "triton" in rest.split() and "--index-url" not in rest
    assert "no extra 'flashinfer'" in refusal("setup", "--dry-run", "--with", "flashinfer", status=2)


def test_video_is_left_to_pip():
    assert "Fix: pip install av" in refusal("setup", "--recipe", "cpu", "--dry-run", "--with", "video", status=2)


def write_index(folder, cuda):
    """A package index with one stand-in for torch 2.8.0."""
    (folder / "torch").mkdir(parents=True)
    name, info = "torch-2.8.0-py3-none-any.whl", "torch-2.8.0.dist-info"
    (folder / "torch/index.html").write_text(f'<a href="{name}">{name}</a>')
    files = {
        "torch/__init__.py": "",
        "torch/version.py": f"__version__ = '2.8.0'\ncuda: str = {cuda!r}\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))
    return folder.as_uri()


def test_real_pip_replaces_a_torch_of_the_same_number_that_has_no_cuda(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    packages = next((tmp_path / "venv").glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (tmp_path / "mine.yaml").write_text("extends: orin\nconstraints: []")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def setup(*flags):
        command = [tmp_path / "venv/bin/python", "-m", "toolkit", "setup", "--recipe", tmp_path / "mine.yaml", *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    wrong = setup("--force", "--index-url", write_index(tmp_path / "wrong", None))
    assert wrong.returncode == 1 and "pip finished, but torch 2.8.0 was built without CUDA" in wrong.stderr
    right = setup("--index-url", write_index(tmp_path / "right", "12.6"))
    assert right.returncode == 0, right.stderr
    assert "'12.6'" in Path(packages, "torch/version.py").read_text()
    assert (tmp_path / "venv/outpost-constraints.txt").read_text() == "torch==2.8.0\n"
    assert "pip install" in right.stdout and "pip install" not in setup("--dry-run").stdout
