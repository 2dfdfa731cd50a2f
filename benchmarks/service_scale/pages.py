"""How long the dashboard takes to open in Chromium: a job with a million steps, and a list of 10,000 jobs.

Each is timed beside the same page of a nearly empty service, from asking for it until it is drawn, in a
browser that has cached nothing.
"""

import argparse
import secrets
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.service_scale import history
from benchmarks.service_scale.launching import serving

SLOWEST_MS = 1000
SMALL = (12, 1_000)
_PAGES = {
    "a job": (f"jobs/{history.BUSY_JOB}", 'canvas[aria-label^="Loss by step"]'),
    "the list": ("", "#jobs tbody tr"),
    "a search": ("?q=j0", "#jobs tbody tr"),
}
# The time of the first frame that has the element.
_WATCH = """(function look() {
  const note = () => setTimeout(() => drawnAt = performance.now());
  requestAnimationFrame(() => document.querySelector(%r) ? note() : look());
})()"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sizes, token = (SMALL, (arguments.jobs, arguments.rows)), secrets.token_urlsafe()
    samples: dict[tuple[str, int], list[float]] = {}
    with tempfile.TemporaryDirectory(prefix="pages-") as scratch, sync_playwright() as playwright:
        for jobs, rows in sizes:
            history.fill(Path(scratch, str(rows)), jobs, rows)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        for _, rows in sizes:
            with serving(Path(scratch, str(rows)), token, rows) as (_, url):
                for name in list(_PAGES) * arguments.rounds:
                    samples.setdefault((name, rows), []).append(_open(browser, url, token, name, rows))
    print(
        f"{'ms, median (most)':<20}"
        + "".join(f"{f'{jobs:,} jobs, {rows:,} steps':>32}" for jobs, rows in sizes)
    )
    for name in _PAGES:
        small, large = (samples[name, rows] for _, rows in sizes)
        cells = "".join(
            f"{f'{statistics.median(each):.0f} ({max(each):.0f})':>32}" for each in (small, large)
        )
        print(f"{name:<20}{cells}  ratio {statistics.median(large) / statistics.median(small):.2f}")
    if max(map(statistics.median, samples.values())) > SLOWEST_MS:
        sys.exit(f"A page takes over {SLOWEST_MS} ms.")


def _open(browser: Browser, url: str, token: str, name: str, rows: int) -> float:
    path, selector = _PAGES[name]
    with browser.new_context() as context:
        context.request.get(f"{url}?token={token}")
        page = context.new_page()
        page.add_init_script(_WATCH % selector)
        page.goto(url + path)
        milliseconds = page.wait_for_function("() => window.drawnAt").json_value()
        if name == "a job":
            drawn = page.locator(selector).get_attribute("aria-label") or ""
            if not drawn.endswith(f"highest {history.SPIKE} at step {history.spike_step(rows):,}"):
                sys.exit(f"The spike is not on the chart: {drawn}")
        return milliseconds


if __name__ == "__main__":
    main()
