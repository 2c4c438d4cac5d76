import json

from typer.testing import CliRunner

from tests.serving import droning, running
from toolkit.bench.http import percentiles
from toolkit.cli.app import app


def bench(url, *flags):
    return CliRunner().invoke(app, ["bench", "--url", url, "--requests", "6", "--output-tokens", "5", *flags])


def test_a_load_is_counted_and_timed(server):
    with droning(server.engine):  # 20 ms a token at the least
        report = json.loads(bench(server.url, "--concurrency", "2", "--input-tokens", "50", "--json").stdout)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (6, 0, 30)
    assert 6 * 50 < report["prompt_tokens"] < 6 * 100
    assert 20 <= report["first_token_ms"]["p50"] < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    assert "first token, ms" in bench(server.url).stdout


def test_refused_requests_fail_the_run(chatter):
    with running(chatter, max_queued_requests=0) as server, droning(chatter):
        result = bench(server.url, "--requests", "24", "--concurrency", "24", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["completed"] + report["failed"]) == (1, 24)
    assert report["errors"] == {"503: The queue is full. Try again shortly.": report["failed"]}


def test_percentiles_are_by_nearest_rank():
    assert percentiles([None, *range(200, 0, -1)]) == {"p50": 100, "p90": 180, "p99": 198}
    assert percentiles([7]) == {"p50": 7, "p90": 7, "p99": 7}
    assert percentiles([]) == {}
