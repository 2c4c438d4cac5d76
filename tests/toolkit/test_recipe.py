from pathlib import Path

import pytest

from tests.toolkit.helpers import refusal, report, run
from toolkit.recipe import load_recipe

NAMES = ["cpu", "cuda", "gb200", "h100", "orin", "orin-jp7", "thor", "x86-sm89"]


@pytest.fixture
def recipe_file(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def test_lists_the_eight():
    assert [recipe["name"] for recipe in report("recipes")["recipes"]] == NAMES
    assert [line.split()[0] for line in run("recipes").stdout.splitlines()[1:]] == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_shown_recipe_is_a_recipe_file(name, recipe_file):
    again = load_recipe(recipe_file(run("recipes", name).stdout))
    assert again.model_dump(exclude={"extends"}) == load_recipe(name).model_dump(exclude={"extends"})


def test_format_1_still_opens():
    recipe = load_recipe(str(Path(__file__).parent / "samples" / "recipe-format-1.yaml"))
    assert (recipe.name, recipe.cuda, recipe.architectures) == ("rover", "12.6", ("87",))
    assert (recipe.memory.reserve, recipe.memory.fraction, recipe.settings.port) == (2 << 30, 0.8, 8000)
    assert recipe.boards["rover"].settings.context_length == 4096


def test_mappings_merge_lists_replace_and_null_removes(recipe_file):
    recipe_file("extends: orin\nmemory: {reserve: 1GiB}\nconstraints: [numpy<1.26]", "fleet.yaml")
    recipe = load_recipe(recipe_file("extends: fleet.yaml\nmemory: {kv_limit: null}\nboards: {orin-nx-8gb: {sms: 4}}"))
    assert (recipe.name, recipe.constraints) == ("mine", ("numpy<1.26",))
    assert (recipe.memory.reserve, recipe.memory.unified, recipe.memory.kv_limit) == (1 << 30, True, None)
    assert (recipe.boards["orin-nx-8gb"].sms, recipe.boards["orin-nx-8gb"].modules) == (4, ("p3767-0001",))


def test_a_home_that_does_not_exist_is_a_missing_file():
    assert "No such file" in refusal("recipes", "~absent/mine.yaml", status=2)
    assert "No such file" in refusal("chat", "--image", "~absent/a.png", "Hello")


def test_a_section_that_is_left_empty_keeps_what_it_inherits(recipe_file):
    text = "extends: orin\nmemory:\n  # reserve: 2GiB\nsettings:\n  # quantization: int4\nboards:\ntorch:\n"
    assert load_recipe(recipe_file(text)) == load_recipe(recipe_file("extends: orin"))
    assert load_recipe(recipe_file("extends: orin\nboards: null")).boards == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_takes_files_as_people_write_them(recipe_file, encoding):
    text = "---\r\nextends: orin  # é\r\ncuda: 12.10\r\narchitectures: [8.7, sm_90a]\r\nsettings:\r\ncontainer:\r\n"
    recipe = load_recipe(recipe_file(text.encode(encoding)))
    assert (recipe.cuda, recipe.architectures) == ("12.10", ("87", "90a"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extends: orin\narchitecture: [87]", ["'architecture'", "'architectures'"]),
        ("extends: orin\nmemory: {resreve: 1GiB}", ["'memory.resreve'", "'reserve'"]),
        ("extends: orin\nboards: {orin-nx-8gb: {settings: {prot: 1}}}", ["orin-nx-8gb.settings.prot", "'port'"]),
        ("extends: orin\nmemory: {fraction: lots}", ["'memory.fraction'", "'lots'", "number"]),
        ("extends: orin\nmemory: {fraction: true}", ["'memory.fraction'"]),
        ("extends: orin\nmemory: {reserve: '1,5GiB'}", ["'memory.reserve'", "5GiB"]),
        ("extends: orin\nmemory: {reserve: 3000}", ["'memory.reserve'", "unit"]),
        ("extends: orin\nmemory: {reserve: 1.5}", ["'memory.reserve'", "unit"]),
        ("extends: orin\nmemory: {reserve: '0.5'}", ["'memory.reserve'", "unit"]),
        ("extends: orin\nmemory: {reserve: yes}", ["'memory.reserve'", "5GiB"]),
        ("extends: orin\nsettings: {memory: ''}", ["'settings.memory'", "5GiB"]),
        ("extends: orin\nmemory: 5GiB", ["'memory'", "mapping"]),
        ("extends: orin\narchitectures: 87", ["'architectures'", "list"]),
        ("extends: orin\narchitectures: [72]", ["architectures", "from 80 up"]),
        ("extends: orin\nbackends: [cdua]", ["'cdua'", "'cuda'"]),
        ("extends: orin\nconstraints: ['numpy <<2']", ["constraints"]),
        ("extends: orin\nsettings: {recipe: thor}", ["'settings'"]),
        ("extends: orin\ncuda: null", ["'cuda' is missing"]),
        ("extends: orni", ["'extends'", "'orin'"]),
        ("extneds: orin", ["'extneds'", "'extends'"]),
        ("device: cpu", ["is missing"]),
        ("settings: {port: 8000}", ["'device' is missing", "`extends: orin`", "thor"]),
        ("extends: orin\nboards: {rover: {sms: 8}}", ["'boards.rover.memory' is missing", "Fix: Add it.\n"]),
        ("extends: orin\nboards: {orin-nano-8g: {sms: 8}}", ["'orin-nano-8gb'"]),
        ("extends: mine.yaml", ["extends itself"]),
        ("extends: orin\ncuda: 12.6\ncuda: 13.0", ["line 3", "'cuda'"]),
        ("format: 2\nextends: orin", ["format 2", "Upgrade"]),
        ("extends: [orin", ["line"]),
        ("", ["mapping"]),
    ],
)
def test_a_fault_gets_its_file_key_and_fix(recipe_file, text, words):
    message = refusal("recipes", recipe_file(text), status=2)
    assert all(word in message for word in ["mine.yaml", *words]), message


def test_an_unknown_name_gets_the_nearest():
    assert "'orin-jp7'" in refusal("recipes", "orin_jp7", status=2)
    assert "absent.yaml" in report("recipes", "absent.yaml", status=2)["error"]["message"]


def test_a_users_settings_win_over_inherited_boards_and_a_key_is_not_shown(tmp_path):
    path = tmp_path / "rover.yaml"
    path.write_text("extends: orin\nsettings: {model_path: mine, max_pixels: 200000, api_key: hunter2}")
    for board in ("orin-nano-4gb", "orin-nano-8gb"):
        settings = report("serve", "--dry-run", "--recipe", path, "--board", board)["settings"]
        assert (settings["model_path"], settings["max_pixels"], settings["quantization"]) == ("mine", 200000, "none")
    assert "hunter2" not in str(report("recipes", path))
