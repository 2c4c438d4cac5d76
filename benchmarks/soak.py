"""Starts a server with a small KV pool, treats it roughly, and checks that nothing is lost or kept.

    python benchmarks/soak.py MODEL [--requests 10000] [--clients 64] [flags for `toolkit serve`]

Prints a JSON report, and exits 1 if it lists any problem. Pictures are sent if the model takes them.
"""

import argparse
import base64
import io
import json
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from PIL import Image

CHAT = "/v1/chat/completions"
SERVE_FLAGS = ["--port", "0", "--max-total-tokens", "1024", "--context-length", "1024", "--max-running-requests", "32"]
ALLOWED_GROWTH_MIB = 32
WORDS = ["door", "gate", "van", "parcel", "left", "red", "night", "open", "fox", "naïve", "世界", "🦊"]
BAD_FIELDS = [{"temperature": -1}, {"max_tokens": 10**6}, {"messages": []}, {"regex": "("}, {"logit_bias": {"-1": 1}}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Visit:
    """One request, drawn from its number. Each method checks all that its kind of request should get."""

    def __init__(self, port: int, number: int) -> None:
        self.draw = draw = random.Random(number)
        self.connection = HTTPConnection("127.0.0.1", port, timeout=300)
        self.tokens = draw.randint(1, 48)
        shared = " ".join(random.Random(number % 7).choices(WORDS[:8], k=24))
        self.text = f"{shared} {' '.join(draw.choices(WORDS, k=draw.randint(1, 24)))}"

    def send(self, content: Any = None, **fields: Any) -> None:
        body = {"messages": [{"role": "user", "content": content or self.text}], "max_tokens": self.tokens}
        body |= {"ignore_eos": True, "temperature": self.draw.choice([0, 0.8]), **fields}
        self.connection.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})

    def answer(self, *statuses: int) -> Any:
        response = self.connection.getresponse()
        body = json.load(response)
        assert response.status in statuses, f"status {response.status}: {body}"
        return body

    def whole(self, content: Any = None, dropped: int = 200, **fields: Any) -> None:
        self.send(content, **fields)
        if "error" not in (body := self.answer(200, dropped)):
            assert body["usage"]["completion_tokens"] == self.tokens * fields.get("n", 1), body

    def choices(self) -> None:
        self.whole(n=2, logprobs=True, top_logprobs=2, priority=self.draw.randint(-2, 2))

    def deadline(self) -> None:
        self.whole(dropped=408, deadline_ms=self.draw.choice([5, 100, 2000]))

    def camera(self) -> None:
        self.whole(dropped=409, stream_key=self.draw.choice(["front", "back"]))

    def streamed(self) -> None:
        self.send(stream=True, stream_options={"include_usage": True})
        *_, usage, done, _ = self.connection.getresponse().read().split(b"\n\n")
        assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (self.tokens, b"data: [DONE]"), usage

    def stopped(self) -> None:
        self.send(stop="e")
        assert "e" not in self.answer(200)["choices"][0]["message"]["content"]

    def structured(self) -> None:
        self.send(json_schema=SCHEMA, max_tokens=32)
        assert json.loads(self.answer(200)["choices"][0]["message"]["content"]) in ({"ok": True}, {"ok": False})

    def bad_field(self) -> None:
        self.send(**self.draw.choice(BAD_FIELDS))
        self.answer(400)

    def leave_waiting(self) -> None:
        self.send(max_tokens=400, stream=self.draw.random() < 0.5)
        time.sleep(self.draw.random() / 5)

    def leave_reading(self) -> None:
        self.send(max_tokens=400, stream=True)
        with self.connection.getresponse() as response:
            assert response.readline().startswith(b"data: {")

    def picture(self) -> None:
        self.whole(self._with_picture(self._png(self.draw.randrange(self.draw.choice([4, 10**9])))))

    def bad_picture(self) -> None:
        self.send(self._with_picture(self._png(0)[:200]))
        self.answer(400)

    def _with_picture(self, data: bytes) -> list[dict[str, Any]]:
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": self.text}]

    @staticmethod
    def _png(seed: int) -> bytes:
        draw, file = random.Random(seed), io.BytesIO()
        size = (draw.randint(28, 112), draw.randint(28, 112))
        Image.frombytes("RGB", size, draw.randbytes(size[0] * size[1] * 3)).save(file, "PNG")
        return file.getvalue()


