from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from engine.frontend.parameters import Handling, Sampling
from engine.frontend.query import Query
from tests.serving import droning, running, start_chatter, wait_until, wait_until_idle

LONG = 1500


@pytest.fixture(scope="module")
def narrow(chatter_folder):
    """Runs one request at a time, and queues three."""
    with start_chatter(chatter_folder, max_running_requests=1) as engine, running(engine, max_queued_requests=3) as it:
        yield it


class Crowd:
    """Sends requests in a known order: each has reached the engine, or waits at the gate, before the next is sent."""

    def __init__(self, server, pool, monkeypatch):
        self.server, self.pool, self.started, self.ended = server, pool, [], []
        dispatcher = server.engine.dispatcher
        start = dispatcher.start
        monkeypatch.setattr(dispatcher, "start", lambda *call: (start(*call), self.started.append(call[0][0]))[0])
        monkeypatch.setattr(dispatcher, "observers", [lambda reply, _: self.ended.append(reply.request.id)])

    def send(self, rid, tokens=1, **fields):
        body = {"text": "Hi", "rid": rid, "sampling_params": {"max_new_tokens": tokens}, **fields}
        count, admission = len(self.started), self.server.engine.admission
        future = self.pool.submit(self.server.http.post, "/generate", json=body)

        def waits():
            calls = list(admission._calls.values())
            return any(call.queries[0].id == rid and call.ticket.ask and not call.begun for call in calls)

        wait_until(lambda: future.done() or len(self.started) > count or waits())
        return future

    def block(self, **fields):
        future = self.send("blocker", LONG, **fields)
        wait_until(lambda: self.started[-1].delivered)
        return future

    def release(self):
        self.server.engine.dispatcher.abort_named("blocker")


@pytest.fixture
def gather(monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        yield lambda server: Crowd(server, pool, monkeypatch)


def test_only_the_newest_frame_waits_though_the_batch_has_room(server, gather):
    crowd = gather(server)
    with droning(server.engine):
        crowd.block(stream_key="door")
        frames = [crowd.send(f"frame{index}", stream_key="door", stream=True) for index in range(3)]
        assert crowd.send("other", stream_key="yard").result().status_code == 200
        assert (server.info("running_requests"), server.info("queued_requests")) == (1, 1)
        crowd.release()
        assert [frame.result().status_code for frame in frames] == [409, 409, 200]
    assert frames[0].result().json()["error"]["type"] == "superseded"
    assert crowd.ended == ["frame0", "frame1", "other", "blocker", "frame2"]


def test_a_full_queue_refuses_all_but_a_newer_frame(narrow, gather):
    crowd = gather(narrow)
    with droning(narrow.engine):
        crowd.block()
        queued = [crowd.send("a"), crowd.send("b"), crowd.send("old", stream_key="door")]
        refused = crowd.send("c").result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        queued.append(crowd.send("new", stream_key="door"))
        crowd.release()
        assert [each.result().status_code for each in queued] == [200, 200, 409, 200]
    wait_until_idle(narrow.engine)


def test_a_frame_that_was_overtaken_while_decoding_is_dropped(chatter):
    def start(arrived):
        query = Query("Hi", Sampling(max_new_tokens=LONG), Handling(stream_key="door"), arrived=arrived)
        return chatter.dispatcher.start(chatter.intake.prepare(query))

    with droning(chatter):
        newer, older = start(2.0), start(1.0)
        with pytest.raises(ValueError, match="newer request"):
            list(older)
        assert newer.replies[0].ended_at is None
        newer.abort()


def test_priority_orders_the_queue(narrow, gather):
    crowd = gather(narrow)
    with droning(narrow.engine):
        crowd.block()
        queued = [crowd.send(rid, priority=priority) for rid, priority in (("low", -1), ("plain", 0), ("high", 1))]
        crowd.release()
        assert [each.result().status_code for each in queued] == [200] * 3
    assert crowd.ended == ["blocker", "high", "plain", "low"]


def test_a_minute_of_waiting_outranks_any_priority():
    def rank(priority, arrived):
        return Query("Hi", Sampling(), Handling(priority=priority), arrived=arrived).rank

    assert rank(-(2**63), 0) < rank(2**63 - 1, 60.001)


def test_a_deadline_drops_a_request_queued_or_running(narrow, gather):
    crowd = gather(narrow)
    with droning(narrow.engine):
        crowd.block()
        with pytest.raises(openai.APIStatusError) as raised:
            narrow.openai.with_options(max_retries=2).chat.completions.create(
                model="any", messages=[{"role": "user", "content": "Hi"}], stream=True, extra_body={"deadline_ms": 50}
            )
        assert (raised.value.status_code, raised.value.type, len(crowd.ended)) == (408, "deadline_exceeded", 1)
        crowd.release()
        body = {"text": "Hi", "sampling_params": {"max_new_tokens": LONG}, "deadline_ms": 1000}
        first, *_, last = narrow.events("/generate", body)
        assert first["output_ids"]
        assert last["error"]["code"] == 408
        assert crowd.send("in time", 16, deadline_ms=60_000).result().status_code == 200
    wait_until_idle(narrow.engine)


def test_a_hopeless_deadline_costs_no_work(chatter_folder):
    with start_chatter(chatter_folder) as engine, droning(engine):
        engine.generate("Hi", {"max_new_tokens": 16})
        with pytest.raises(ValueError, match="deadline_ms"):
            engine.generate("Hi", {"max_new_tokens": LONG, "ignore_eos": True}, deadline_ms=5000)
        assert engine.dispatcher.generated_tokens == 16
