import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.spec import (
    InputError,
    Offer,
    ResolvedJob,
    apply_overrides,
    check_change,
    parse_job,
    resolve,
    resolve_resources,
)
from meshwright.spec.default_choices import needs_plan, same_work
from tests.trainer.jobs import tiny_document


def resolved(overrides, offer=None, previous=None):
    document = tiny_document(
        {"training.batch_size": 96, "training.precision": None, "resources": {}, **overrides}
    )
    return resolve(resolve_resources(parse_job(document), offer), previous)


@pytest.mark.parametrize(
    ("overrides", "offer", "hardware", "mesh"),
    [
        ({}, None, ("cpu", 1, 1), (1, 1, 1)),
        ({}, Offer("h100", devices_per_host=8), ("h100", 1, 8), (1, 8, 1)),
        (
            {"parallelism.mesh": {"fsdp": 2, "tensor": 2}, "resources.hosts": 2},
            None,
            ("cpu", 2, 2),
            (1, 2, 2),
        ),
        ({"parallelism.mesh": {"data": -1, "tensor": 2}}, Offer("gpu", 1, 8), ("gpu", 1, 8), (4, 1, 2)),
        ({"resources.devices_per_host": 6}, None, ("cpu", 1, 6), (3, 2, 1)),
        (
            {"resources": {"accelerator": "v6e", "topology": "4x4", "slices": 2}},
            None,
            ("v6e", 8, 4),
            (2, 16, 1),
        ),
        ({"resources": {"accelerator": "v5e", "topology": "2x4"}}, None, ("v5e", 1, 8), (1, 8, 1)),
        (
            {"resources": {"accelerator": "v5e", "topology": "2x4", "hosts": 2}},
            None,
            ("v5e", 2, 4),
            (1, 8, 1),
        ),
    ],
)
def test_open_resources_and_the_mesh_follow_from_each_other(overrides, offer, hardware, mesh):
    spec = resolved(overrides, offer)

    assert (spec.resources.accelerator, spec.resources.hosts, spec.resources.devices_per_host) == hardware
    assert tuple(spec.mesh.sizes.values()) == mesh
    assert resolve(resolve_resources(parse_job(spec.document()))).document() == spec.document()


def test_a_mesh_must_use_every_device_and_put_data_across_slices():
    with pytest.raises(InputError, match="is 4 devices, but the job has 2"):
        resolved({"parallelism.mesh.fsdp": 4, "resources.devices_per_host": 2})
    with pytest.raises(InputError, match=r"parallelism\.mesh\.data: only this axis crosses slices"):
        resolved(
            {"parallelism.mesh.fsdp": 8, "resources": {"accelerator": "v6e", "topology": "2x2", "slices": 2}}
        )


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 12), st.integers(1, 100))
def test_following_the_suggestions_ends_in_a_job_that_is_accepted(data, fsdp, tensor, batch):
    overrides = {
        "parallelism.mesh": {"data": data, "fsdp": fsdp, "tensor": tensor},
        "training.batch_size": batch,
    }
    for _ in range(3):
        try:
            resolved({**overrides, "resources.accelerator": "gpu"})
        except InputError as error:
            key, value = re.fullmatch(r"([\w.]+): .* Use .*?(\d+)\.", str(error)).groups()
            overrides[key] = int(value)
    spec = resolved({**overrides, "resources.accelerator": "gpu"})
    assert spec.training.batch_size % (spec.mesh.data * spec.mesh.fsdp) == 0


def test_choices_are_kept_on_resume_and_the_mesh_is_chosen_again_on_other_hosts():
    hardware = {"resources": {"accelerator": "h100", "devices_per_host": 4}}
    previous = resolved(
        {**hardware, "parallelism.mesh.data": 4, "training.precision": "f32", "training.remat": "full"}
    )

    same, grown = (resolved({**hardware, "resources.hosts": hosts}, previous=previous) for hosts in (1, 2))

    assert (same.mesh.data, same.training.precision, same.training.remat) == (4, "f32", "full")
    assert (grown.mesh.fsdp, grown.training.precision, grown.training.remat) == (8, "f32", "none")


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"resources.min_hosts": 1}, True),
        ({"model.dropout": 0.1}, True),
        ({"data.sequence_length": None}, True),
        ({"training.steps": 99, "training.precision": None}, True),
        ({"model.layers": 3}, False),
        ({"model": {"pretrained": "other/model"}}, False),
        ({"resources.hosts": 4}, False),
        ({"data.sequence_length": 24}, False),
        ({"training.precision": "bf16"}, False),
        ({"parallelism.mode": "manual"}, False),
    ],
)
def test_the_same_work_is_the_same_step_on_the_same_hardware(change, is_same):
    before, after = (
        resolve_resources(parse_job(tiny_document({"resources.hosts": 2} | each))) for each in ({}, change)
    )

    assert same_work(resolve(before), after) is is_same
    assert needs_plan(after, resolve(before)) is not is_same


def test_a_resolved_job_keeps_the_job_files_format():
    document = resolved({"resources.hosts": 2}).document()
    job = ResolvedJob.model_validate(document)

    assert list(job.document().items()) == list(parse_job(document).document().items())
    assert (job.mesh.fsdp, job.microbatches) == (2, 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("resources.hosts", None),
        ("parallelism.mesh", None),
        ("parallelism.mesh", {"data": -1}),
        ("training.precision", "auto"),
        ("training.remat", "auto"),
        ("training.steps", None),
        ("data.sequence_length", None),
        ("model", {"pretrained": "some/model"}),
    ],
)
def test_a_document_with_an_open_key_is_no_resolved_job(key, value):
    with pytest.raises(ValueError, match=rf"(?m)^{key}$|leaves open {key} "):
        ResolvedJob.model_validate(apply_overrides(resolved({}).document(), {key: value}))


def test_more_steps_reshape_the_schedule_unless_its_end_is_fixed():
    def notes(decay_steps):
        return check_change(
            *(resolved({"optimizer.decay_steps": decay_steps, "training.steps": n}) for n in (20, 50))
        )

    assert notes(20) == []
    assert re.search("reshapes .* at step 20, and is now .* at step 50", *notes(None))
