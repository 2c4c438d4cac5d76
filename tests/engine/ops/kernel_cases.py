"""Every kernel against its reference, on awkward sizes. The emulator and the GPU both run these."""

import pytest
import torch

from engine.memory.backends import ATTENTION_PARTS, Scratch
from engine.scheduling.request import SamplingParams

# Small enough that large products are cut into blocks of tokens.
SCRATCH = Scratch(
    normed=120_000,
    partials=200_000,
    attention=ATTENTION_PARTS * 16 * 260,
    logit_rows=64,
    choices=1000,
    expert_results=2_000_000,
)


class KernelCases:
    @pytest.mark.parametrize("bits", [16, 8, 4])
    def test_embed(self, compare, bits):
        compare.embed(9, 101, 576, bits)
        compare.embed(2, 20, 2112, bits)

    def test_rotary(self, compare):
        compare.rotary(3, 64)
        compare.rotary(7, 128)

    @pytest.mark.parametrize("bits", [16, 8, 4])
    @pytest.mark.parametrize(
        ("tokens", "rows", "columns", "group", "features"),
        [
            (1, 16, 64, 64, ""),
            (1, 80, 896, 128, "norm bias"),
            (1, 32, 11008, 128, "add"),
            (3, 880, 576, 32, "norm gated bias"),
            (2, 1001, 192, 16, "norm float"),
            (8, 48, 11008, 32, "add bias"),  # the input comes in slabs
            (7, 304, 7168, 64, "norm"),  # and is too wide to norm in place
            (13, 66, 1536, 32, "norm gated order"),
            (29, 130, 576, 64, "add order"),
            (5, 33, 128, 32, "add bias"),
            (61, 96, 128, 16, "norm gated gelu_pytorch_tanh"),  # the product kernel from here on
            (40, 50, 1088, 64, "add bias strided"),  # blocks share the columns
            (35, 77, 128, 32, "norm float"),
            (70, 776, 128, 128, "float bias"),
            (3, 1001, 128, 64, "norm float add"),
            (70, 776, 128, 64, "float add"),
            (20, 77, 1024, 64, "float add"),
            (131, 528, 320, 32, "norm gated bias strided"),
            (260, 496, 128, 16, "add bias"),
            (100, 200, 640, 128, "add bias order"),
            (97, 18, 64, 32, "norm bias"),
        ],
    )
    def test_linear(self, compare, bits, tokens, rows, columns, group, features):
        compare.linear(tokens, rows, columns, bits, group, features)

    @pytest.mark.parametrize(
        "case",
        [
            (16, [1], (272,), 1120, 16),
            (4, [1], (272,), 2368, 16),
            (4, [1, 2] * 4, (32,), 6144, 16),
            (16, [0, 2, 1, 0, 3, 3, 1, 2, 0, 0, 2], (128, 48, 48), 160, 32),
            (8, [0, 2, 1, 0, 3, 3, 1, 2], (1280, 48, 48), 192, 32),
            (16, [2, 0, 1], (144, 144), 96, 16, "silu"),
            (4, [2, 0, 1], (1200, 1200), 128, 16, "silu"),
            (16, [0, 0], (48, 48), 64, 16, "silu"),
            (4, [0] * 8 + [1], (80, 80), 64, 48, "gelu_pytorch_tanh"),
            (16, [1, 1], (32, 16, 16, 64), 64, 64),
            (16, [1, 1], (32, 16, 16, 64), 512, 512),
        ],
    )
    def test_adapted_linear(self, compare, case):
        compare.adapted_linear(*case)

    def test_add_norm(self, compare):
        compare.add_norm(3, 2568)

    @pytest.mark.parametrize("bits", [16, 8, 4])
    def test_experts(self, compare, bits):
        compare.experts(1, 5, 3, 576, 64, bits, shared=True)
        compare.experts(19, 70, 4, 64, 64, bits)
        compare.experts(45, 6, 2, 128, 192, bits, shared=True)
        compare.experts(150, 3, 2, 64, 128, bits)
        compare.experts(2, 131, 32, 64, 64, bits)

    def test_linear_of_a_width_that_is_no_multiple_of_64(self, compare):
        compare.linear(2, 48, 200, features="norm gated")
        compare.linear(70, 41, 8, features="bias")

    @pytest.mark.parametrize("activation", ["none", "silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"])
    @pytest.mark.parametrize("tokens", [3, 40])
    def test_activations(self, compare, tokens, activation):
        for features in ("gated", "bias strided", "add"):
            compare.linear(tokens, 48, 64, features=f"{activation} {features}")

    @pytest.mark.parametrize("head_dim", [64, 128, 256])
    @pytest.mark.parametrize(
        ("sequences", "heads", "kv_heads", "window", "features"),
        [
            ([(1, 1)], 1, 1, None, ""),
            ([(1, 1313)], 7, 1, None, "norm"),
            ([(1, 16), (1, 17), (1, 520)], 16, 1, None, "padded"),
            ([(1, 700), (1, 30)], 6, 2, 301, ""),
            ([(1, 333), (1, 2)], 4, 2, None, "int8 norm"),
            ([(2, 2)], 1, 1, None, ""),
            ([(131, 131), (5, 200)], 3, 1, None, "norm padded"),
            ([(1, 90), (1, 5), (45, 210)], 4, 2, 50, "norm"),
            ([(1, 40), (19, 100)], 2, 2, None, "int8"),
            ([(230, 230)], 14, 2, 100, ""),
            ([(1, 9), (150, 170)], 2, 1, 60, "ahead"),
        ],
    )
    def test_attention(self, compare, head_dim, sequences, heads, kv_heads, window, features):
        compare.attention(sequences, heads, kv_heads, head_dim, window, features)

    @pytest.mark.parametrize("head_dim", [64, 72, 80, 128])
    def test_varlen_attention(self, compare, head_dim):
        compare.varlen_attention([64, 1, 48, 17], 2, head_dim)
        compare.varlen_attention([201, 65, 3], 3, head_dim)

    @pytest.mark.parametrize("vocabulary", [50, 9001])
    def test_sample(self, compare, vocabulary):
        settings = [
            {"temperature": 0},
            {"temperature": 0, "repetition_penalty": 1.8},
            {"temperature": 0, "frequency_penalty": 0.9, "presence_penalty": -0.4},
            {"temperature": 1e-5},
            {"temperature": 1.3},
            {"temperature": 3, "top_k": 1},
            {"temperature": 2, "top_k": 7},
            {"top_k": 10**12},
            {"temperature": 1.5, "top_p": 0.4},
            {"top_p": 1e-9},
            {"temperature": 2, "min_p": 0.3},
            {"temperature": 4, "top_k": 40, "top_p": 0.3, "min_p": 0.01, "repetition_penalty": 0.7},
        ]
        compare.sample([SamplingParams(**each) for each in settings] * 2, vocabulary)

    def test_sample_from_masked_and_broken_logits(self, compare):
        logits = torch.zeros(5, 9001)
        logits[0, 8500], logits[1, 3], logits[2], logits[3, :8999] = torch.nan, torch.inf, -torch.inf, -torch.inf
        for params in (SamplingParams(temperature=0), SamplingParams(top_p=0.9, top_k=5)):
            tokens = compare.sample([params] * 5, 9001, logits)
            assert tokens[:3] == [-1] * 3 and tokens[3] >= 8999 and tokens[4] >= 0
