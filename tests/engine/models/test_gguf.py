"""GGUF files against transformers on the same weights. benchmarks/llama_cpp.py compares them with llama.cpp."""

import random

import gguf
import numpy as np
import pytest
import torch
import transformers

from engine.api import Engine, EngineConfig
from engine.errors import OutpostError
from engine.memory.footprint import footprint
from engine.models.weights import load_weights
from engine.specs.gguf.vocabulary import build_tokenizer
from engine.specs.hub import ModelSource, stored_bytes
from engine.specs.model import read_spec
from engine.text.template import load_template
from engine.text.tokenizer import Tokenizer
from tests.checkpoints import QWEN3_5, own_logprobs, served_logprobs
from tests.gemma4 import DECODER
from tests.gguf_files import FAMILIES, RECURRENT, write_gguf, write_mmproj, write_original
from tests.hub import mock_hub
from tests.vision import Tiny, ask, picture

TOKENS = [(7 * index * index + 3) % 320 for index in range(40)]
FURTHER_LAYER = [*QWEN3_5["layer_types"], "full_attention"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


@pytest.fixture
def source(tmp_path):
    return lambda name: ModelSource(str(name), None, str(tmp_path / "hub"), tmp_path / "assembled")


def write(folder, family="llama", **config):
    return write_original(folder / "original", family, **config)


def as_type(name):
    kind = gguf.GGMLQuantizationType[name]
    return lambda values: (gguf.quantize(values, kind), kind)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_answers_as_its_original(tmp_path, source, family):
    model = write(tmp_path, family, **FAMILIES[family])
    folder = source(write_gguf(tmp_path / "original", tmp_path / "model.gguf")).fetch()
    torch.testing.assert_close(served_logprobs(folder, TOKENS), own_logprobs(model, TOKENS), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "bits", "exact"),
    [
        *[(name, 4, True) for name in ("Q4_0", "Q3_K")],
        *[(name, 8, True) for name in ("Q5_0", "Q8_0", "Q6_K")],
        *[(name, 8, False) for name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")],
    ],
)
def test_a_type_keeps_its_codes_or_gets_8_bits_and_the_plan_knows(tmp_path, source, name, bits, exact):
    kind, numbers = gguf.GGMLQuantizationType[name], np.random.default_rng(0)

    def random_blocks(values):
        """Any two bytes of these make a small float16, and the others still take many values."""
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        return numbers.integers(256, size=shape, dtype=np.uint8) & 0xAF, kind

    write(tmp_path, **WIDE)
    path = write_gguf(tmp_path / "original", tmp_path / "model.gguf", random_blocks)
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    keys = stored["blk.0.attn_k.weight"].reshape(2, 32, 2, 256).swapaxes(1, 2).reshape(128, 256)
    config = EngineConfig(str(source(path).fetch()), quantization="int4")
    spec = read_spec(config.model_path)
    weights = load_weights(spec, config)
    held = weights.layers[0].qkv.weight
    assert (held.bits, weights.nbytes) == (bits, footprint(spec, config).weights)
    error = np.abs(held.unpack()[256:384].numpy() - keys).max(1) / np.abs(keys).max(1)
    assert error.max() <= (1e-6 if exact else 1 / 250)


@pytest.mark.parametrize(("family", "config"), [("qwen3_5_text", RECURRENT), ("gemma4_text", DECODER)])
def test_codes_are_kept_where_heads_were_moved_and_in_the_table_on_disk(tmp_path, source, family, config):
    def rounded(values):
        return gguf.dequantize(*as_type("Q4_0")(values)), None

    write(tmp_path, family, **config)
    folder = source(write_gguf(tmp_path / "original", tmp_path / "a.gguf", as_type("Q4_0"))).fetch()
    plain = source(write_gguf(tmp_path / "original", tmp_path / "b.gguf", rounded)).fetch()
    found = served_logprobs(folder, TOKENS, backends=("reference",))
    torch.testing.assert_close(found, served_logprobs(plain, TOKENS), atol=5e-4, rtol=0)
    spec, config = read_spec(folder), EngineConfig(str(folder))
    assert load_weights(spec, config).nbytes == footprint(spec, config).weights


def test_a_layer_that_predicts_a_further_token_is_skipped(tmp_path, source):
    model = write(tmp_path, "qwen3_5_text", **RECURRENT | {"num_hidden_layers": 3, "layer_types": FURTHER_LAYER})
    path = write_gguf(tmp_path / "original", tmp_path / "model.gguf", settings={"qwen35.nextn_predict_layers": 1})
    del model.model.layers[2]
    torch.testing.assert_close(
        served_logprobs(source(path).fetch(), TOKENS), own_logprobs(model, TOKENS), atol=5e-4, rtol=0
    )


def test_a_repositorys_mmproj_file_is_found_among_others_and_left_out_if_it_is_not_supported(
    tmp_path, source, monkeypatch, caplog
):
    tiny = Tiny(tmp_path / "original", "qwen3_vl")
    write_mmproj(tiny.folder, tmp_path / "tower", tiny.processor)
    files = {"m-F32.gguf": write_gguf(tiny.folder, tmp_path / "m").read_bytes(), "imatrix.gguf": b""}
    tower = (tmp_path / "tower").read_bytes()
    with mock_hub(monkeypatch) as hub:
        hub.repositories["owner/known"] = files | {"mmproj-F32.gguf": tower}
        hub.repositories["owner/other"] = files | {"mmproj-F32.gguf": tower.replace(b"qwen3vl_m", b"unknown_m")}
        assert read_spec(source("owner/known:F32").fetch()).sees
        folder = source("owner/other:F32").fetch()
    assert not read_spec(folder).sees and "text alone" in caplog.text
    assert stored_bytes(folder) == len(files["m-F32.gguf"])


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3"])
def test_an_mmproj_file_beside_the_model_gives_it_pictures(tmp_path, source, family):
    tiny, image = Tiny(tmp_path / "original", family), picture(168, 140)
    path = write_gguf(tiny.folder, tmp_path / "model-F32.gguf", split="gpt-2")
    assert not read_spec(source(path).fetch()).sees
    write_mmproj(tiny.folder, tmp_path / "mmproj-F32.gguf", tiny.processor)
    with Engine(EngineConfig(str(source(path).fetch()), max_pixels=200_000)) as engine:
        tiny.assert_matches(ask(engine, f"a{tiny.image}b", [image]), tiny.inputs(f"a{tiny.image}b", [image]), 1e-3)


def test_the_tokenizer_and_template_are_those_of_the_original(tmp_path, source, smollm):
    write(tmp_path, vocab_size=49152, num_hidden_layers=1)
    original = Tokenizer(smollm)
    original.backend.save(str(tmp_path / "original" / "tokenizer.json"))
    ours = Tokenizer(source(write_gguf(tmp_path / "original", tmp_path / "model.gguf")).fetch())
    text = "<|im_start|>It's 12345  o'clock,\r\n\n\tnaïve 世界 🙂 <|im_end|> x_y(3.50)   "
    assert ours.encode(text) == original.encode(text) and ours.decode(ours.encode(text)) == text
    assert ours.special_ids >= original.special_ids
    assert load_template(ours).source == load_template(Tokenizer(tmp_path / "original")).source


def test_a_sentencepiece_vocabulary_cuts_as_sentencepiece_does(tmp_path):
    import sentencepiece

    with open(tmp_path / "pieces", "wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 500, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(input=__file__, model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces"))
    ids, kinds = list(range(len(model))), gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, *[kinds.NORMAL] * (len(ids) - 259)]
    own = {"model": "llama", "tokens": model.id_to_piece(ids), "scores": model.get_score(ids), "token_type": types}
    ours = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in (own | {"bos_token_id": 1}).items()})
    text = "the original tokenizer writes 日本"
    assert ours.encode(text).ids == model.encode(text, add_bos=True)


