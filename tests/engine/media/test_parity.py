"""In float32 on the CPU, each family gives transformers' prompt tokens and log-probabilities."""

import json
import shutil
from fractions import Fraction
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from engine.api import Engine
from engine.config import EngineConfig
from engine.memory.footprint import footprint
from engine.scheduling.states import TURN_OPENING_TOKENS
from tests.quantized import write_awq, write_fp8
from tests.towers import KIN
from tests.vision import FAMILIES, QWEN3_KIN, Tiny, ask, encoded, film, picture, scores

WIDE, TALL = picture(300, 170), picture(90, 150, seed=1)


@pytest.fixture(scope="module", params=[*FAMILIES, *QWEN3_KIN, *KIN, "gemma4"])
def model(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def engine(model):
    with model.start() as engine:
        yield engine


def test_one_picture_and_a_second_turn(model, engine):
    text = f"Look: {model.image}What is it? "
    first = ask(engine, text, encoded(WIDE))
    model.assert_matches(first, model.inputs(text, [WIDE]))

    pieces, text = engine.core.encoder.encoded, text + "A cat. And what is it sitting on?"
    second = ask(engine, text, encoded(WIDE))
    model.assert_matches(second, model.inputs(text, [WIDE]))
    opening = TURN_OPENING_TOKENS if engine.core.spec.recurrent else 0  # A state is saved before the reply's.
    assert second["meta_info"]["cached_tokens"] > first["meta_info"]["prompt_tokens"] - opening - 16
    assert engine.core.encoder.encoded == pieces


def test_two_pictures_of_different_sizes_in_a_batch(model, engine):
    text = f"{model.image} and {model.image}?"
    pairs = [[WIDE, TALL], [TALL, WIDE]]
    for result, pair in zip(ask(engine, [text, text], pairs), pairs, strict=True):
        model.assert_matches(result, model.inputs(text, pair))


def test_two_pictures_of_one_size_with_nothing_between(model, engine):
    text, pair = 2 * model.image + "Which?", [TALL, picture(*TALL.size, seed=2)]
    result = ask(engine, text, pair)
    model.assert_matches(result, model.inputs(text, pair))
    assert scores(ask(engine, text, pair[::-1])) != pytest.approx(scores(result), abs=1e-2)


def cases(values, for_kin):
    """The families that came later share the code that the other values would reach."""
    return [*product(FAMILIES, values), *product([*QWEN3_KIN, *KIN, "gemma4"], [for_kin])]


@pytest.mark.parametrize(("family", "chunk"), cases([7, 16, 33], 23))
def test_chunks_end_inside_a_picture(tiny, family, chunk):
    model = tiny(family)
    text, square = f"Look: {model.image}Well?", picture(224, 224)
    with model.start(chunked_prefill_size=chunk) as engine:
        model.assert_matches(ask(engine, text, square), model.inputs(text, [square]))
        (item,) = engine.intake.reader.cache.values()
        assert engine.core.encoder.encoded == len(item.pieces)  # each went through the tower once


def test_video(model, engine):
    if model.family == "gemma4":
        pytest.skip("it reads 32 frames at any rate, and test_gemma4.py shows it a shorter film")
    side = engine.core.spec.vision.tile or 2 * engine.core.spec.vision.cell
    frames = [picture(side * (1 + 3 * model.qwen), side, seed) for seed in range(20)]
    text = f"Film: {model.video}What happens?"
    if engine.core.spec.vision.video_token is None:
        with pytest.raises(ValueError, match="takes no video"):
            ask(engine, text, videos=film(frames, rate=5))
        return
    result = ask(engine, text, videos=film(frames, rate=5))
    if model.family in KIN:
        sampled = [0, 3, 5, 8, 11, 14, 16, 19]
        inputs = model.inputs(text, frames=[frames[index] for index in sampled])
    elif model.qwen:
        sampled = [0, 3, 5, 8, 11, 14, 16, 19]
        inputs = model.inputs(text, frames=[frames[i] for i in sampled], seconds=[i / 5 for i in sampled])
    else:
        sampled = [0, 6, 13, 19]
        text = "Film: You are provided the following series of four frames from a 0:00:04 [H:MM:SS] video.\n"
        text += "".join(f"\nFrame from 00:0{index // 5}:<image>" for index in sampled) + "\n\nWhat happens?"
        inputs = model.inputs(text, frames=[frames[index] for index in sampled])
    model.assert_matches(result, inputs)
    assert result["meta_info"]["media"][0]["frames"] == len(sampled)


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it takes frames in another shape")
def test_gemma4_is_shown_the_frames_that_transformers_picks(tiny):
    model, frames = tiny("gemma4"), [picture(192, 192, seed) for seed in range(11)]
    text, shown = f"{model.video}What?", default_sample_indices_fn(VideoMetadata(len(frames)), num_frames=3)
    with model.start() as engine:
        result = ask(engine, text, videos=film(frames, rate=2), mm_processor_kwargs={"num_frames": 3})
    model.assert_matches(result, model.inputs(text, frames=[frames[index] for index in shown], seconds=shown / 2))


def test_qwen3_shows_an_odd_last_frame_twice(tiny):
    model, frames = tiny("qwen3_vl"), [picture(64, 64, seed) for seed in range(13)]
    text, shown = f"{model.video}What happens?", [0, 3, 6, 9, 12, 12]
    with model.start() as engine:
        result = ask(engine, text, videos=film(frames, rate=5))
    model.assert_matches(result, model.inputs(text, frames=[frames[i] for i in shown], seconds=[i / 5 for i in shown]))


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="5.17 rounds a pair's seconds down, and lets the text that follows overlap the video's time positions",
)
def test_a_video_that_is_longer_than_wide_in_uneven_seconds(qwen):
    frames, text = [picture(56, 56, seed) for seed in range(6)], qwen.video + "What happens?"
    inputs = qwen.inputs(text, frames=frames) | {"second_per_grid_ts": torch.tensor([2 / 0.75])}
    with qwen.start() as engine:
        qwen.assert_matches(ask(engine, text, videos=film(frames, Fraction(3, 4))), inputs)


