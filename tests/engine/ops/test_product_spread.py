"""Blocks of the product kernel that start early must not crowd some SMs."""

from types import SimpleNamespace

import pytest

from engine.ops.cuda.product import shared_to_spread

DRIVERS_BYTES = 1 << 10
"""Of shared memory, for each block."""


@pytest.mark.parametrize("sm_shared", [100 << 10, 164 << 10, 228 << 10])
@pytest.mark.parametrize(("blocks", "share"), [(1, 1), (132, 1), (133, 2), (344, 3), (528, 4)])
def test_an_sm_holds_its_share_of_the_blocks_and_no_more(blocks, share, sm_shared):
    shared = shared_to_spread(blocks, SimpleNamespace(sm_count=132, sm_shared=sm_shared))
    assert sm_shared // (shared + DRIVERS_BYTES) == share
