"""The plan against the bytes that torch really hands out, counted beneath the engine's own bookkeeping."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.config import EngineConfig
from engine.memory.footprint import footprint
from engine.memory.tower import PIXEL_CACHE_BYTES
from engine.models.decoder import NativeDecoder
from engine.models.weights import load_weights
from engine.ops.select import select_ops
from engine.runtime.encoder import Encoder
from engine.runtime.native import load_model, native_tower
from engine.runtime.protocols import Model
from engine.runtime.runner import Runner
from engine.runtime.vectors import load_embedder
from engine.scheduling.scheduler import Work
from engine.specs.drafter import read_drafter
from engine.specs.families import FAMILIES
from engine.specs.hub import ModelSource
from engine.specs.model import read_spec
from engine.specs.vision import Form
from tests import gemma4, towers, vision
from tests.checkpoints import QWEN3_5, write_checkpoint
from tests.clip import write_clip
from tests.conftest import model_folder
from tests.drafters import write_pair
from tests.engine.models.test_gguf import as_type
from tests.engine.models.test_quantized import EXACT, ROUNDED, written
from tests.engine.runtime.driving import Job, prompts
from tests.engine.runtime.test_adapters import write_all
from tests.engine.server.test_sentences import SMALL, qwen3, write_model
from tests.gguf_files import write_gguf, write_original

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHAPES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 192},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 192},
    "gemma4_text": gemma4.DECODER,
    "gemma3_text": {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]},
}
PACKINGS = [
    {},
    {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"},
    {"dtype": "bfloat16", "quantization": "int4"},
    {"dtype": "bfloat16", "quantization": "int4", "output_head": "split"},
]
QUANTISED = {name: write for name, (write, _) in EXACT.items()} | ROUNDED
SIZES = {"context_length": 256, "max_total_tokens": 1024, "chunked_prefill_size": 128}
ALIGNING = 8 << 10
"""Each buffer begins on a multiple of 256 bytes, which the plan leaves to its overhead."""


class Ledger(TorchDispatchMode):
    """Counts each storage that an op makes, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        made_from = {id(each.untyped_storage()) for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in made_from and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result

    def measure(self, build):
        """What `build` returns, the bytes that it leaves allocated, and the most that it held beyond those."""
        before = self.peak = sum(self.live.values())
        with self, torch.no_grad():
            built = build()
        gc.collect(0)
        after = sum(self.live.values())
        return built, after - before, self.peak - after


def assert_planned(folder, settings):
    config = EngineConfig(str(folder), **SIZES, **settings)
    spec, ledger = read_spec(folder), Ledger()
    plan, selection = footprint(spec, config), select_ops(config, spec)

    weights, held, loading = ledger.measure(partial(load_weights, spec, config))
    assert weights.nbytes == plan.weights and 0 <= held - plan.weights < ALIGNING and loading <= plan.loading

    decoder, held, _ = ledger.measure(partial(NativeDecoder, spec, config, weights, selection.ops))
    caches = [
        part
        for layer in decoder.attention
        if not layer.borrowed
        for part in vars(layer).values()
        if isinstance(part, torch.Tensor)
    ]
    cached = sum(part.nbytes for part in (*caches, decoder.history))
    assert cached == plan.kv_per_token * config.max_total_tokens + plan.window_kv

    # A runner warms up on the largest step.
    _, also_held, passing = ledger.measure(partial(Runner, spec, config, selection, Model(decoder, None, 0)))
    assert 0 <= held + also_held - cached - plan.states - plan.buffers < ALIGNING and passing <= plan.passing

    if spec.vision:
        tower, held, _ = ledger.measure(partial(native_tower, spec, config, weights.tower, selection.ops))
        _, also_held, _ = ledger.measure(partial(Encoder, spec, config, tower))
        assert 0 <= held + also_held - plan.tower_buffers < ALIGNING
        side = spec.vision.tile or 16 * spec.vision.cell
        pixels = np.zeros((tower.room_for(side, side), 1, side, side, 3), np.uint8)
        _, held, passing = ledger.measure(partial(tower.encode, pixels, Form(0)))
        assert held == 0 and 0 < passing <= plan.tower_passing - PIXEL_CACHE_BYTES


@pytest.mark.parametrize("family", FAMILIES)
def test_every_decoder_in_every_packing(tmp_path, family):
    write_checkpoint(tmp_path, family, **SHAPES.get(family, {}))
    for settings in PACKINGS:
        assert_planned(tmp_path, settings)


@pytest.mark.parametrize("write", QUANTISED.values(), ids=QUANTISED)
def test_quantised_checkpoints(tmp_path, write):
    written(tmp_path, write)
    assert_planned(tmp_path, {"dtype": "bfloat16"})


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q4_1", "Q8_0"])
def test_gguf_files(tmp_path, kind):
    write_original(tmp_path / "original", "llama", hidden_size=128)
    path = write_gguf(tmp_path / "original", tmp_path / "model.gguf", as_type(kind))
    folder = ModelSource(str(path), None, str(tmp_path / "hub"), tmp_path / "assembled").fetch()
    assert_planned(folder, {"dtype": "bfloat16"})


@pytest.mark.slow
@pytest.mark.parametrize("family", [*vision.FAMILIES, *vision.QWEN3_KIN, *towers.KIN, "gemma4"])
def test_every_tower_in_every_packing(tiny, family):
    for settings in PACKINGS:
        assert_planned(tiny(family).folder, settings)


def assert_whole_runner_planned(folder, settings):
    config = EngineConfig(str(folder), **SIZES, **settings)
    spec, ledger = read_spec(folder), Ledger()
    plan, selection = footprint(spec, config), select_ops(config, spec)

    def start():
        return Runner(
            spec, config, selection, load_model(spec, config, selection.ops, drafter=read_drafter(spec, config))
        )

    runner, held, _ = ledger.measure(start)
    planned = plan.weights + plan.kv_per_token * config.max_total_tokens + plan.states + plan.buffers
    assert runner.weights_bytes == plan.weights and 0 <= held - planned < 2 * ALIGNING

    request = Job(*prompts(255)).request
    request.pages.extend(range(16))
    request.followed = 127
    _, held, passing = ledger.measure(lambda: runner.sample(runner.forward([Work(request, 127, 128, 1)]), {}))
    assert held == 0 and passing <= plan.passing


@pytest.mark.parametrize("algorithm", ["STANDALONE", "NEXTN", "EAGLE3"])
@pytest.mark.parametrize("packing", PACKINGS[::2])
def test_every_drafter(tmp_path, algorithm, packing):
    assert_whole_runner_planned(tmp_path, packing | write_pair(tmp_path, algorithm)[1])


@pytest.mark.parametrize("packing", PACKINGS[::2])
def test_unmerged_adapters(tmp_path, packing):
    write_all(tmp_path)
    paths = tuple(f"{name}={tmp_path / name}" for name in ("all", "some"))
    assert_whole_runner_planned(tmp_path / "base", packing | {"lora_paths": paths})


def assert_vectors_planned(folder, settings):
    config = EngineConfig(str(folder), context_length=64, chunked_prefill_size=64, **settings)
    spec, ledger = read_spec(folder), Ledger()
    plan = footprint(spec, config)
    embedder, held, _ = ledger.measure(partial(load_embedder, spec, config, select_ops(config, spec).ops))
    assert 0 <= held - plan.weights - plan.buffers - plan.tower_buffers < ALIGNING
    _, held, passing = ledger.measure(partial(embedder.text_vectors, prompts(64, 30)))
    assert held == 0 and 0 < passing <= plan.passing + plan.tower_passing


@pytest.mark.parametrize("packing", PACKINGS[:3])
def test_clip(tmp_path, packing):
    assert_vectors_planned(write_clip(tmp_path)[0], packing)


@pytest.mark.parametrize("packing", PACKINGS[:3])
@pytest.mark.parametrize(("config", "mode"), [(transformers.BertConfig(**SMALL), "mean"), (qwen3(), "lasttoken")])
def test_models_of_sentences(tmp_path, config, mode, packing):
    minilm = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    assert_vectors_planned(write_model(tmp_path, minilm, config, mode), packing)
