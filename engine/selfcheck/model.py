"""Asks a small vision-language model, with seeded weights, about a picture."""

import io
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from engine.api import Engine
from engine.config import EngineConfig
from engine.selfcheck.trial import Array, normal
from engine.specs import files

VOCABULARY, WIDTH, HEAD_DIM, DEPTH = 256, 128, 64, 2
TOWER_WIDTH, PATCH, MERGED_PATCHES = 64, 14, 4
PICTURE_TOKEN = 7
PICTURE_SIZE = (112, 84)
"""Whole tokens, so that it is not resized."""
QUESTION = list(range(20, 50))
NEW_TOKENS = 6

CONFIG = {
    "model_type": "qwen2_5_vl",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": WIDTH // HEAD_DIM,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "rope_scaling": {"mrope_section": [8, 12, 12]},
    "tie_word_embeddings": False,
    "image_token_id": PICTURE_TOKEN,
    "vision_config": {
        "depth": DEPTH,
        "hidden_size": TOWER_WIDTH,
        "intermediate_size": TOWER_WIDTH,
        "out_hidden_size": WIDTH,
        "num_heads": 1,
        "window_size": 4 * PATCH,
        "fullatt_block_indexes": [1],
    },
}
SIZES: dict[str, Any] = {
    "context_length": 64,
    "max_total_tokens": 64,
    "chunked_prefill_size": 64,
    "max_pixels": 1 << 14,
}


class Answer(NamedTuple):
    """Log-probabilities."""

    question: Array
    decoded: Array
    """Of the reply's tokens, as each was drawn."""
    scored: Array
    """Of the same tokens, when they came back as part of a prompt."""


def ask_small_model(config: EngineConfig) -> Answer:
    """Only the config's device and back ends are used."""
    pixels = np.random.RandomState(0).randint(256, size=(*PICTURE_SIZE[::-1], 3)).astype(np.uint8)
    Image.fromarray(pixels).save(picture := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files.CONFIG).write_text(json.dumps(CONFIG))
        save_file(_weights(), Path(folder, files.WEIGHTS))
        config = replace(config, model_path=folder, load_format="auto", skip_tokenizer_init=True, quantization="none")
        with Engine(replace(config, max_running_requests=1, **SIZES)) as engine:
            prompt = [3, PICTURE_TOKEN, *QUESTION]
            request: dict[str, Any] = {"image_data": picture.getvalue(), "return_logprob": True}
            drawing = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "logit_bias": {PICTURE_TOKEN: -100}}
            reply = engine.generate(input_ids=prompt, sampling_params=drawing, **request)
            again = engine.generate(
                input_ids=prompt + reply["output_ids"],
                sampling_params={"max_new_tokens": 0},
                logprob_start_len=0,
                **request,
            )
    scores = _logprobs(again["meta_info"]["input_token_logprobs"][-len(QUESTION) - NEW_TOKENS :])
    return Answer(scores[:-NEW_TOKENS], _logprobs(reply["meta_info"]["output_token_logprobs"]), scores[-NEW_TOKENS:])


def _logprobs(entries: list[Any]) -> Array:
    return np.array([logprob for logprob, *_ in entries], np.float32)


def _weights() -> dict[str, Array]:
    merged = MERGED_PATCHES * TOWER_WIDTH
    plain = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}
    patches = {"visual.patch_embed.proj": (TOWER_WIDTH, 3, 2, PATCH, PATCH)}
    biased = {"visual.merger.mlp.0": (merged, merged), "visual.merger.mlp.2": (WIDTH, merged)}
    norms = {"model.norm": WIDTH, "visual.merger.ln_q": TOWER_WIDTH}
    for index in range(DEPTH):
        layer, block = f"model.layers.{index}", f"visual.blocks.{index}"
        norms |= {f"{layer}.input_layernorm": WIDTH, f"{layer}.post_attention_layernorm": WIDTH}
        norms |= {f"{block}.norm1": TOWER_WIDTH, f"{block}.norm2": TOWER_WIDTH}
        for name, rows in (("q", WIDTH), ("k", HEAD_DIM), ("v", HEAD_DIM)):
            biased[f"{layer}.self_attn.{name}_proj"] = rows, WIDTH
        plain[f"{layer}.self_attn.o_proj"] = WIDTH, WIDTH
        biased[f"{block}.attn.qkv"] = 3 * TOWER_WIDTH, TOWER_WIDTH
        biased[f"{block}.attn.proj"] = TOWER_WIDTH, TOWER_WIDTH
        for name in ("gate", "up", "down"):
            plain[f"{layer}.mlp.{name}_proj"] = WIDTH, WIDTH
            biased[f"{block}.mlp.{name}_proj"] = TOWER_WIDTH, TOWER_WIDTH

    random = np.random.RandomState(0)
    weights: dict[str, Array] = {f"{name}.weight": np.ones(size, np.float32) for name, size in norms.items()}
    weights |= {f"{name}.bias": normal(random, rows) / 8 for name, (rows, _) in biased.items()}
    for name, shape in {**plain, **patches, **biased}.items():
        inputs = math.prod(shape[1:])
        weights[f"{name}.weight"] = normal(random, *shape) / 2 ** round(math.log2(inputs) / 2)
    return weights
