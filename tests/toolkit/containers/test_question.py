"""The question that a new bundle must answer, put to the real server with each kind of model."""

from contextlib import contextmanager

import httpx
import pytest

from engine.api import Engine, EngineConfig
from engine.errors import OutpostError
from tests.conftest import model_folder
from tests.serving import running
from tests.templates import serving_template
from tests.toolkit.containers import tiny
from tests.toolkit.helpers import COMMAND, server_process
from toolkit.containers import question

pytestmark = pytest.mark.slow

BUNDLE = "0123456789ab"


@contextmanager
def serving(*arguments):
    command = ["env", f"OUTPOST_BUNDLE={BUNDLE}", *COMMAND, "serve", *arguments, "--recipe", "cpu"]
    with server_process([*command, "--api-key", "hunter2", "--max-total-tokens", 2048]) as (_, url):
        yield url


def ask(url, key="hunter2", bundle=BUNDLE):
    question.require_answers("0.0.0.0", int(url.rpartition(":")[2]), key, bundle, 300)


@pytest.fixture
def asked(monkeypatch):
    """Each question's route, and what was sent."""
    sent, original = [], question._Server.ask

    def spy(self, method, path, **content):
        reply = original(self, method, path, **content)
        sent.append((path, str(content)))
        return reply

    monkeypatch.setattr(question._Server, "ask", spy)
    return sent


def test_each_model_is_asked_in_its_own_way_and_nan_is_no_answer(seeing_folder, model, tmp_path, asked):
    (plain := tiny.write_model(tmp_path / "plain")).joinpath("tokenizer_config.json").unlink()
    also = {
        "sees": seeing_folder,
        "plain": plain,
        "vectors": model_folder("sentence-transformers/all-MiniLM-L6-v2"),
        "ears": model_folder("openai/whisper-tiny"),
        "spoilt": tiny.write_model(tmp_path / "spoilt", changed=tiny.full_of_nan),
    }
    flags = [word for name, folder in also.items() for word in ("--also", f"{name}={folder}")]
    with serving(model, *flags, "--lora-paths", f"doors={tiny.write_adapter(tmp_path / 'adapter')}") as url:
        assert f'outpost_bundle_info{{id="{BUNDLE}"}} 1.0' in httpx.get(f"{url}/metrics").text
        with pytest.raises(OutpostError, match="gave 500: The model's output was not a number"):
            ask(url)
        routes = [path.removeprefix("/v1/") for path, _ in asked[1:]]
        chat = "chat/completions"
        assert routes == [chat, chat, chat, "completions", "embeddings", "audio/transcriptions"]
        assert "doors" in asked[2][1] and "image_url" in asked[3][1]
        with pytest.raises(OutpostError, match="gave 401"):
            ask(url, key="wrong")
        with pytest.raises(OutpostError, match="Another server answers"):
            ask(url, bundle="ba9876543210")


def test_a_server_with_no_tokenizer_is_asked_in_tokens(model, asked):
    with serving(model, "--skip-tokenizer-init") as url:
        ask(url)
    assert [path for path, _ in asked] == ["/server_info", "/generate"]


def test_a_picture_may_be_refused_for_its_size_but_not_by_the_template(seeing_folder, tmp_path, asked):
    with Engine(EngineConfig(seeing_folder, context_length=64)) as engine, running(engine) as server:
        ask(server.url, bundle=None)
    assert [path for path, content in asked if "image_url" not in content] == ["/server_info", "/v1/chat/completions"]
    with (
        Engine(EngineConfig(seeing_folder)) as engine,
        serving_template(engine, tmp_path, "{{ messages[0].role }}") as server,
        pytest.raises(OutpostError, match="0 of the placeholder"),
    ):
        ask(server.url, bundle=None)
