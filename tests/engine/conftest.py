import pytest

from tests.serving import start_chatter, wait_until_idle, write_chatter


@pytest.fixture(scope="session")
def chatter_folder(smollm, tmp_path_factory):
    return write_chatter(tmp_path_factory.mktemp("chatter"), smollm)


@pytest.fixture(scope="session")
def shared_chatter(chatter_folder):
    with start_chatter(chatter_folder) as engine:
        yield engine


@pytest.fixture
def chatter(shared_chatter):
    """Whatever a test did, the engine must end up holding nothing."""
    yield shared_chatter
    wait_until_idle(shared_chatter)
