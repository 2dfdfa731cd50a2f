"""Chromium on a real service, with Ray and workers."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browsers import allow_status, lines, signed_in, wait_until
from tests.end_to_end.processes import Serve, tiny_job

pytestmark = [pytest.mark.system, pytest.mark.processes]

NAME = "<b onmouseover=alert(1)>first</b>"


def submit(page, job):
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Job file", exact=True).fill(json.dumps(job))
    assert page.get_by_role("button", name="Submit").count() == 0
    page.get_by_role("button", name="Show the plan").click()
    expect(page.locator("#answer")).to_contain_text(
        f"It fits on {job['resources']['hosts']} \N{MULTIPLICATION SIGN} cpu"
    )
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url(re.compile("/jobs/"))
    return page.url.rpartition("/")[2]


def test_a_user_submits_watches_stops_resumes_on_another_mesh_and_compares(tmp_path):
    job = tiny_job(
        name=NAME, parallelism={"mesh": {"fsdp": 2}}, checkpoint={"every_steps": 50, "keep": 10_000}
    )
    with (
        Serve(tmp_path, "--cpu-hosts", "2") as serve,
        signed_in(serve.dashboard, (tmp_path / "token").read_text()) as page,
    ):
        page.get_by_role("link", name="Submit", exact=True).click()
        missing = job | {"data": job["data"] | {"train": str(tmp_path / "missing.txt")}}
        page.get_by_label("Job file", exact=True).fill(json.dumps(missing))
        page.get_by_role("button", name="Show the plan").click()
        expect(page.get_by_role("alert")).to_contain_text(re.compile(r"data\.train: .*missing\.txt"))
        allow_status(page, 400)

        first = serve.client.job(submit(page, job))
        expect(page.locator("h1")).to_contain_text(NAME)
        seen = max(lines(page)["training"])
        wait_until(page, lambda: max(lines(page)["training"]) > max(seen, 60))
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("link", name="Resume").click()
        before = [step.loss for step in first.metrics()]

        page.get_by_label("50", exact=True).check()
        page.get_by_label("fsdp").fill("1")
        page.get_by_label("tensor").fill("2")
        page.get_by_label("Steps in all").fill("60")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#summary")).to_contain_text("succeeded")
        assert first.status().mesh == {"data": 1, "fsdp": 1, "tensor": 2}
        wait_until(page, lambda: max(lines(page)["training"]) == 60)
        assert list(lines(page)["training"].values()) == pytest.approx(before[:60], rel=1e-4)

        page.get_by_role("link", name="Time").click()
        expect(page.locator("#attempts")).to_contain_text(f"{len(before) - 50:,} lost")
        expect(page.locator("#ranks tbody tr")).to_have_count(2)
        page.get_by_role("link", name="Mesh").last.click()
        page.get_by_label("Parameter").select_option("layers.mlp.up")
        expect(page.locator(".host code")).to_have_text(["[:, :, 0:32]", "[:, :, 32:64]"])

        other = tiny_job(30, hosts=1, name="second")
        other["optimizer"]["learning_rate"] = 0.01
        second = serve.client.job(submit(page, other))
        page.get_by_role("link", name="Jobs").click()
        for box in page.get_by_role("checkbox").all():
            box.check()
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_role("row", name="optimizer.learning_rate")).to_contain_text("0.010.003")
        wait_until(page, lambda: len(lines(page).get("second", ())) == 30)
        for name, each in ((NAME, first), ("second", second)):
            assert lines(page)[name] == {step.step: step.loss for step in each.metrics()}
