"""Which steps have graphs."""

import pytest

from engine.config import EngineConfig
from engine.memory.steps import graph_sizes


@pytest.mark.parametrize(
    ("settings", "longest"),
    [
        ({"chunked_prefill_size": 100}, 96),
        ({"chunked_prefill_size": 1024}, 256),
        ({"chunked_prefill_size": 2048}, 512),
        ({"chunked_prefill_size": 16384}, 2048),
    ],
    ids=str,
)
def test_the_longest_prefill_with_a_graph(settings, longest):
    sizes = graph_sizes(EngineConfig("", device="cuda", **settings))
    prefills = [*sizes.prefill, *sizes.long_prefill]
    assert prefills == sorted(prefills) and prefills[-1] == longest
