"""From a machine's files and its driver's answers to a recipe, or to a refusal."""

import pytest

from tests.toolkit.helpers import report
from tests.toolkit.machines import (
    AGX,
    GIB,
    H200,
    MIB,
    NANO,
    NX,
    ORIN_DRIVER,
    ORIN_NANO,
    RTX_4090,
    computer,
    driver,
    jetson,
    meminfo,
    release,
)

THOR = "NVIDIA Jetson AGX Thor Developer Kit"
SOC = {"sys/devices/soc0/family": "Tegra\n", "sys/devices/soc0/soc_id": "35\n"}
EMPTY_RELEASE = {"etc/nv_tegra_release": ""} | meminfo(7620)
SMI_ONLY = {"answers/nvidia-smi.json": {"output": "Orin (nvgpu), [N/A], [N/A], 540.4.0\n"}}
DPKG = (
    "Package: nvidia-l4t-core\nStatus: install ok installed\nVersion: 36.4.7-20250918154033\n\nPackage: z\nVersion: 1\n"
)
BOOT = "TNSPEC 3767-300-0000-H.2-1-0-recomputer-orin-j401-\nTEGRA_CHIPID 0x23\n"

JETSONS = {
    "nano": (ORIN_NANO, "orin", "orin-nano-8gb", "6.2"),
    "nano 4gb": (jetson(NANO, "p3767-0004", "36.3.0", 3600), "orin", "orin-nano-4gb", "6.0"),
    "nano on 7": (jetson(NANO, "p3767-0005", "39.2.1", 7486), "orin-jp7", "orin-nano-8gb", "7.2.1"),
    "nx": (jetson(NX, "p3767-0001", "36.4.4", 7620), "orin", "orin-nx-8gb", "6.2.1"),
    "nx on 7": (jetson(NX, "p3767-0000", "39.2.0", 15388), "orin-jp7", "orin-nx-16gb", "7.2"),
    "agx": (jetson(AGX, "p3701-0005", "36.5.0", 62840), "orin", "agx-orin-64gb", "6.2.2"),
    "early agx kit": (jetson(AGX, "p3701-0000", "36.4.0", 30623), "orin", "agx-orin-32gb", "6.1"),
    "agx on 7": (jetson(AGX, "p3701-0005", "39.2.0", 62840), "orin-jp7", "agx-orin-64gb", "7.2"),
    "thor": (jetson(THOR, "p3834-0008", "38.4.0", 125772, "tegra264"), "thor", "thor-t5000", "7.1"),
    "carrier": (jetson("RM-01", "p3834-0008", "39.2.0", 125492, "tegra264", "rm01,rm01"), "thor", "thor-t5000", "7.2"),
    "boot control": (
        {"etc/nv_boot_control.conf": BOOT} | release("36.4.3") | meminfo(15657),
        *("orin", "orin-nx-16gb", "6.2"),
    ),
    "container": (release("36.4.3") | SOC | meminfo(62840), "orin", "agx-orin-64gb", "6.2"),
    "container, smi": (release("36.4.3") | SMI_ONLY | meminfo(7620), "orin", "orin-nano-8gb", "6.2"),
    "container, dpkg": (EMPTY_RELEASE | SOC | {"var/lib/dpkg/status": DPKG}, "orin", "orin-nano-8gb", "6.2.1"),
    "container, driver": (EMPTY_RELEASE | ORIN_DRIVER, "orin", "orin-nano-8gb", "6"),
    "container, kernel": (
        EMPTY_RELEASE | SOC | {"proc/sys/kernel/osrelease": "6.8.12-1021-tegra\n"},
        *("orin-jp7", "orin-nano-8gb", "7"),
    ),
    "new point release": (jetson(NANO, "p3767-0005", "36.9.1", 7620), "orin", "orin-nano-8gb", "6"),
}


@pytest.mark.parametrize("name", JETSONS)
def test_jetsons(tree, name):
    files, *expected = JETSONS[name]
    found = report("env", "--sysroot", tree(files))
    assert [found["recipe"], found["board"], found["jetpack"]] == expected
    assert found["gpus"][0]["compute_capability"] == ("11.0" if expected[0] == "thor" else "8.7")
    assert found["memory"]["unified"]
    assert found["memory"]["total_bytes"] - found["memory"]["available_bytes"] == 1400 * MIB
    guessed = any("guess" in problem["message"] for problem in found["problems"])
    assert guessed == found["jetpack_guessed"] == ("." not in expected[2])


