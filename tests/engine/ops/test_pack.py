import pytest

from engine.errors import OutpostError
from engine.ops.cuda.pack import Pack
from tests.toolkit.helpers import write_pack


@pytest.mark.parametrize(
    ("built", "gpu", "driver", "expected"),
    [
        ("87", (8, 7), (12, 2), "sm_87"),
        ("87", (9, 0), (13, 0), "compute_87"),
        ("87", (8, 9), (12, 6), "compute_87"),
        ("80", (8, 7), (12, 6), "compute_80"),
        ("80", (8, 7), (13, 2), "sm_80"),
        ("80 86", (8, 9), (12, 6), "sm_86"),
        ("100a", (10, 3), (13, 0), "compute_100"),
        ("100f", (10, 3), (13, 0), "sm_100f"),
        ("100", (11, 0), (13, 0), "compute_100"),
        ("87", (9, 0), (12, 4), None),
        ("90", (8, 7), (12, 6), None),
        ("87", (8, 7), (11, 4), None),
    ],
)
def test_picks_code_that_the_gpu_and_driver_can_run(tmp_path, built, gpu, driver, expected):
    pack = Pack.open(write_pack(tmp_path, built.split()))
    if expected is None:
        with pytest.raises(OutpostError, match=f"Fix: toolkit build --arch {gpu[0]}{gpu[1]}"):
            pack.select(gpu, driver)
    else:
        image = pack.select(gpu, driver)
        assert (image.files["op"].parent.name, image.is_ptx) == (expected, "compute" in expected)
        assert f"_{image.architecture}" in expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", "<html>", "is damaged"),
        ("manifest.json", "[]", "is damaged"),
        ("manifest.json", '{"format": 1}', "lacks 'files'"),
        ("manifest.json", '{"format": 2}', "has format 2"),
        ("sm_87/op.cubin", None, "op.cubin"),
        ("compute_87/op.ptx", "", "op.ptx does not match"),
    ],
)
def test_damage_is_named(tmp_path, name, content, cause):
    (write_pack(tmp_path) / name).unlink()
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(OutpostError, match=cause):
        Pack.open(tmp_path)
