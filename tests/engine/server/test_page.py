import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import droning, running, saying, wait_until_idle
from tests.vision import data_url, picture

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
        yield browser


@contextmanager
def visit(browser, server):
    """Fails if the page raises, or asks for anything from elsewhere."""
    faults = []
    with browser.new_page(viewport={"width": 900, "height": 700}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.goto(server.url)
        yield page
    assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_unlock_chat_stop_and_recover(browser, chatter):
    markup = '<img src=x onerror="document.title=1"> <b>bold</b> 🦊'
    vitals = {"temperature_celsius": 51.6, "memory_used_bytes": 3 << 30, "memory_total_bytes": 8 << 30}
    with running(chatter, api_key="sesame", telemetry=lambda: vitals) as server, visit(browser, server) as page:
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#temperature")).to_have_text("52 °C")
        expect(page.locator("#memory")).to_have_text("3.0 / 8.0 GiB")

        with saying(chatter, markup):
            say(page, "Hello")
            expect(page.locator(".assistant p")).to_have_text(markup)
        assert page.locator("#log img, #log b").count() == 0
        expect(page.locator("#send")).to_have_text("Send")

        with droning(chatter):
            say(page, "Go on")
            expect(page.locator(".assistant p").last).to_contain_text(chatter.tokenizer.decode([100] * 5))
            assert float(page.locator("#speed").inner_text()) > 0
            page.get_by_role("button", name="Stop").click()
            wait_until_idle(chatter)

        say(page, "word " * 3000)
        expect(page.get_by_role("alert")).to_contain_text("context length")
        expect(page.get_by_label("Message")).to_have_value(("word " * 3000).strip())
        assert page.locator(".user").count() == 2


DROP = """async url => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(url.split(",")[1]), character => character.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "dropped.png", {type: "image/png"}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def test_a_dropped_picture_and_webcam_frames_reach_the_model(browser, seeing_server, monkeypatch):
    sizes, engine = [], seeing_server.engine
    monkeypatch.setattr(engine.dispatcher, "on_end", lambda reply, _: sizes.append(reply.media[0]["original_size"]))
    with visit(browser, seeing_server) as page, saying(engine, "A scene"):
        expect(page.get_by_role("button", name="Picture")).to_be_visible()
        page.evaluate(DROP, data_url(picture(140, 112)))
        expect(page.get_by_alt_text("dropped.png")).to_be_visible()
        say(page, "What is this?")
        expect(page.locator(".assistant p")).to_have_text("A scene")
        assert sizes == [{"width": 140, "height": 112}]

        page.get_by_role("button", name="Watch webcam").click()
        expect(page.locator("#caption")).to_have_text("A scene")
        assert sizes[1] == {"width": 640, "height": 480}
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("video")).to_be_hidden()
        assert page.evaluate("document.querySelector('video').srcObject.active") is False
        wait_until_idle(engine)
