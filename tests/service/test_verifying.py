"""`checkpoints --verify` on real files, in a folder and in a bucket."""

import pytest

from meshwright.events import Saved, Started
from meshwright.storage import CheckpointDirectory, Manifest
from meshwright_client import ServiceError
from tests.seaweedfs import BUCKET, serving_s3
from tests.service.fakes import FakeCluster, document, serving


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.system)])
def directory(request, tmp_path):
    if request.param == "folder":
        yield CheckpointDirectory(tmp_path / "run")
        return
    (tmp_path / "s3").mkdir()
    with serving_s3(tmp_path / "s3"):
        yield CheckpointDirectory(f"{BUCKET}/run")


def test_the_service_finds_damage_keeps_a_directory_to_one_job_and_deletes_it(served, directory):
    job = served.finished(Started(0), checkpoint={"directory": str(directory.path)})
    (claim := directory.claim(job=job.id)).start_from(None)
    for step, text in {1: "123456789", 2: "123456788", 3: "123456789"}.items():
        (claim.checkpoint(step).path / "arrays" / "w" / "0").write_whole(text)
        claim.commit(Manifest(step, {}, 0, "", {}, {"arrays/w/0": 9}, {"arrays/w/0": 0xCBF43926}))
    (claim.checkpoint(3).path / "manifest.json").write_whole("{}")

    assert [(each.damage or "").partition(" is damaged: ")[2] for each in job.checkpoints(verify=True)] == [
        "",
        "arrays/w/0 does not match its checksum.",
        "manifest.json does not match its checksum.",
    ]
    job.delete(checkpoints=True)
    assert directory.path.files() == []
    live = served.client.submit(document(checkpoint={"directory": str(directory.path)}))
    with pytest.raises(ServiceError, match=live.id):
        served.client.submit(document(checkpoint={"directory": f"{directory.path}/"}))


def test_a_service_that_cannot_see_the_files_does_not_call_them_whole(tmp_path):
    with serving(tmp_path, FakeCluster(embedded=False)) as served:
        job = served.finished(Started(0), Saved(2, "a", 1, [2]))
        with pytest.raises(ServiceError, match="cannot verify"):
            job.checkpoints(verify=True)