KINDS: list[Callable[[Visit], None]] = [
    *[Visit.whole, Visit.streamed] * 4,
    *(Visit.choices, Visit.deadline, Visit.camera, Visit.stopped, Visit.structured),
    *(Visit.bad_field, Visit.leave_waiting, Visit.leave_reading),
]
PICTURE_KINDS: list[Callable[[Visit], None]] = [*[Visit.picture] * 4, Visit.bad_picture]


def get(port: int, path: str) -> str:
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def metrics(port: int) -> dict[str, float]:
    lines = (line.rpartition(" ") for line in get(port, "/metrics").splitlines() if not line.startswith("#"))
    return {name.removeprefix("outpost_"): float(value) for name, _, value in lines}


def memory_mib(port: int) -> dict[str, int]:
    used = {"host": round(metrics(port)["process_resident_memory_bytes"] / 2**20)}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        if (first := subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]).isdigit():
            used["gpu"] = int(first)
    return used


def soak(port: int, requests: int, clients: int) -> dict[str, Any]:
    kinds = KINDS + (PICTURE_KINDS if json.loads(get(port, "/model_info"))["has_image_understanding"] else [])
    problems, memory, began = [], [], time.monotonic()

    def run(number: int) -> str:
        visit = Visit(port, number)
        kind = visit.draw.choice(kinds)
        with closing(visit.connection):
            try:
                kind(visit)
            except (AssertionError, OSError, HTTPException, ValueError, LookupError) as error:
                problems.append(f"Request {number}, {kind.__name__}: {error!r}"[:400])
        return kind.__name__

    sent: Counter[str] = Counter()
    with ThreadPoolExecutor(clients) as pool:
        for done, name in enumerate(pool.map(run, range(requests)), 1):
            sent[name] += 1
            if done % max(requests // 10, 1) == 0:
                memory.append(memory_mib(port))
                print(f"{done} requests, {len(problems)} problems, {memory[-1]} MiB", file=sys.stderr)

    held = ("running_requests", "queued_requests", "used_kv_tokens")
    give_up = time.monotonic() + 10
    while any(map((final := metrics(port)).get, held)) and time.monotonic() < give_up:
        time.sleep(0.1)
    problems += [f"{name} ends at {final[name]:g}." for name in held if final[name]]
    if not final["preemptions_total"]:
        problems.append("No request was preempted: lower --max-total-tokens.")
    series = {where: [sample[where] for sample in memory] for where in memory[0]}
    for where, values in series.items():
        # Caches and allocators get the first half to fill.
        if (growth := values[-1] - max(values[: (len(values) + 1) // 2])) > ALLOWED_GROWTH_MIB:
            problems.append(f"The {where}'s memory grew by {growth} MiB in the second half.")
    return {
        "seconds": round(time.monotonic() - began, 1),
        "sent": dict(sent),
        "outcomes": {name.split('"')[1]: int(n) for name, n in final.items() if name.startswith("requests_total")},
        "preemptions": int(final["preemptions_total"]),
        "memory_mib": series,
        "problems": problems,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    options, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "toolkit", "serve", options.model, *SERVE_FLAGS, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if serving := re.match(r"Serving .*:(\d+)$", line):
                    break
            else:
                return 1
            logged: list[str] = []
            reader = threading.Thread(target=logged.extend, args=(server.stderr,))
            reader.start()
            report = soak(int(serving[1]), options.requests, options.clients)
            server.terminate()
            if status := server.wait(60):
                report["problems"].append(f"The server exited with status {status}.")
            reader.join()
            sys.stderr.writelines(logged)
            if any(line.startswith("Traceback") for line in logged):
                report["problems"].append("The server logged a traceback.")
        finally:
            server.kill()
    print(json.dumps(report, indent=2))
    return int(bool(report["problems"]))


if __name__ == "__main__":
    raise SystemExit(main())
