"""What `bundle create` checks of the models, before it needs an image."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine.errors import OutpostError
from tests.conftest import model_folder
from tests.toolkit.containers import tiny
from tests.toolkit.machines import meminfo
from toolkit.containers.preflight import require_servable
from toolkit.settings import Settings
from toolkit.target import choose_target

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def _on_a_laptop(pretend):
    pretend(meminfo(16000))


def check(model, recipe="orin", **settings):
    require_servable(choose_target(Settings(model_path=str(model), recipe=recipe, **settings)))


def change_tensors(folder, change):
    tensors = {}
    for path in list(folder.glob("model*.safetensors*")):
        if path.suffix == ".safetensors":
            tensors |= load_file(path)
        path.unlink()
    save_file(change(tensors), folder / "model.safetensors")


def without(part):
    def change(tensors):
        del tensors[next(name for name in sorted(tensors) if part in name)]
        return tensors

    return change


FAULTS = {
    "holds no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "Cannot read the tokenizer": lambda folder: (folder / "tokenizer.json").write_text("<html>"),
    f"lacks the tensor {UP}": lambda folder: change_tensors(folder, without(UP)),
    "lacks the tensor model.norm": lambda folder: change_tensors(folder, without("model.norm")),
    "config.json implies": lambda folder: change_tensors(folder, lambda all: all | {UP: all[UP][:32]}),
    "has the type I16": lambda folder: change_tensors(folder, lambda all: all | {UP: all[UP].astype(np.int16)}),
    "has no place for": lambda folder: change_tensors(folder, lambda all: all | {f"{UP}_more": all[UP]}),
    "cut short": lambda folder: (folder / "model.safetensors").write_bytes(bytes(100)),
    "error on line 1": lambda folder: (folder / "chat_template.jinja").write_text("{% for %}"),
    "cannot chat": lambda folder: (folder / "chat_template.jinja").write_text("{{ no.such.thing }}"),
    "generation_config.json": lambda folder: (folder / "generation_config.json").write_text("{"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_found_in_the_first_model_and_in_a_further_one(tmp_path, cause):
    sound, faulty = tiny.write_model(tmp_path / "sound"), tiny.write_model(tmp_path / "faulty")
    check(sound, also=[str(faulty)])
    FAULTS[cause](faulty)
    with pytest.raises(OutpostError, match=cause):
        check(faulty)
    with pytest.raises(OutpostError, match=cause):
        check(sound, also=[str(faulty)])


def test_what_the_settings_do_without_is_not_demanded(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for %}")
    check(model, chat_template="chatml")
    for name in ("tokenizer.json", "model.safetensors"):
        (model / name).unlink()
    check(model, skip_tokenizer_init=True, load_format="dummy")


def test_settings_that_cannot_work(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    for settings, cause in [
        ({"context_length": 2048}, "more than the model's 1024"),
        ({"memory": "100MiB"}, "100 MiB"),
        ({"chat_template": "chatlm"}, "Cannot read the chat template"),
        ({"chat_template": "/dev/null"}, "is empty"),
    ]:
        with pytest.raises(OutpostError, match=cause):
            check(model, **settings)


def test_a_template_that_shows_no_pictures_is_announced(seeing_folder, tmp_path, caplog):
    check(seeing_folder, "cpu")
    assert "will be refused" not in caplog.text
    (tmp_path / "blind.jinja").write_text("{{ messages[0].role }}")
    check(seeing_folder, "cpu", chat_template=str(tmp_path / "blind.jinja"))
    assert "writes no <|image_pad|>" in caplog.text


def test_adapters(tmp_path):
    model, adapter = tiny.write_model(tmp_path / "model"), tiny.write_adapter(tmp_path / "adapter")
    check(model, lora_paths=[f"a={adapter}"])
    for change, cause in [
        (tiny.full_of_nan, "holds NaN"),
        (without("lora_B"), "lacks some of its tensors"),
        (lambda tensors: {name: values[:32] for name, values in tensors.items()}, "has the shape"),
    ]:
        tiny.write_adapter(adapter, change)
        with pytest.raises(OutpostError, match=cause):
            check(model, lora_paths=[f"a={adapter}"])


def test_a_drafter(tmp_path):
    model, drafter = tiny.write_model(tmp_path / "model"), tiny.write_model(tmp_path / "drafter")
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(drafter)}
    check(model, **settings)
    change_tensors(drafter, without(UP))
    with pytest.raises(OutpostError, match="drafter lacks the tensor"):
        check(model, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("openai/whisper-tiny", "encoder.conv1"),
        ("sentence-transformers/all-MiniLM-L6-v2", "word_embeddings"),
    ],
)
def test_published_models_of_sound_and_vectors(tmp_path, name, part):
    check(folder := shutil.copytree(model_folder(name), tmp_path / "model"))
    change_tensors(folder, without(part))
    with pytest.raises(OutpostError, match="lacks the tensor"):
        check(folder)


@pytest.mark.slow
def test_towers_quantised_checkpoints_and_hosted_families(seeing_folder, tmp_path):
    from tests.checkpoints import write_checkpoint
    from tests.engine.hosted.models import write
    from tests.quantized import write_awq

    write_awq(tmp_path / "awq", write_checkpoint(tmp_path / "awq"))
    write(tmp_path / "hosted", "deepseek_v3")
    shutil.copytree(seeing_folder, tmp_path / "seeing")
    for name, part in (("awq", "qzeros"), ("hosted", "kv_b_proj"), ("seeing", "merger")):
        check(tmp_path / name, "cpu", skip_tokenizer_init=True)
        change_tensors(tmp_path / name, without(part))
        with pytest.raises(OutpostError, match="lacks the tensor"):
            check(tmp_path / name, "cpu", skip_tokenizer_init=True)


def test_it_needs_no_torch(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from toolkit.containers.preflight import require_servable
from toolkit.settings import Settings
from toolkit.target import choose_target
require_servable(choose_target(Settings(model_path=sys.argv[1], recipe="orin")))
"""
    subprocess.run([sys.executable, "-c", script, tiny.write_model(tmp_path / "model")], check=True)
