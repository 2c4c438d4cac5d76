import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import droning, running, saying, wait_until_idle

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
