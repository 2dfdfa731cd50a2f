"""What must hold once `test_mesh_axis_table.py` has added the axes `replica` and `ffn`. Only it runs this."""

import json

import httpx
import numpy as np
import pytest

from meshwright.events import Saved, Started
from meshwright.sharding import make_mesh
from meshwright.spec import InputError, JobSpec, parse_job, resolve_resources
from meshwright.spec.meshes import possible_meshes
from meshwright_service.cli.plan import plan
from tests.service.fakes import TOKEN, FakeCluster, cpu_node, serving
from tests.trainer.jobs import assert_same_gradients, program_for, tiny_document, tiny_job, trajectory

MESH = {"replica": 2, "ffn": 2, "tensor": 2}


def test_the_schema_has_the_axes_and_checks_their_sizes():
    keys = JobSpec.model_json_schema()["$defs"]["MeshSpec"]["properties"]
    assert keys["ffn"]["description"] == "Splits the MLP further."
    # The MLP's width is 48, of which tensor 4 leaves 12.
    with pytest.raises(InputError, match=r"mesh\.ffn: 8 does not divide model\.mlp_width / tensor \(12\)"):
        tiny_job(ffn=8, tensor=4)
    with pytest.raises(InputError, match="8 rows cannot be split over 3 devices"):
        tiny_job(replica=3)


def test_make_mesh_orders_the_axes_by_their_links_and_keeps_its_positions():
    mesh = make_mesh(2, 1, 2, ffn=-1)
    assert [name for name, size in mesh.shape.items() if size > 1] == ["data", "ffn", "tensor"]
    assert mesh.devices.squeeze()[0, 1, 0].id == 2
    assert make_mesh().shape["fsdp"] == 8


def test_the_possible_meshes_use_the_axes_and_still_start_with_fsdp():
    meshes = possible_meshes(resolve_resources(parse_job(tiny_document({"resources.devices_per_host": 8}))))
    used = [{name: size for name, size in mesh.sizes.items() if size > 1} for mesh in meshes]
    assert used[0] == {"fsdp": 8}
    assert MESH in used


def test_a_step_splits_over_the_axes_and_computes_what_one_device_does():
    program = program_for(tiny_job({"training.steps": 2}, **MESH))
    assert program.batch_sharding.spec[0] == "replica"
    assert any(("ffn", "tensor") in sharding.spec for sharding in program.states.shardings.values())
    actual, expected = trajectory(program), trajectory(program_for(tiny_job({"training.steps": 2})))
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=0, atol=1e-5)
    assert_same_gradients(actual.gradients, expected.gradients)


def test_the_plan_command_shows_the_axes_and_their_collectives(tmp_path, capsys):
    (tmp_path / "job.json").write_text(json.dumps(tiny_document({"training.remat": "none"})))
    assert plan(tmp_path / "job.json", {"parallelism.mesh": MESH}, compile=False, json_output=False) == 0
    shown = capsys.readouterr().out
    assert all(f"{name} {size}" in shown for name, size in MESH.items())
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    assert any(row.startswith("all-reduce replica ") for row in rows)  # The gradients.
    assert any(row.startswith("all-reduce ffn, tensor ") for row in rows)  # The MLP's output.


def test_the_dashboard_draws_the_axes_and_resumes_on_them(tmp_path):
    cluster = FakeCluster([cpu_node("a", 1), cpu_node("b", 1)], embedded=False)
    headers = {"authorization": f"Bearer {TOKEN}"}
    with (
        serving(tmp_path / "home", cluster) as served,
        httpx.Client(
            base_url=served.ports.dashboard_url, headers=headers, trust_env=False, timeout=60
        ) as web,
    ):
        saved, mesh = Saved(4, "/4", 1, [4]), {"mesh": {"ffn": 2}}
        job = served.finished(Started(0), saved, resources={"hosts": 2}, parallelism=mesh)
        assert 'title="Splits the MLP further.">ffn <b>2</b>' in web.get(f"/jobs/{job.id}/mesh").text
        assert 'name="replica"' in web.get(f"/jobs/{job.id}/checkpoints").text
        assert "location" in web.post(f"/actions/resume/{job.id}", json={"replica": "2"}).json()
        resumed = served.gang(job, "prepare").assignment.spec["parallelism"]["mesh"]
        assert (resumed["replica"], resumed["ffn"]) == (2, 1)
