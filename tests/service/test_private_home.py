"""With no relay, the service opens jobs' paths itself, and keeps those of members out of its home."""

import json
import re

import pytest

from meshwright.events import Started
from meshwright.storage import CheckpointDirectory
from meshwright_client import ServiceError
from tests.service.fakes import FakeCluster, document, serving


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with serving(folder / "home", FakeCluster(embedded=False)) as served:
        (folder / "link").symlink_to(folder / "home")
        yield served, served.member("ada"), folder


def filled(sections, folder):
    return document(**json.loads(json.dumps(sections).replace("@", str(folder))))


@pytest.mark.parametrize(
    ("key", "sections"),
    [
        ("data.train", {"data": {"train": "@/home/store.sqlite"}}),
        ("data.train", {"data": {"train": ["builtin:python-docs", "@/link/token"]}}),
        ("data.train", {"data": {"train": "@/home/checkpoints/../token"}}),
        ("data.train", {"data": {"train": "@/h*/token"}}),
        ("data.train", {"data": {"train": "@/**/token"}}),
        ("data.eval", {"data": {"eval": "@"}}),
        ("data.cache", {"data": {"cache": "@/home"}}),
        ("data.tokenizer", {"data": {"tokenizer": "@/home/token"}}),
        ("model.pretrained", {"model": {"pretrained": "@/home"}}),
        ("checkpoint.directory", {"checkpoint": {"directory": "@/link/mine"}}),
        ("checkpoint.start_from.path", {"checkpoint": {"start_from": {"path": "@/home"}}}),
        ("environment.pip", {"environment": {"pip": ["@/home/a-1-py3-none-any.whl"]}}),
    ],
)
def test_a_members_path_may_not_lead_into_the_home(site, key, sections):
    _, ada, folder = site
    for call in (ada.submit, ada.plan):
        with pytest.raises(ServiceError, match=f"{re.escape(key)}.*the service's home folder"):
            call(filled(sections, folder))


def test_a_member_uses_the_homes_storage_and_its_neighbours_and_an_admin_any_path(site):
    served, ada, folder = site
    allowed = {
        "data": {"train": "@/home-2/*.txt"},
        "checkpoint": {"start_from": {"path": "@/home/checkpoints/j"}},
    }
    assert ada.submit(filled(allowed, folder)).status().state == "preparing"
    assert served.client.submit(filled({"data": {"train": "@/home/a.txt"}}, folder)).status().owner == "admin"


def test_a_link_that_appears_in_a_members_directory_later_is_not_followed(served, tmp_path):
    job = served.member("ada").submit(document(checkpoint={"directory": str(run := tmp_path / "run")}))
    served.gang(job, "prepare").prepare()
    served.gang(job).emit(Started(0))
    served.gang(job).finish(0, stopped=True)
    job.stop(now=True)
    job.wait(60)
    CheckpointDirectory(private := tmp_path / "home" / "private").claim(job=job.id)

    def check_is_refused(why):
        for call in (job.checkpoints, job.resume, lambda: job.delete(checkpoints=True)):
            with pytest.raises(ServiceError, match=why):
                call()

    run.symlink_to(private)
    check_is_refused("leads into the service's home")
    run.unlink()
    run.mkdir()
    (run / "attempt-000001").symlink_to(private / "attempt-000001")
    check_is_refused("attempt-000001 is a link")
    assert (private / "attempt-000001" / "claim").exists()

    (run / "attempt-000001").rename(run / "latest")
    assert job.checkpoints() == []
    with pytest.raises(ServiceError, match=r"data\.train.*home folder"):
        job.resume({"data.train": str(tmp_path / "home" / "token")})
