import json

import pytest

import toolkit
from tests.checkpoints import write_checkpoint
from tests.toolkit.helpers import SHAPES, refusal, report, run
from tests.toolkit.machines import GIB, H200, MIB, ORIN_DRIVER, ORIN_NANO, RTX_4090, driver, meminfo
from toolkit.recipe import builtin_recipes, load_recipe

SMALL = SHAPES / "qwen3-0.6b"
PARTS = ("weights", "kv", "activations", "graphs", "requests", "overhead")


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_planned_weights_are_what_loads(tmp_path, family, quantization):
    model = write_checkpoint(tmp_path, family, tie_word_embeddings=family == "qwen2")
    planned = report("plan", tmp_path, "--recipe", "cpu", "--quantization", quantization)["weights_bytes"]
    with toolkit.start_engine(tmp_path, "cpu", quantization=quantization, skip_tokenizer_init=True) as engine:
        assert planned == pytest.approx(engine.core.weights_bytes, rel=0.02)
    if quantization == "none":
        assert planned == 4 * model.num_parameters()


def test_unified_memory_is_planned_from_memavailable(tree):
    """Neither MemFree, nor CUDA's free figure, nor swap has a say."""
    files = ORIN_NANO | meminfo(7620, 6000) | driver("Orin", (8, 7), (12, 6), 7620, free=96, integrated=True)
    plan = report("plan", SMALL, "--sysroot", tree(files))
    assert plan["budget_bytes"] == 6000 * MIB - load_recipe("orin").memory.reserve
    assert plan["peak_bytes"] == sum(plan[f"{part}_bytes"] for part in PARTS) <= plan["budget_bytes"]
    assert plan["kv_bytes"] == pytest.approx(plan["kv_tokens"] * 2 * 28 * 8 * 128 * 2, rel=0.001)
    assert plan["context_length"] == plan["kv_tokens"] < 32768


def test_memory_is_a_ceiling_that_gets_used_but_cannot_add_any(tree):
    nano = tree(ORIN_NANO)
    plan = report("plan", SMALL, "--sysroot", nano, "--memory", "4GiB")
    assert plan["budget_bytes"] == 4 * GIB and 0 <= 4 * GIB - plan["peak_bytes"] < 4 * MIB
    assert report("plan", SMALL, "--sysroot", nano, "--memory", "64GiB")["budget_bytes"] < 6220 * MIB


def test_the_fraction_is_of_free_memory_for_weights_and_kv(tree):
    plan = report("plan", SMALL, "--sysroot", tree(RTX_4090), "--mem-fraction-static", "0.5")
    free_once_started = (24563 - 500) * MIB - plan["overhead_bytes"]
    assert plan["weights_bytes"] + plan["kv_bytes"] == pytest.approx(0.5 * free_once_started, rel=0.005)


def test_max_total_tokens_caps_the_pool_but_not_the_budget(tree):
    nano = tree(ORIN_NANO)
    assert report("plan", SMALL, "--sysroot", nano, "--max-total-tokens", 4096)["kv_tokens"] == 4096
    plan = report("plan", SMALL, "--sysroot", nano, "--max-total-tokens", 10**6)
    assert plan["peak_bytes"] <= plan["budget_bytes"] and "--max-total-tokens" in plan["notes"][0]


def test_a_recipe_can_force_unified_accounting(tree, tmp_path):
    (tmp_path / "unified.yaml").write_text("extends: h100\nmemory: {unified: true}")
    flags = ("plan", SMALL, "--sysroot", tree(H200), "--max-total-tokens", 4096)
    apart, together = report(*flags), report(*flags, "--recipe", tmp_path / "unified.yaml")
    assert together["peak_bytes"] > apart["peak_bytes"] + load_recipe("h100").memory.host_overhead
    assert together["budget_bytes"] < 64000 * MIB < apart["budget_bytes"]


@pytest.mark.parametrize(
    ("shape", "flags", "remedy"),
    [
        ("qwen2.5-3b", "--board orin-nano-8gb", "--quantization int4"),
        ("qwen3-0.6b", "--board orin-nano-8gb --reserve 2GiB --context-length 32768", "--context-length"),
        ("qwen3-0.6b", "--board orin-nano-8gb --memory 1GiB", "--memory"),
        ("qwen3-0.6b", "--board orin-nano-8gb --reserve 5GiB", "--reserve"),
        ("qwen3-1.7b", "--board orin-nano-8gb --runtime torch --context-length 8192", "--runtime"),
        ("qwen2.5-7b", "--board rtx-4090 --mem-fraction-static 0.3", "--mem-fraction-static"),
    ],
)
def test_every_remedy_fits(shape, flags, remedy):
    command = ("plan", SHAPES / shape, *flags.split())
    plan = report(*command, status=1)
    assert not plan["fits"] and any(remedy in advice for advice in plan["would_fit"])
    for advice in plan["would_fit"]:
        assert report(*command, *advice.removeprefix("Pass ").rstrip(".").split())["fits"]


def test_a_70b_model_is_refused_with_the_arithmetic(tmp_path, pretend, monkeypatch):
    config = json.loads((SHAPES / "llama-3.2-1b/config.json").read_text())
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 128, "tie_word_embeddings": False}))
    pretend(ORIN_NANO | ORIN_DRIVER)
    monkeypatch.setattr("engine.specs.hub.ModelSource.fetch", lambda *_: pytest.fail("weights were fetched"))
    message = refusal("serve", tmp_path, "--port", 0)
    assert all(words in message for words in ("weights 131.4", "the budget is", "billion", "agx-orin-64gb")), message


