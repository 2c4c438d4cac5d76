"""A process that cannot import torch answers over HTTP, as transformers does."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from engine.api import Engine
from engine.config import EngineConfig
from engine.device import libcuda
from tests.conftest import SMOLLM, model_folder
from tests.vision import SMOLVLM, ask, data_url, encoded, picture, sign

SERVE = """
import json, logging, sys
sys.modules.update(dict.fromkeys(("torch", "transformers", "triton")))
from engine.api import Engine
from engine.config import EngineConfig
from engine.device import libcuda
from engine.server import ServerConfig, bind
from engine.server.run import Server

logging.basicConfig(level="INFO")
libcuda.LIBRARY, settings, config = sys.argv[1], json.loads(sys.argv[2]), ServerConfig(port=0)
with Engine(EngineConfig(**settings)) as engine, bind(config) as listener:
    Server(engine, config).serve_on(listener)
"""


@contextmanager
def served(library, settings):
    """Gives what `ask` needs of an engine."""
    command = [sys.executable, "-c", SERVE, str(library), json.dumps(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"http://\S+", log)):
                log += (line := process.stderr.readline())
                assert line, log

            def generate(text, sampling, **fields):
                body = {"text": text, "sampling_params": sampling} | fields
                return httpx.post(f"{url[0]}/generate", json=body, timeout=None).raise_for_status().json()

            yield SimpleNamespace(generate=generate)
        finally:
            process.terminate()


def test_a_vision_model_answers(tiny, emulated_gpu, emulated_driver):
    model, image = tiny("qwen3_vl"), picture(96, 64)
    text = f"Look: {model.image} What?"
    settings = emulated_gpu | {"model_path": model.folder, "dtype": "float16", "context_length": 64, "max_pixels": 8192}
    settings |= {"chunked_prefill_size": 32, "max_total_tokens": 64, "max_running_requests": 1}
    with served(emulated_driver[0], settings) as engine:
        result = ask(engine, text, [data_url(encoded(image))])
    model.assert_matches(result, model.inputs(text, [image]), tolerance=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "text", "signs", "word"),
    [
        (SMOLLM, "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n", [], "paris"),
        (
            SMOLVLM,
            "<|im_start|>User:<image>What does the sign say?<end_of_utterance>\nAssistant:",
            ["HARBOR"],
            "harbor",
        ),
    ],
    ids=["SmolLM2", "SmolVLM"],
)
def test_real_weights_answer_as_they_do_beside_torch(gpu, model, text, signs, word):
    """There, other tests compare them with transformers."""
    settings = gpu | {"runtime": "driver", "model_path": model_folder(model), "context_length": 2048}
    sampling = {"temperature": 0, "max_new_tokens": 12}
    fields = {"image_data": [data_url(sign(each)) for each in signs] or None, "return_logprob": True}
    with served(libcuda.LIBRARY, settings) as engine:
        alone = engine.generate(text, sampling, **fields)
    with Engine(EngineConfig(**settings)) as engine:
        beside = engine.generate(text, sampling, **fields)
    assert word in alone["text"].lower() and alone["output_ids"] == beside["output_ids"]
    found, expected = (
        [logprob for logprob, *_ in each["meta_info"]["output_token_logprobs"]] for each in (alone, beside)
    )
    assert found == pytest.approx(expected, abs=1e-5)
