from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving import droning, running, wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def test_generate_whole_and_streamed(server):
    body = {"text": "Hello", "sampling_params": GREEDY, "lora_path": None, "return_routed_experts": False, "what": 1}
    response = server.http.put("/generate", json=body | {"rid": "mine"})
    whole = response.json()
    assert "\n" not in response.text
    assert whole["text"] == server.engine.tokenizer.decode(whole["output_ids"])
    expected = {"id": "mine", "prompt_tokens": 1, "completion_tokens": 6, "cached_tokens": 0}
    assert expected.items() <= whole["meta_info"].items()
    assert whole["meta_info"]["e2e_latency"] > 0
    assert server.events("/generate", body)[-1]["output_ids"] == whole["output_ids"]
    batch = server.http.post("/generate", json={"input_ids": [[5], [6, 7]], "rid": ["a", "b"]}).json()
    assert [(each["meta_info"]["id"], each["meta_info"]["prompt_tokens"]) for each in batch] == [("a", 1), ("b", 2)]


@pytest.mark.parametrize("incremental", [False, True])
def test_events_are_cumulative_unless_the_server_says_otherwise(chatter, incremental):
    with running(chatter, incremental_streaming_output=incremental) as server, droning(chatter):
        events = server.events("/generate", {"text": "Hi", "sampling_params": GREEDY})
    counts = [event["meta_info"]["completion_tokens"] for event in events]
    assert len(counts) > 1
    assert [event["meta_info"]["finish_reason"] for event in events[:-1]] == [None] * (len(events) - 1)
    lengths = [len(event["output_ids"]) for event in events]
    assert sum(lengths) == counts[-1] == 6 if incremental else lengths == counts


def test_information_under_old_and_new_names(server):
    for name in ("model_info", "server_info"):
        assert server.http.get(f"/{name}").json().keys() == server.http.get(f"/get_{name}").json().keys()
    assert server.http.get("/model_info").json()["tokenizer_path"] == server.engine.config.model_path
    info = server.http.get("/server_info").json()
    assert set(info["backends"].values()) == {"reference"}
    assert info["weights_bytes"] > 0
    assert info["max_total_num_tokens"] == 4096
    assert info["internal_states"][0]["used_kv_tokens"] == info["running_requests"] == info["queued_requests"] == 0
    for path in ("/health", "/health_generate", "/ready"):
        response = server.http.get(path)
        assert (response.status_code, response.text) == (200, "")


def test_tokenize_and_back(server):
    for text in ("Hello 🦊", ["One", "Two words"]):
        tokens = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
        assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"text": text}


def test_abort_matches_exactly_and_flush_waits_its_turn(server):
    def generate(rid):
        body = {"input_ids": [7] * 40, "rid": rid, "sampling_params": {"max_new_tokens": 1500}}
        return server.http.post("/generate", json=body).json()["meta_info"]

    with droning(server.engine), ThreadPoolExecutor() as pool:
        one, ten = pool.submit(generate, "cam1"), pool.submit(generate, "cam10")
        wait_until(lambda: server.info("running_requests") == 2)
        assert server.http.post("/flush_cache").status_code == 400
        for body in ({"rid": ""}, {"rid": "nobody"}, {"rid": "cam1"}):
            assert server.http.post("/abort_request", json=body).status_code == 200
        assert one.result()["finish_reason"]["type"] == "abort"
        assert server.info("running_requests") == 1
        server.http.post("/abort_request", json={"abort_all": True})
        assert ten.result()["finish_reason"]["type"] == "abort"
    assert server.info("cached_kv_tokens") > 0
    assert server.http.post("/flush_cache?timeout=10").text.startswith("Cache flushed.")
    assert server.info("cached_kv_tokens") == 0
