"""`toolkit eval`, and calibration on the same file."""

import json
import shutil

import pytest
import torch

import toolkit
from engine.errors import OutpostError
from engine.quantize.cases import read_cases
from engine.text.template import load_template
from tests.checkpoints import write_checkpoint
from tests.quantized import write_awq
from tests.toolkit.helpers import refusal, report, run
from tests.vision import Tiny, make_tokenizer, picture
from toolkit.evaluate import divergence, is_right

SMALL = ("--max-tokens", 4, "--context-length", 256)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"), "qwen3_vl")


def write_cases(folder, count=2, **fields):
    for index in range(count):
        picture(128, 96, index).save(folder / f"{index}.png")
    lines = [{"prompt": f"What is in picture {index}?", "images": [f"{index}.png"], **fields} for index in range(count)]
    (folder / "cases.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "cases.jsonl"


def test_the_original_answers_as_transformers_and_fewer_bits_stray_further(tiny, tmp_path):
    cases = write_cases(tmp_path)
    same, int8, int4 = (
        report("eval", cases, tiny.folder, "--compare", to, *SMALL) for to in (tiny.folder, "int8", "int4")
    )
    assert (same["agreement"], same["top_token_agreement"], same["tokens"]) == (1, 1, 8)
    assert same["kl"] < 1e-5 < int8["kl"] < int4["kl"]
    assert int4["compared"]["weights_bytes"] < int4["original"]["weights_bytes"]
    assert int4["original"]["accuracy"] is None

    chat = f"<|im_start|>user\n{tiny.image}What is in picture 0?<|im_end|>\n<|im_start|>assistant\n"
    inputs, tokens = tiny.inputs(chat, [picture(128, 96, 0)]), []
    for _ in range(4):
        tokens.append(int(tiny.logprobs(inputs, [*tokens, 0])[-1].argmax()))
    answer = same["answers"][0]["original"]
    assert answer == tiny.tokenizer.decode(tokens, skip_special_tokens=True) != same["answers"][1]["original"]

    cases = write_cases(tmp_path, expected=["something else", answer])
    shown = run("eval", cases, tiny.folder, *SMALL).stdout
    assert "50.0% of 2 right" in shown and "Line 2" in shown and "Line 1" not in shown


def test_a_quantised_checkpoint_is_reported_as_stored_and_not_compared_with_itself(tmp_path):
    folder, cases = tmp_path / "awq", write_cases(tmp_path, images=[])
    write_awq(folder, write_checkpoint(folder))
    make_tokenizer().save_pretrained(folder)
    assert report("eval", cases, folder, *SMALL)["original"]["quantization"] == "4-bit awq"
    assert "with itself" in refusal("eval", cases, folder, "--compare", "int4", status=2)


def test_a_models_default_penalties_do_not_change_its_answers(tiny, tmp_path):
    cases, other = write_cases(tmp_path, images=[]), shutil.copytree(tiny.folder, tmp_path / "other")
    (other / "generation_config.json").write_text('{"presence_penalty": -2, "frequency_penalty": -2}')
    assert report("eval", cases, tiny.folder, "--compare", other, *SMALL)["agreement"] == 1


def test_both_models_keep_to_the_shorter_context(tmp_path):
    for name, context in (("long", 256), ("short", 40)):
        write_checkpoint(tmp_path / name, max_position_embeddings=context)
        make_tokenizer().save_pretrained(tmp_path / name)
    models = tmp_path / "long", "--compare", tmp_path / "short"
    compared = report("eval", write_cases(tmp_path, 1, images=[], prompt="Hi"), *models, "--max-tokens", 100)
    assert compared["agreement"] == 1 and 0 < compared["tokens"] < 40
    message = refusal("eval", write_cases(tmp_path, 1, images=[], prompt="Hi " * 40), *models)
    assert "line 1" in message and "context of 40" in message


def test_kl_is_exact_on_whole_distributions_and_no_higher_on_parts():
    before, after = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).double().softmax(1)
    exact = float((before * (before / after).log()).sum())
    assert divergence(dict(enumerate(before.tolist())), dict(enumerate(after.tolist()))) == pytest.approx(exact)
    assert 0 < divergence(dict(enumerate(before[:20].tolist())), dict(enumerate(after[:30].tolist()))) < exact


def test_an_answer_is_right_only_as_a_whole():
    assert is_right(' "Open  Door".\n', ["closed", "open door"])
    assert is_right("\u201cYes.\u201d", ["yes"]) and is_right("oui", ["\u00ab Oui \u00bb"])
    assert not any(is_right(answer, ["5"]) for answer in ("-5", ".5", "15", "not 5"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "answer": "b"}', "line 3: answer"),
        ('{"prompt": "a", "images": "gone.jpg"}', "line 3: there is no file"),
        ("{'prompt': 'a'}", "line 3: Invalid JSON"),
        ('{"expected": "a"}', "line 3: prompt"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path, good = tmp_path / "cases.jsonl", '\ufeff{"prompt": "a\u2028b", "expected": 0, "images": null}\r\n\r\n'
    path.write_text(good)
    assert [(case.prompt, case.expected) for case in read_cases(path)] == [("a\u2028b", ("0",))]
    path.write_text(good + line)
    with pytest.raises(OutpostError, match=cause):
        read_cases(path)


def test_a_picture_that_is_none_names_its_line(tiny, tmp_path):
    cases = write_cases(tmp_path)
    (tmp_path / "1.png").write_text("words")
    assert "cases.jsonl, line 2" in refusal("eval", cases, tiny.folder, *SMALL)


def test_calibration_sees_the_pictures_as_the_engine_does(tiny, tmp_path):
    """The cases are alike, so the KL of the one that is held out can be worked out from the served models."""
    path = write_cases(tmp_path, count=1, expected="a door")
    path.write_text(path.read_text() * 8)
    made = report("quantize", tiny.folder, "--output", tmp_path / "q4", "--calibration", path)
    logits = []
    for folder in (tiny.folder, tmp_path / "q4"):
        with toolkit.start_engine(folder, context_length=256) as engine:
            case, decoder = read_cases(path)[0], engine.core.runner.decoder
            prompt = case.tokenize(engine.intake, load_template(engine.tokenizer), "a door")
            engine.generate(None, {"max_new_tokens": 1}, input_ids=prompt.tokens, image_data=case.image_data())
            with torch.inference_mode():
                decoder.logits(decoder.hidden[: len(prompt.tokens)], out := torch.empty(len(prompt.tokens), 320))
        (span,) = prompt.spans
        logits.append(torch.cat((out[: span.start], out[span.end :])).log_softmax(1))
    served = (logits[0].exp() * (logits[0] - logits[1])).sum(1).mean()
    assert made["kl"] == pytest.approx(float(served), rel=0.25)  # The served tower is in 8 bits.
