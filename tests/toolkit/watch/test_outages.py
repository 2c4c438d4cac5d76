"""Each thing that a watch depends on is killed, and started again."""

import signal
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from tests.toolkit.helpers import COMMAND
from tests.toolkit.watch.rig import Camera, Daemon, Watching, mediamtx, mosquitto, reserved_port, subscribed
from toolkit.watch.feeds import LiveFeed
from toolkit.watch.frames import Window

PASSWORD = "s3cret!word"


def test_camera_and_broker(colours, tmp_path):
    with ExitStack() as stack:
        rtsp_port, mqtt_port = (stack.enter_context(reserved_port()) for _ in range(2))
        rtsp = stack.enter_context(mediamtx(tmp_path, rtsp_port, PASSWORD))
        broker = stack.enter_context(mosquitto(tmp_path, mqtt_port))
        address = f"rtsp://127.0.0.1:{rtsp_port}/live"
        camera = stack.enter_context(Camera(address, "blue"))
        flags = ["--answers", "red,green,blue", "--when", "red", "--every", 0.1, "--save", tmp_path / "frames"]
        flags += ["--mqtt", f"mqtt://user:{PASSWORD}@127.0.0.1:{mqtt_port}/home/gate", "--url", colours.url]
        watch = stack.enter_context(Watching(tmp_path, address.replace("//", f"//admin:{PASSWORD}@"), *flags))

        def show(colour):
            camera.colour, seen = colour, len(watch.records)
            watch.wait(lambda: colour in [record["answer"] for record in watch.records[seen:]])

        with subscribed(mqtt_port, "home/gate") as messages:
            show("blue")
            show("red")
            watch.wait(lambda: messages)
            losses = watch.log.count(f"{address} is lost")
            rtsp.kill()
            watch.wait(lambda: watch.log.count(f"{address} is lost") > losses)
            rtsp.start()
            watch.wait(lambda: watch.log.count(f"{address} is back") > losses)
            show("red")  # It was red before the outage too, so this is no change.
            show("blue")
        (first,) = messages
        assert first["source"] == address and first["probabilities"]["red"] > 0.9
        assert Image.open(first["frame"]).getpixel((80, 60))[0] > 200

        broker.kill()
        watch.wait(lambda: f"{mqtt_port} is lost" in watch.log)
        for colour in ("red", "blue", "red"):
            show(colour)
        watch.process.send_signal(signal.SIGSTOP)  # so that the subscriber is there first
        broker.start()
        with subscribed(mqtt_port, "home/gate") as messages:
            watch.process.send_signal(signal.SIGCONT)
            watch.wait(lambda: len(messages) == 2)
        assert [first, *messages] == [record for record in watch.records if "alert" in record]

        assert not [each for each in psutil.Process(watch.process.pid).memory_maps() if "torch" in each.path]
        watch.process.terminate()
        assert watch.process.wait(60) == 0
        assert "s3cret" not in f"{watch.log} {watch.records}" and "Traceback" not in watch.log


@pytest.mark.slow
def test_model_server(seeing_folder, tmp_path):
    with ExitStack() as stack:
        rtsp_port, port = (stack.enter_context(reserved_port()) for _ in range(2))
        stack.enter_context(mediamtx(tmp_path, rtsp_port, PASSWORD))
        stack.enter_context(Camera(f"rtsp://127.0.0.1:{rtsp_port}/live", "blue"))
        flags = ["--answers", "yes,no", "--url", f"127.0.0.1:{port}"]
        watch = stack.enter_context(Watching(tmp_path, f"rtsp://admin:{PASSWORD}@127.0.0.1:{rtsp_port}/live", *flags))
        watch.wait(lambda: "The server is lost" in watch.log)  # It may start before its server.
        serve = [*COMMAND, "serve", seeing_folder, "--recipe", "cpu", "--port", port, "--max-total-tokens", 2048]
        server = stack.enter_context(Daemon([*serve, "--max-pixels", 50_000], port, tmp_path))
        watch.wait(lambda: watch.records)
        server.kill()
        watch.wait(lambda: watch.log.count("The server is lost") == 2)
        answered = len(watch.records)
        server.start()
        watch.wait(lambda: len(watch.records) > answered)
        assert watch.log.count("The server is back") == 2
        assert list(watch.records[-1]["probabilities"]) == ["yes", "no"]


def test_a_camera_that_ends_with_the_watch_is_not_called_lost(caplog):
    def frames():
        stop.set()
        return iter(())

    stop = threading.Event()
    LiveFeed(SimpleNamespace(name="gate", frames=frames), Window(0, 1000), 1, stop).reader.join()
    assert caplog.messages == []
