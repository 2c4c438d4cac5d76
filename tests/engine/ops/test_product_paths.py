"""The two ways around the 16-bit product kernel: int8 arithmetic, and cuBLAS."""

from dataclasses import replace

import pytest
import torch

from engine.config import EngineConfig
from engine.device.context import use_device
from engine.device.pytorch import TorchDevice
from engine.memory.backends import scratch
from engine.ops.cuda.backend import CudaOps
from engine.ops.cuda.kernels import LoadedPack
from engine.ops.interface import Linear
from engine.specs.model import read_spec
from tests.emulator import KERNELS, Emulator
from tests.engine.ops.comparison import REFERENCE, Comparison
from tests.engine.ops.kernel_cases import SCRATCH

WITH_INT8 = replace(SCRATCH, normed=200_000, rounded=180_000)
WITH_CUBLAS = replace(SCRATCH, wide=20_000, unpacked=10_000)


class Watched:
    """Notes the sources of what is launched. It claims one SM, which the smallest product fills."""

    sm_count, sm_shared = 1, 100 << 10

    def __init__(self, kernels):
        self.kernels, self.overlaps, self.sources = kernels, kernels.overlaps, set()

    def launch(self, source, *rest, **named):
        self.sources.add(source)
        self.kernels.launch(source, *rest, **named)


class PathCases:
    @pytest.mark.parametrize(
        ("dtype", "bits", "tokens", "rows", "columns", "group", "features"),
        [
            ("float16", 4, 121, 528, 576, 32, "norm gated bias"),
            ("float16", 8, 120, 513, 512, 128, "add bias order"),
            ("bfloat16", 4, 380, 512, 512, 16, "add strided"),  # more than its room
            ("bfloat16", 8, 128, 512, 640, 64, "gelu bias"),
        ],
    )
    def test_int8_arithmetic(self, build, dtype, bits, tokens, rows, columns, group, features):
        compare, sources = build(WITH_INT8, dtype)
        compare.linear(tokens, rows, columns, bits, group, f"int8 {features}")
        assert "product_int8" in sources and "product" not in sources

    def test_a_few_tokens_past_a_whole_run_keep_16_bits(self, build):
        compare, sources = build(WITH_INT8, "float16")
        layer, x = Linear(compare._matrix(2048, 512, 4)), compare._normal(128 + 9, 512)
        found, expected = compare._nans(2, len(x), 2048)
        compare.ops.linear(x, layer, found)
        REFERENCE.linear(x, layer, expected)
        errors = (found - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        assert sources == {"product_int8", "linear"} and errors[128:].max() < 0.002 < errors[:128].min()

    def test_int8_arithmetic_is_near_the_exact_result_and_hides_no_nan(self, build):
        compare, _ = build(WITH_INT8, "float16")
        layer, x = Linear(compare._matrix(512, 512, 4)), compare._normal(128, 512)
        x[5, 300] = torch.nan
        found, expected = compare._nans(2, 128, 512)
        compare.ops.linear(x, layer, found)
        REFERENCE.linear(x, layer, expected)
        assert torch.equal(found.isnan(), expected.isnan())
        assert 0.002 < (found - expected)[6:].float().norm() / expected[6:].float().norm() < 0.015

    @pytest.mark.parametrize(
        ("bits", "tokens", "features"),
        [(16, 40, "gelu bias"), (16, 40, "norm float"), (8, 131, "norm gated bias"), (4, 520, "add bias order")],
    )
    def test_cublas(self, build, bits, tokens, features):
        compare, sources = build(WITH_CUBLAS, "bfloat16")
        if compare.device == "cpu" and "float" in features:
            pytest.skip("torch widens a product's result only on a GPU")
        compare.linear(tokens, 208, 128, bits, features=features)
        assert ("product" in sources) != compare.ops._kernels.overlaps


def built(kernels, device, sizes, dtype):
    watched = Watched(kernels)
    ops = CudaOps(watched, sizes, dtype, TorchDevice(device))
    return Comparison(ops, getattr(torch, dtype), device), watched.sources


class TestEmulated(PathCases):
    @pytest.fixture
    def build(self, request):
        return lambda *settings: built(Emulator(request.config.cache.mkdir("emulator")), "cpu", *settings)


@pytest.mark.gpu
class TestOnGpu(PathCases):
    @pytest.fixture
    def build(self, gpu):
        with use_device(EngineConfig("", **gpu)) as device:
            yield lambda *settings: built(LoadedPack(gpu["kernel_pack"], device, gpu["sm_count"]), "cuda", *settings)


def test_scratch_holds_only_what_the_settings_use():
    spec = read_spec(KERNELS.parent / "benchmarks" / "shapes" / "qwen3-1.7b")

    def optional(**settings):
        return {"wide", "unpacked", "rounded"} & set(scratch(spec, EngineConfig("", **settings)).buffers("bfloat16"))

    assert optional(quantization="int4") == {"wide", "unpacked", "rounded"}
    assert optional(quantization="int4", runtime="driver") == {"rounded"}
    assert optional(quantization="int4", runtime="driver", disable_int8_arithmetic=True) == set()
    assert optional(runtime="driver") == set()


def test_a_model_whose_only_mlps_are_experts_has_cublas():
    spec = read_spec(KERNELS.parent / "benchmarks" / "shapes" / "qwen3-30b-a3b")
    assert "wide" in scratch(spec, EngineConfig("")).buffers("bfloat16")
