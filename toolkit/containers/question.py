"""Asks a server something that only a working model can answer: each model, in the way of its kind."""

import base64
import io
import math
import struct
import time
import wave
from collections.abc import Callable
from typing import Any

from engine.errors import TOO_LONG, OutpostError, RequestError
from toolkit.client import error_message
from toolkit.containers.health import reachable

QUESTION = "What colour is the sky?"
BUSY = (429, 503)
TOO_LARGE = 413
SAMPLE_RATE = 16000
SEE_THE_LOG = "The server's last lines give the cause."


def require_answers(host: str, port: int, api_key: str | None, bundle_id: str, seconds: float) -> None:
    """What a reply says is not judged. The server itself fails one whose logits are NaN."""
    server = _Server(host, port, api_key, time.monotonic() + seconds)
    try:
        info = server.ask("GET", "/server_info")
        if info.get("bundle", bundle_id) != bundle_id:
            raise OutpostError(f"Another server answers at {server.url}.", "Stop it, or choose another --port.")
        # The server in an earlier release's image has one model, and does not list it.
        for model in info.get("models") or [{"name": info["served_model_name"], "task": "generation"}]:
            if info.get("skip_tokenizer_init"):
                _ask_in_tokens(server, model)
            else:
                _QUESTIONS[model["task"]](server, model)
    except RequestError as error:
        raise OutpostError(f"A question to {error.cause}", SEE_THE_LOG) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OutpostError(f"The server's reply is no answer: {error!r}", SEE_THE_LOG) from error


class _Server:
    def __init__(self, host: str, port: int, api_key: str | None, deadline: float) -> None:
        host = reachable(host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._deadline = deadline

    def ask(self, method: str, path: str, **content: Any) -> Any:
        """A robot's own programs may fill the queue as soon as the port opens, so a busy server is asked again."""
        import requests

        with requests.Session() as session:
            session.trust_env = False  # No proxy stands between us and this machine.
            while (seconds := self._deadline - time.monotonic()) > 0:
                try:
                    reply = session.request(method, self.url + path, headers=self._headers, timeout=seconds, **content)
                except requests.Timeout:
                    break
                except requests.RequestException as error:
                    raise OutpostError(f"The server hung up on a question to {path}.", SEE_THE_LOG) from error
                if reply.ok:
                    return reply.json()
                if reply.status_code not in BUSY:
                    cause = f"{path} gave {reply.status_code}: {error_message(reply.content)}"
                    raise RequestError(cause, status=reply.status_code)
                time.sleep(0.5)
        raise OutpostError(f"The server gave no answer at {path} in time.", SEE_THE_LOG)


def _ask_for_words(server: _Server, model: dict[str, Any]) -> None:
    def ask(route: str, **content: Any) -> None:
        reply = server.ask("POST", route, json={"model": model["name"], "max_tokens": 4, "temperature": 0, **content})
        _require(model, reply["usage"]["completion_tokens"] > 0)

    def chat(*pictures: dict[str, Any]) -> None:
        message = {"role": "user", "content": [*pictures, {"type": "text", "text": QUESTION}]}
        ask("/v1/chat/completions", messages=[message])

    if not model.get("chats"):
        ask("/v1/completions", prompt=QUESTION)
    elif not model["sees"]:
        chat()
    else:
        try:
            chat({"type": "image_url", "image_url": {"url": _picture()}})
        except RequestError as error:
            if error.status != TOO_LARGE and TOO_LONG not in error.cause:  # Those come of limits that were chosen.
                raise
            chat()


def _ask_in_tokens(server: _Server, model: dict[str, Any]) -> None:
    if model["task"] == "embedding":
        _ask_for_a_vector(server, model, [0, 1])
    elif model["task"] == "generation":
        body = {"input_ids": [0, 1], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
        _require(model, server.ask("POST", "/generate", json=body)["meta_info"]["completion_tokens"] > 0)


def _ask_for_a_vector(server: _Server, model: dict[str, Any], text: str | list[int] = QUESTION) -> None:
    vector = server.ask("POST", "/v1/embeddings", json={"model": model["name"], "input": text})["data"][0]["embedding"]
    _require(model, any(vector) and all(map(math.isfinite, vector)))


def _ask_for_a_transcript(server: _Server, model: dict[str, Any]) -> None:
    form = {"data": {"model": model["name"]}, "files": {"file": ("tone.wav", _tone())}}
    _require(model, isinstance(server.ask("POST", "/v1/audio/transcriptions", **form)["text"], str))


_QUESTIONS: dict[str, Callable[[_Server, dict[str, Any]], None]] = {
    "generation": _ask_for_words,
    "embedding": _ask_for_a_vector,
    "transcription": _ask_for_a_transcript,
}


def _require(model: dict[str, Any], answered: bool) -> None:
    if not answered:
        cause = f"The reply of {model['name']} is empty, or holds NaN."
        raise OutpostError(cause, "Check its weights, --dtype and --quantization.")


def _picture() -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (224, 224), "skyblue").save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _tone() -> bytes:
    """A second of 440 Hz."""
    samples = (round(8000 * math.sin(2 * math.pi * 440 * index / SAMPLE_RATE)) for index in range(SAMPLE_RATE))
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setnchannels(1)
        recording.setsampwidth(2)
        recording.setframerate(SAMPLE_RATE)
        recording.writeframes(struct.pack(f"<{SAMPLE_RATE}h", *samples))
    return file.getvalue()