def test_gemma_4s_vocabulary_cuts_as_transformers_does():
    merges = [("\n", "\n"), ("t", "h"), ("\u2581", "th"), ("h", "e"), ("\u2581th", "e"), ("\u2581", "\u2581")]
    marks, as_bytes = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*marks, *as_bytes, *"\nthe\u2581", *map("".join, merges)]
    theirs = transformers.GemmaTokenizer({token: index for index, token in enumerate(tokens)}, merges)
    kinds = [gguf.TokenType.CONTROL if token in marks else gguf.TokenType.NORMAL for token in tokens]
    own = {"model": "gemma4", "tokens": tokens, "merges": list(map(" ".join, merges)), "token_type": kinds}
    ours = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in (own | {"bos_token_id": 2}).items()})
    text = " the   he\n\n\n日<eos>the the"
    assert ours.encode(text).ids == [2, *theirs.encode(text, add_special_tokens=False)]
    assert ours.decode(ours.encode(text).ids[1:], skip_special_tokens=False) == text


def test_a_type_on_the_hub_is_planned_from_its_beginning_and_fetched_alone(tmp_path, source, monkeypatch):
    write(tmp_path, **WIDE)
    write_gguf(tmp_path / "original", tmp_path / "m-Q8_0.gguf", as_type("Q8_0"), split_max_tensors=7)
    write_gguf(tmp_path / "original", tmp_path / "m-Q4_0.gguf", as_type("Q4_0"))
    files = {f"{path.name[2:6]}/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    monkeypatch.setattr("engine.specs.gguf.folder.HEADER_BYTES", 16 << 10)
    with mock_hub(monkeypatch) as hub:
        hub.repositories["owner/m-GGUF"] = files
        with pytest.raises(OutpostError, match="It has: Q4_0, Q8_0"):
            source("owner/m-GGUF").config()
        model = source("owner/m-GGUF:q8_0")
        assert model.cached() is None
        assert str(read_spec(model.config()).scheme) == "GGUF's Q8_0"
        assert list(hub.sent.values()) == [16 << 10] * 2
        assert stored_bytes(model.config()) == sum(len(files[name]) for name in hub.sent)
        model.fetch()
        assert "Q4_0/m-Q4_0.gguf" not in hub.sent
        hub.requests.clear()
        folder = model.fetch()
        assert not hub.requests
    local = source(tmp_path / "m-Q8_0-00001-of-00002.gguf").fetch()
    assert torch.equal(served_logprobs(folder, TOKENS), served_logprobs(local, TOKENS))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"store": as_type("TQ2_0")}, "TQ2_0 tensors"),
        ({"split": "unheard-of"}, "unheard-of"),
        ({"settings": {"general.type": "adapter"}}, "no language model"),
        ({"settings": {"llama.expert_count": 8}}, "architecture 'llama'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, source, options, cause):
    write(tmp_path, **WIDE)
    with pytest.raises(OutpostError, match=cause):
        source(write_gguf(tmp_path / "original", tmp_path / "model.gguf", **options)).config()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_file_loads_or_is_refused_and_never_crashes(tmp_path, source):
    write(tmp_path, num_hidden_layers=1)
    path = write_gguf(tmp_path / "original", tmp_path / "model.gguf", as_type("Q4_0"))
    whole, header, chance = path.read_bytes(), gguf.GGUFReader(path).data_offset, random.Random(0)
    places = [*range(600), *range(header - 1500, header)]  # The settings and the tensors, not the vocabulary.
    refused = 0
    for number in range(100):
        data = bytearray(whole)
        data[chance.choice(places)] = chance.choice((0, 1, 3, 127, 255))
        path = tmp_path / f"{number}.gguf"
        path.write_bytes(data[: chance.randrange(len(data))] if number % 10 == 0 else data)
        try:
            folder = source(path).fetch()
            load_weights(read_spec(folder), EngineConfig(str(folder)))
        except OutpostError:
            refused += 1
    assert 10 <= refused < 100


def test_a_folder_from_a_usb_drive_holds_one_model(tmp_path, source):
    write(tmp_path)
    write_gguf(tmp_path / "original", tmp_path / "MODEL.GGUF")
    for name in ("._MODEL.GGUF", "._mmproj-f16.gguf"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert read_spec(source(tmp_path).fetch()).model_type == "llama"
