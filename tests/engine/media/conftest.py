import functools

import pytest

from tests.vision import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's checkpoint."""
    return functools.cache(lambda family: Tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def qwen(tiny):
    return tiny("qwen2_5_vl")
