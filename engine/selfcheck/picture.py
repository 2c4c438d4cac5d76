"""Runs a JPEG through a small built-in vision-language model."""

import io
import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from engine.api import Engine
from engine.config import EngineConfig
from engine.errors import OutpostError

TOKEN = 7
VISION = {
    "model_type": "qwen2_5_vl",
    "image_token_id": TOKEN,
    "rope_scaling": {"mrope_section": [8, 12, 12]},
    "vision_config": {
        "depth": 2,
        "hidden_size": 320,
        "num_heads": 4,
        "intermediate_size": 200,
        "fullatt_block_indexes": [1],
    },
}


def check_picture(config: EngineConfig, decoder: Mapping[str, Any]) -> str:
    """`decoder` is the config.json of a text model, which gets Qwen2.5-VL's tower in small."""
    Image.radial_gradient("L").convert("RGB").resize((200, 140)).save(jpeg := io.BytesIO(), "JPEG")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**decoder, **VISION}))
        config = replace(config, model_path=folder, skip_tokenizer_init=True, max_pixels=1 << 16)
        found = _features(config, jpeg.getvalue())
        expected = _features(replace(config, backends=("reference",), attention_backend="auto"), jpeg.getvalue())
    error = float((found - expected).norm() / expected.norm())
    if not error < 0.03:
        raise OutpostError(f"A small vision tower's output is off by {error:.1%}.", "Report it with `toolkit env`.")
    return "a small model answers about a JPEG, and its tower sees what the reference ops see"


def _features(config: EngineConfig, jpeg: bytes) -> Tensor:
    with Engine(config) as engine:
        engine.generate(input_ids=[3, TOKEN, 4], image_data=jpeg, sampling_params={"max_new_tokens": 2})
        assert engine.core.encoder
        (features,) = engine.core.encoder.cache.values()
        return features.float().cpu()
