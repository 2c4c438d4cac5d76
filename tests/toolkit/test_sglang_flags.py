import json

import pytest
from typer.testing import CliRunner

from toolkit.cli.app import app

ALL_FLAGS = """
--host 127.0.0.1 --port 17777 --mem-fraction-static 0.5 --context-length 1024 --tp-size 1 --dp-size 1
--trust-remote-code --dtype float --quantization none --kv-cache-dtype auto --served-model-name mine --api-key sesame
--chat-template qwen2-vl --tool-call-parser qwen25 --reasoning-parser qwen3 --max-running-requests 4
--max-total-tokens 2048 --chunked-prefill-size 8192 --max-prefill-tokens 16384 --disable-radix-cache
--attention-backend torch_native --disable-cuda-graph --cuda-graph-max-bs 4 --enable-metrics
"""
OTHER_SPELLINGS = """
--tensor-parallel-size 1 --tp 1 --data-parallel-size 1 --disable-decode-cuda-graph --disable-prefill-cuda-graph
--cuda-graph-max-bs-decode 4 --mm-attention-backend auto --port 17777
"""


def rehearse(*flags):
    return CliRunner().invoke(app, ["serve", "--recipe", "cpu", "--dry-run", "--json", *flags])


@pytest.mark.parametrize(("model_flag", "flags"), [("--model-path", ALL_FLAGS), ("--model", OTHER_SPELLINGS)])
def test_sglangs_launch_lines_are_taken(chatter_folder, model_flag, flags):
    result = rehearse(model_flag, f"{chatter_folder}/", *flags.split())
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["plan"]["fits"], report["settings"]["port"], report["settings"]["tp_size"]) == (True, 17777, 1)
    assert "sesame" not in result.output


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("dp-size", "2"),
        ("kv-cache-dtype", "fp4_e2m1"),
        ("attention-backend", "fa3"),
        ("tool-call-parser", "pythonic"),
        ("lora-paths", "adapter"),
        ("api-key", ""),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(chatter_folder, flag, value):
    result = rehearse(chatter_folder, f"--{flag}", value)
    assert result.exit_code == 2
    assert flag in result.stderr.replace("_", "-")
