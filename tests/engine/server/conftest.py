import pytest

from tests.serving import running


@pytest.fixture(scope="session")
def shared_server(shared_chatter):
    with running(shared_chatter) as server:
        yield server


@pytest.fixture
def server(shared_server, chatter):
    return shared_server