def test_speed_is_projected_from_the_lower_of_two_limits(tree):
    def speed(mhz):
        clock = {"sys/class/devfreq/17000000.gpu/max_freq": f"{mhz}000000"}
        return report("plan", SMALL, "--sysroot", tree(ORIN_NANO | ORIN_DRIVER | clock))["projected_tokens_per_second"]

    assert speed(306) < 8 * 306e6 * 16 / 1.19e9 < speed(918) == speed(1020) < 102e9 / 1.19e9
    assert "not measured" in run("plan", SMALL, "--board", "orin-nano-8gb").stdout


def test_a_split_head_is_projected_to_be_faster_and_only_on_a_gpu():
    def plans(*flags):
        shape = SHAPES / "qwen3-1.7b"
        return [report("plan", shape, "--quantization", "int4", "--output-head", head, *flags) for head in heads]

    heads = ("whole", "split")
    whole, split = plans("--board", "orin-nano-8gb")
    assert split["weights_bytes"] - whole["weights_bytes"] == 151_936 * 2048 // 64 * 2  # a second scale for each group
    assert 1.1 < split["projected_tokens_per_second"] / whole["projected_tokens_per_second"] < 1.16
    whole, split = plans("--recipe", "cpu")
    assert split["weights_bytes"] == whole["weights_bytes"]


def test_a_pictures_time_is_projected_from_the_boards_arithmetic(tree):
    def milliseconds(*flags, model=SHAPES / "qwen3-vl-2b"):
        return report("plan", model, "--quantization", "int4", "--max-pixels", 400_000, *flags)["projected_picture_ms"]

    # The tower and the prefill are 2.3 TFLOP, and a Nano's tensor cores do 16.7 a second.
    nano = milliseconds("--board", "orin-nano-8gb")
    assert 2300 / 16.7 < nano < 3 * 2300 / 16.7
    assert milliseconds("--board", "agx-orin-64gb") < nano / 2
    assert milliseconds("--board", "orin-nano-8gb", "--disable-int8-arithmetic") > nano
    slowed = {"sys/class/devfreq/17000000.gpu/max_freq": "306000000"}
    assert milliseconds("--sysroot", tree(ORIN_NANO | ORIN_DRIVER | slowed)) > 2.5 * nano
    assert milliseconds("--board", "orin-nano-8gb", model=SMALL) is None
    assert milliseconds("--board", "orin-nano-8gb", "--context-length", 128) is None
    assert milliseconds("--board", "thor-t5000") is None


def test_wrong_usage(tree):
    assert "'orin-nano-8gb'" in refusal("plan", SMALL, "--board", "orin-nano8gb", status=2)
    assert "32768" in refusal("plan", SMALL, "--context-length", 10**6, status=2)
    assert "--board" in refusal("plan", SMALL, "--recipe", "orin", "--sysroot", tree(meminfo(8000)), status=2)


def test_every_board_can_be_planned_for():
    for recipe in builtin_recipes():
        for board in recipe.boards:
            flags = ("--recipe", recipe.name, "--board", board, "--quantization", "int4", "--skip-tokenizer-init")
            assert report("plan", SHAPES / "qwen2.5-0.5b", *flags)["projected_tokens_per_second"] > 20


def test_a_plan_counts_one_ranks_share(tree):
    def plans(*flags):
        return [report("plan", SHAPES / "qwen2.5-7b", "--max-total-tokens", 4096, *flags, "--tp", n) for n in (1, 2)]

    one, two = plans("--board", "h200")
    tables = 2 * 152064 * 3584 * 2  # every rank has the embedding and the head
    assert two["weights_bytes"] - tables == pytest.approx((one["weights_bytes"] - tables) / 2, rel=0.001)
    assert two["kv_bytes"] == pytest.approx(one["kv_bytes"] / 2, rel=0.001)
    assert two["budget_bytes"] == one["budget_bytes"]
    alone, sharing = plans("--sysroot", tree(H200))
    assert sharing["budget_bytes"] <= alone["budget_bytes"] / 2
    assert "one rank only" in refusal("deploy", "compose", SMALL, "--recipe", "h100", "--tp", 2, status=2)


def test_the_pool_for_requests_keeps_no_model_out_and_grows_with_what_is_spare(tree, monkeypatch):
    def plan(*flags, status=0):
        return report("plan", SMALL, "--recipe", "cpu", "--sysroot", tree(meminfo(32000)), *flags, status=status)

    least = plan("--memory", "1MiB", status=1)
    with monkeypatch.context() as no_pool:
        for module in ("toolkit.plan", "toolkit.pool"):
            no_pool.setattr(f"{module}.LEAST_POOL_BYTES", 0)
        assert plan("--memory", "1MiB", status=1)["peak_bytes"] == least["peak_bytes"]
    assert plan("--memory", least["peak_bytes"])["requests_bytes"] == 96 * MIB
    assert plan("--memory", least["peak_bytes"] + 100 * MIB, "--max-total-tokens", 1024)["requests_bytes"] >= 196 * MIB
    roomy = plan("--memory", "8GiB", "--context-length", 4096, "--max-running-requests", 64)
    assert roomy["requests_bytes"] == pytest.approx(8 * GIB / 16, rel=0.02) and roomy["peak_bytes"] <= 8 * GIB
    discrete = report("plan", SMALL, "--sysroot", tree(RTX_4090))
    assert discrete["peak_bytes"] == sum(discrete[f"{part}_bytes"] for part in PARTS if part != "requests")


@pytest.mark.parametrize("limit", [("--memory", "2GiB"), ("--mem-fraction-static", 0.3)], ids=str)
def test_advice_that_needs_a_limit_lifted_says_so(limit):
    said = run("plan", SHAPES / "qwen2.5-7b", "--board", "orin-nano-8gb", *limit).output
    assert f"Lift the limit: it fits orin-nano-8gb with --quantization int4 and no {limit[0]}." in said
    assert "7.6 billion" not in said