@pytest.mark.parametrize(
    ("files", "recipe", "board", "unified"),
    [
        (RTX_4090, "x86-sm89", "rtx-4090", False),
        (computer("NVIDIA GeForce RTX 4090", (8, 9), 24563, cpu="aarch64"), "x86-sm89", "rtx-4090", False),
        (computer("NVIDIA L40S", (8, 9), 46068), "x86-sm89", "l40s", False),
        (H200, "h100", "h200", False),
        (computer("NVIDIA GH200 480GB", (9, 0), 97280, cpu="aarch64"), "h100", "gh200", False),
        (computer("NVIDIA GB200", (10, 0), 189000, cpu="aarch64"), "gb200", "gb200", False),
        (computer("NVIDIA A100-SXM4-40GB", (8, 0), 40960), "cuda", None, False),
        (driver("NVIDIA GB10", (12, 1), (13, 0), 122570, integrated=True) | meminfo(122570), "cuda", None, True),
        (meminfo(16000), "cpu", None, False),
        ({}, "cpu", None, False),
    ],
)
def test_recognition_goes_by_gpu(tree, files, recipe, board, unified):
    found = report("env", "--sysroot", tree(files))
    assert (found["recipe"], found["board"], found["memory"]["unified"]) == (recipe, board, unified)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (jetson(AGX, "p3701-0000", "35.4.1", 30623), "JetPack 5.1.2 (L4T 35.4.1) is not supported"),
        (release("35.9.0") | meminfo(7000), "JetPack 5 (L4T 35.9.0) is not supported"),
        (jetson("NVIDIA Jetson Xavier NX", "p3668-0001", "35.5.0", 7000, "tegra194"), "Xavier on JetPack 5.1.3"),
        (jetson("NVIDIA Jetson Nano", "p3448-0000", "32.7.4", 3900, "tegra210"), "JetPack 4 (L4T 32.7.4)"),
        (computer("Tesla T4", (7, 5), 15360), "Tesla T4 is not supported"),
        (EMPTY_RELEASE | SOC, "L4T release"),
        (EMPTY_RELEASE, "chip"),
        ({"answers/driver.json": {"error": "driver mismatch (CUDA error 803)"}}, "CUDA error 803"),
    ],
)
def test_refusals(tree, files, words):
    found = report("env", "--sysroot", tree(files))
    first = found["problems"][0]
    assert found["recipe"] is None and first["severity"] == "error"
    assert words in first["message"] and first["fix"]


def test_a_gpu_without_a_driver_is_pointed_out(tree):
    device = "sys/bus/pci/devices/0000:01:00.0"
    found = report("env", "--sysroot", tree({f"{device}/vendor": "0x10de\n", f"{device}/class": "0x030000\n"}))
    assert found["recipe"] == "cpu"
    assert any("A GPU is plugged in" in problem["message"] for problem in found["problems"])


def test_an_older_driver_gets_an_older_cuda(pretend):
    pretend(computer("NVIDIA GeForce RTX 4090", (8, 9), 24563, cuda=(12, 4)))
    assert "--arch 89 --cuda 12.6" in report("serve", "--dry-run")["kernel_pack"]
    assert "+cu126" in report("setup", "--dry-run", "--force")["commands"][1]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/robot.slice/llm.service\n",
            "sys/fs/cgroup/robot.slice/llm.service/memory.max": "max\n",
            "sys/fs/cgroup/robot.slice/memory.max": f"{4 * GIB}\n",
            "sys/fs/cgroup/robot.slice/memory.current": f"{3 * GIB}\n",
            "sys/fs/cgroup/robot.slice/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/outside-this-mount\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GIB}\n",
            "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}\n",
        },
    ],
)
def test_a_cgroup_limits_what_is_available(tree, files):
    memory = report("env", "--sysroot", tree(ORIN_NANO | files))["memory"]
    assert (memory["available_bytes"], memory["cgroup_limit_bytes"]) == (3 * GIB, 4 * GIB)
