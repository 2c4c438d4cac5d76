"""The speculation flags, what they add to a plan, and what they refuse."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file

import toolkit
from engine.config import EngineConfig
from engine.errors import OutpostError
from engine.media.prompt import Prompt
from engine.quantize.calibrate import quantize
from engine.specs.model import read_spec
from tests.checkpoints import QWEN3_5, write_checkpoint
from tests.drafters import add_mtp, write_eagle
from tests.toolkit.helpers import SHAPES, refusal, report
from toolkit.containers.description import plan_launch
from toolkit.launch import plan_model
from toolkit.settings import read_settings
from toolkit.target import choose_target

NANO = ("--board", "orin-nano-8gb", "--quantization", "int4", "--context-length", 2048, "--max-total-tokens", 2048)
ALGORITHM, DRAFTER = "--speculative-algorithm", "--speculative-draft-model-path"
QWEN = SHAPES / "qwen3.5-2b"


def planned(model, **settings):
    return plan_model(choose_target(read_settings({"model_path": model, "recipe": "cpu", **settings})))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("NGRAM", 0)),
        ({"num_draft_tokens": 5}, ("NGRAM", 5)),
        ({"algorithm": "ngram"}, ("NGRAM", 7)),
        ({"algorithm": "MTP"}, ("NEXTN", 3)),
        ({"algorithm": "NEXTN", "num_draft_tokens": 2}, ("NEXTN", 2)),
        ({"algorithm": "NEXTN", "num_draft_tokens": 0}, ("NEXTN", 0)),
        ({"algorithm": "NEXTN", "num_steps": 4, "eagle_topk": 1, "num_draft_tokens": 5}, ("NEXTN", 4)),
    ],
)
def test_the_length_of_a_draft(settings, expected):
    config = planned(SHAPES / "qwen3.5-0.8b", **{f"speculative_{key}": each for key, each in settings.items()}).config
    assert (config.speculative_algorithm, config.speculative_num_draft_tokens) == expected


def test_a_plan_counts_the_drafter_and_only_for_the_first_model():
    also = ("--also", SHAPES / "qwen2.5-0.5b")
    plain, drafted = report("plan", QWEN, *NANO, *also), report("plan", QWEN, *NANO, *also, ALGORITHM, "NEXTN")
    assert 61e6 / 2 < drafted["weights_bytes"] - plain["weights_bytes"] < 61e6  # its weights, in 4 and 8 bits
    assert drafted["kv_bytes"] - plain["kv_bytes"] == 2048 * (2 * 2 * 256 * 2 + 4)  # one layer's, and a token's id
    assert drafted["also"] == plain["also"] and drafted["runtime"] == "driver"


def test_a_plan_that_fits_only_without_the_drafter_says_so():
    model = SHAPES / "qwen3-1.7b"
    memory = report("plan", model, *NANO)["peak_bytes"] + (1 << 20)
    flags = ("plan", model, *NANO, "--memory", f"{memory}B", ALGORITHM, "STANDALONE", DRAFTER, model)
    assert "Pass --speculative-num-draft-tokens 0." in report(*flags, status=1)["would_fit"]


def test_a_smaller_model_may_pad_its_vocabulary_differently_and_a_rehearsal_agrees():
    flags = (
        SHAPES / "qwen2.5-7b",
        "--board",
        "agx-orin-64gb",
        ALGORITHM,
        "STANDALONE",
        DRAFTER,
        SHAPES / "qwen2.5-0.5b",
    )
    plan = report("plan", *flags)
    assert plan["weights_bytes"] > report("plan", *flags[:3])["weights_bytes"] + 2 * 490e6
    assert report("serve", *flags, "--dry-run")["plan"].items() <= plan.items()


def test_a_drafter_that_the_kernels_cannot_run_brings_torch(tmp_path):
    write_eagle(tmp_path, block={"hidden_size": 2048, "vocab_size": 151936, "head_dim": 24}, changed=lambda _: {})
    flags = ("plan", SHAPES / "qwen3-1.7b", *NANO, "--load-format", "dummy", ALGORITHM, "EAGLE3", DRAFTER, tmp_path)
    assert report(*flags)["runtime_reason"] == "the drafter needs torch"


def test_what_does_not_suit_the_model_is_refused(tmp_path):
    small, head, tuned = SHAPES / "qwen3-0.6b", tmp_path / "head", tmp_path / "tuned"
    transformers.AutoConfig.for_model("deepseek_v3").save_pretrained(hosted := tmp_path / "hosted")
    write_eagle(head, eagle_aux_hidden_state_layer_ids=[1, 5])
    write_checkpoint(tuned, "qwen3_5_text", **QWEN3_5)
    for flags, words in [
        ((small, DRAFTER, small), "Pass --speculative-algorithm STANDALONE for"),
        ((small, ALGORITHM, "EAGLE3"), "EAGLE3 needs a drafter"),
        ((small, ALGORITHM, "EAGLE3", DRAFTER, small), "does not describe an EAGLE-3 head"),
        ((small, ALGORITHM, "EAGLE3", DRAFTER, head), "is for a model of width 64 with 320 tokens"),
        ((tuned, ALGORITHM, "EAGLE3", DRAFTER, head), "reads layers [1, 5] of a model that has 2"),
        ((small, ALGORITHM, "EAGLE3", DRAFTER, tmp_path / "nothing"), "There is no folder"),
        ((small, ALGORITHM, "STANDALONE", DRAFTER, head), "holds an EAGLE-3 head"),
        ((small, ALGORITHM, "NEXTN", DRAFTER, head), "holds an EAGLE-3 head"),
        ((small, ALGORITHM, "STANDALONE", DRAFTER, SHAPES / "llama-3.2-1b"), "vocabulary has 128256 tokens"),
        ((small, ALGORITHM, "STANDALONE", DRAFTER, SHAPES / "whisper-small"), "is not a native decoder"),
        ((small, ALGORITHM, "STANDALONE", DRAFTER, small, "--tp-size", 2), "cannot be used with --tp-size"),
        ((QWEN, ALGORITHM, "STANDALONE", DRAFTER, SHAPES / "qwen3.5-0.8b"), "has recurrent layers"),
        ((small, ALGORITHM, "STANDALONE", DRAFTER, SHAPES / "gemma-4-e2b"), "looks each token up"),
        ((small, ALGORITHM, "NEXTN"), "have no MTP layer"),
        ((tuned, ALGORITHM, "NEXTN"), "has no mtp.* tensors"),
        ((QWEN, ALGORITHM, "NEXTN", DRAFTER, SHAPES / "qwen3.5-4b"), "is for a model of width 2560"),
        ((SHAPES / "whisper-small", ALGORITHM, "NEXTN"), "has no use for drafts"),
        ((hosted, ALGORITHM, "STANDALONE", DRAFTER, small), "run on transformers, and take no drafter"),
        ((small, ALGORITHM, "EAGLE"), "'NEXTN' or 'EAGLE3'"),
        ((QWEN, ALGORITHM, "NEXTN", "--speculative-eagle-topk", 4), "a chain, not a tree"),
    ]:
        with pytest.raises(OutpostError) as raised:
            names = (name.removeprefix("--").replace("-", "_") for name in flags[1::2])
            planned(flags[0], **dict(zip(names, flags[2::2], strict=True)))
        assert words in str(raised.value) and raised.value.fix


def test_a_tokenizer_of_the_same_size_with_other_tokens_is_refused(chatter_folder, tmp_path):
    shutil.copytree(chatter_folder, tmp_path, dirs_exist_ok=True)
    flags = ("plan", chatter_folder, "--recipe", "cpu", ALGORITHM, "STANDALONE", DRAFTER, tmp_path)
    assert report(*flags)["fits"]
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = dict(zip(sorted(tokenizer["model"]["vocab"]), range(1 << 20), strict=False))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "of the drafter's tokens are not the model's" in refusal(*flags)


def test_a_token_map_that_leads_outside_the_vocabulary_is_refused(tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=4)
    write_eagle(tmp_path / "head", changed=lambda tensors: tensors | {"d2t": tensors["d2t"] + 100})
    settings = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": tmp_path / "head"}
    with pytest.raises(OutpostError, match="does not lead to distinct tokens"):
        toolkit.start_engine(tmp_path, "cpu", skip_tokenizer_init=True, **settings)


def test_a_quantised_model_keeps_its_mtp_layer(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    add_mtp(source, write_checkpoint(source, "qwen3_5_text", **QWEN3_5))
    text = [Prompt(list(range(3, 35)))]
    quantize(read_spec(source), EngineConfig(str(source), quantization="int4"), text, text, output)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, output))
    assert all(after[name].equal(each) for name, each in before.items() if name.startswith("mtp."))
    with toolkit.start_engine(output, "cpu", skip_tokenizer_init=True, speculative_algorithm="NEXTN") as engine:
        reply = engine.generate(input_ids=[5, 6], sampling_params={"max_new_tokens": 6, "ignore_eos": True})
        assert engine.core.drafter.head and len(reply["output_ids"]) == 6


def test_a_container_is_given_the_drafters_folder(tmp_path):
    write_eagle(tmp_path)
    settings = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": tmp_path}
    asked = read_settings({"model_path": SHAPES / "qwen3-0.6b", "recipe": "cpu", **settings})
    launch = plan_launch(choose_target(asked), asked, "image", [], "host", None)
    assert launch.mounts[launch.arguments[launch.arguments.index(DRAFTER) + 1]] == tmp_path