def test_token_ids_with_placeholders_single_or_expanded(model, engine):
    text = f"{model.image} or {model.image}?"
    expected = model.inputs(text, [TALL, WIDE])
    expanded = expected["input_ids"][0].tolist()
    for ids in (model.tokenizer.encode(text.replace(model.image, model.token)), expanded):
        model.assert_matches(ask(engine, images=[TALL, WIDE], input_ids=ids), expected)
    with pytest.raises(ValueError, match="do not fit"):
        ask(engine, images=[WIDE, picture(700, 60), TALL], input_ids=expanded)


def test_the_ids_of_a_picture_of_one_token_are_worded_once(tiny):
    """transformers' model fails on such a picture, so only its processor is compared."""
    model, speck = tiny("mistral3"), picture(8, 8)
    text = f"{model.image}?"
    expanded = model.inputs(text, [speck])["input_ids"][0].tolist()
    assert expanded.count(model.tokenizer.convert_tokens_to_ids(model.token)) == 1
    with model.start() as engine:
        for ids in (model.tokenizer.encode(text), expanded):
            assert ask(engine, images=[speck], input_ids=ids)["meta_info"]["prompt_tokens"] == len(expanded)


@pytest.mark.parametrize(("family", "quantization"), cases(["none", "int8", "int4"], "int8"))
def test_the_plan_knows_the_weights_to_the_byte(tiny, family, quantization, caplog):
    model = tiny(family)
    for load_format in ("auto", "dummy"):
        with model.start(quantization=quantization, load_format=load_format) as engine:
            assert engine.core.weights_bytes == footprint(engine.core.spec, engine.config).weights
            result = ask(engine, model.image, TALL)
        if quantization == "int8" and load_format == "auto":
            recurrent = engine.core.spec.recurrent  # Random gates magnify rounding, which another test takes out.
            model.assert_matches(result, model.inputs(model.image, [TALL]), tolerance=0.5 if recurrent else 0.15)
    assert not caplog.records  # every tensor was used, or knowingly skipped


def test_old_and_new_checkpoints_are_one_model(qwen, tmp_path, caplog):
    """Published checkpoints have a flat config; some releases of transformers wrote other tensor names."""
    shutil.copytree(qwen.folder, tmp_path, dirs_exist_ok=True)
    config = json.loads(Path(qwen.folder, "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    rope = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    (tmp_path / "config.json").write_text(json.dumps(text | config | rope))
    tensors = {name: value.clone() for name, value in qwen.model.state_dict().items()}
    assert tensors.keys() != load_file(tmp_path / "model.safetensors").keys()
    save_file(tensors, tmp_path / "model.safetensors")
    with Engine(EngineConfig(str(tmp_path))) as engine:
        qwen.assert_matches(ask(engine, qwen.image, TALL), qwen.inputs(qwen.image, [TALL]))
    assert not caplog.records  # every tensor was used


@pytest.mark.parametrize(("write", "tolerance"), [(partial(write_awq, kept=["visual"]), 1e-3), (write_fp8, 0.15)])
def test_quantised_checkpoints(tmp_path, write, tolerance, caplog):
    """AWQ spares the tower, as published files do. The FP8 one has the tower's MLP, which is then padded."""
    model = Tiny(tmp_path, "qwen2_5_vl")
    write(tmp_path, model.model)
    with model.start() as engine:
        model.assert_matches(ask(engine, model.image, TALL), model.inputs(model.image, [TALL]), tolerance)
        assert engine.core.weights_bytes <= footprint(engine.core.spec, engine.config).weights
    assert not caplog.records
