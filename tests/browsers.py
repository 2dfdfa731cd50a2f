"""Headless Chromium on one service's dashboard."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 180_000
# The browser resolves no name, so that its own background services reach nothing.
_ARGUMENTS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def chromium():
    """With the back-forward cache that users have, which Playwright would turn off."""
    if (path := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=_ARGUMENTS, ignore_default_args=["--disable-back-forward-cache"]
        )


@contextlib.contextmanager
def signed_in(url, token, browser=None, **options):
    """A page. Leaving fails if it had an error on its console, or asked anything of another host."""
    with (
        contextlib.nullcontext(browser) if browser else chromium() as browser,
        browser.new_context(**options) as context,
    ):
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.problems, requests = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("dialog", lambda box: box.accept() if box.type == "confirm" else page.problems.append(box))
        page.goto(url)  # The sign-in form comes with status 401, which the console notes.
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        sign_in(page, token)
        yield page
        assert page.problems == []
        assert [request for request in requests if not request.startswith(url)] == []


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    page.wait_for_load_state("load")


def allow_status(page, status):
    """The console notes each refusal as an error, also those that a test asks for."""
    page.problems[:] = [problem for problem in page.problems if f"status of {status}" not in str(problem)]


def lines(page, title="Loss"):
    """What a chart draws: by label, its steps and values."""
    chart = page.get_by_role("img", name=f"{title} by step")
    sets = chart.evaluate("canvas => Chart.getChart(canvas).data.datasets.map(set => [set.label, set.data])")
    return {label: {point["x"]: point["y"] for point in points} for label, points in sets}


def wait_until(page, condition):
    for _ in range(PATIENCE_MS // 100):
        if value := condition():
            return value
        page.wait_for_timeout(100)
    raise AssertionError("the condition never came true")
