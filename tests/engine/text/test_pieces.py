"""Tokenizers that are published as code."""

import json
from pathlib import Path

import pytest
import sentencepiece

from engine.errors import OutpostError
from engine.text.tokenizer import Tokenizer

CORPUS = (Path(__file__).parents[3] / "docs/vision.md").read_text().splitlines()
LINES = [*(Path(__file__).parents[3] / "docs/models.md").read_text().splitlines(), "  two\n\tlines, 猫 🙂 "]


def configure(folder, kind, **settings):
    config = {"tokenizer_class": kind, "auto_map": {"AutoTokenizer": [f"own.{kind}", None]}} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("prefixed", [False, True])
def test_internlm2_gives_sentencepieces_ids(tmp_path, prefixed):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefixed,
        user_defined_symbols=["[UNUSED_TOKEN_145]"],
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    added = {1: "<s>", 3: "<|im_end|>", 900: "<IMG_CONTEXT>"}
    added = {index: {"content": token, "special": True} for index, token in added.items()}
    configure(tmp_path, "InternLM2Tokenizer", added_tokens_decoder=added)
    ours = Tokenizer(tmp_path)
    for line in LINES:
        assert ours.encode(line) == [1, *theirs.encode(line)]
        assert ours.decode(ours.encode(line), skip_special_tokens=True) == line
    assert ours.encode("<IMG_CONTEXT>Hi<|im_end|>", False) == [900, *theirs.encode("Hi"), 3]


def test_other_code_is_refused(tmp_path):
    configure(tmp_path, "InternS1Tokenizer")
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(OutpostError, match=r"InternS1Tokenizer\), which is never run"):
        Tokenizer(tmp_path)
