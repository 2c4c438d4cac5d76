"""The Triton kernels against the reference ops, on awkward sizes. The interpreter and the GPU both run these."""

import pytest


class TritonCases:
    @pytest.mark.parametrize(
        ("sequences", "heads", "kv_heads", "head_dim", "window", "features"),
        [
            ([(1, 1)], 1, 1, 64, None, ""),
            ([(1, 713)], 7, 1, 80, None, "norm"),
            ([(1, 16), (1, 17), (1, 220)], 18, 1, 6, None, "padded"),  # a group of two tiles, and parts with no keys
            ([(1, 333), (1, 2)], 4, 2, 256, 101, "int8 norm"),
            ([(1, 70), (1, 5), (45, 210)], 6, 2, 128, 50, "norm padded"),
            ([(1, 40), (19, 100), (2, 2)], 5, 1, 96, None, "int8"),
            ([(1, 9), (70, 90)], 2, 1, 256, 30, "ahead"),
        ],
    )
    def test_attention(self, compare, sequences, heads, kv_heads, head_dim, window, features):
        compare.attention(sequences, heads, kv_heads, head_dim, window, features)

    @pytest.mark.parametrize(("lengths", "heads", "head_dim"), [([64, 1, 131], 2, 72), ([65, 3], 1, 256)])
    def test_varlen_attention(self, compare, lengths, heads, head_dim):
        compare.varlen_attention(lengths, heads, head_dim)
