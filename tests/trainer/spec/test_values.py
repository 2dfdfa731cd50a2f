"""Values keep their meaning, and odd or huge ones are refused by name."""

import contextlib
import gc
import json
import math
import time

import numpy as np
import pytest

from meshwright.spec import (
    InputError,
    JobSpec,
    Offer,
    apply_overrides,
    load_job,
    parse_job,
    parse_override,
    resolve,
    resolve_resources,
)
from meshwright.spec.documents import parse_document
from meshwright.spec.mesh_axes import MeshSpec
from meshwright.spec.meshes import check_mesh, plain_mesh, possible_meshes
from meshwright.spec.mistakes import _keys
from meshwright_client.documents import anchor_overrides, job_document, to_json

SCRIPT = {"script": {"entry": "fits:main"}}
MODEL = {"model": {}, "data": {"train": "builtin:random"}, "training": {"steps": 1}}


@pytest.fixture(autouse=True)
def earlier_objects_frozen():
    """Collecting what earlier tests left can take a second, which would count against a value."""
    gc.freeze()
    yield
    gc.unfreeze()


def over_the_wire(document):
    """As the service stores a job, and a worker reads it."""
    spec = parse_job(json.loads(json.dumps(json.loads(to_json(document)), sort_keys=True)))
    return parse_job(json.loads(json.dumps(spec.document(), sort_keys=True)), may_be_prepared=True)


@pytest.mark.parametrize(
    "text", ["010", "0x1F", "1.10", "1234e56", "1_000", "+1", "True", ".inf", "2026-13-01"]
)
def test_what_looks_like_a_number_stays_as_written_where_text_is_wanted(tmp_path, text):
    (tmp_path / "job.yaml").write_text(
        f"name: {text}\nmodel: {{pretrained: org/model, revision: {text}}}\ntraining: {{steps: 010}}\n"
        f"data: {{train: [{text}, {{path: {text}, split: {text}}}], fields: {{text: {text}}}}}\n"
        f"environment: {{variables: {{CODE: {text}}}}}\ncheckpoint: {{directory: {text}}}"
    )
    overrides = dict(
        map(parse_override, [f"environment.variables.SET={text}", f"data.eval=[{{path: {text}}}]"])
    )

    spec = over_the_wire(job_document(tmp_path / "job.yaml", overrides)[0])

    assert {spec.name, spec.model.revision, spec.data.train[1].split, spec.data.fields["text"]} == {text}
    assert {spec.data.train[0], spec.data.train[1].path, spec.checkpoint.directory} == {str(tmp_path / text)}
    assert spec.environment.variables == {"CODE": text, "SET": text}
    assert spec.data.eval[0].path.endswith(f"/{text}")
    assert spec.steps == 10


def test_a_float_from_python_is_no_variable_since_its_spelling_is_lost():
    with pytest.raises(InputError, match="put quotes around the value of VERSION"):
        parse_job(SCRIPT | {"environment": {"variables": {"VERSION": 1.10}}})


def test_an_alias_is_text_in_one_place_and_a_number_in_another_and_merges_work():
    document = parse_document("name: &n 1.10\ntask: {args: {a: &a {x: *n, y: 1}, b: {<<: *a, y: 2}}}", "job")
    assert document == {"name": "1.10", "task": {"args": {"a": {"x": 1.1, "y": 1}, "b": {"x": 1.1, "y": 2}}}}


def test_an_emoji_that_json_escaped_is_one_character():
    assert parse_document(json.dumps({"name": "\U0001f600"}), "job") == {"name": "\U0001f600"}


def test_keys_in_args_keep_their_types_from_a_file_and_from_python(tmp_path):
    args = {"weights": {0: 1.0, "0": 2.0, -3: [{7: None}], 0.5: 1, True: 2, None: 3}}
    (tmp_path / "job.yaml").write_text(
        'script: {entry: "a:b", args: {weights: '
        '{0: 1.0, "0": 2.0, -3: [{7: null}], 0.5: 1, true: 2, null: 3}}}'
    )
    in_python = {"script": {"entry": "a:b", "args": args}}

    for job in (tmp_path / "job.yaml", in_python, JobSpec.model_validate(in_python)):
        spec = over_the_wire(job_document(job, {})[0])
        assert spec.script.args == args
        assert {*map(type, spec.script.args["weights"])} == {int, str, float, bool, type(None)}


def test_overrides_reach_numbered_keys_on_a_resume():
    requested, _ = job_document(SCRIPT, {"script.args": {"w": {0: 1, 1: 1, "2": 1}}})
    settings = ["script.args.w.0=5", "script.args.w.1=null", "script.args.w.2=6", "script.args.w.3={4: x}"]
    overrides = dict(map(parse_override, settings)) | {"script.args.v": {np.int64(1): np.float32(2)}}

    spec = parse_job(apply_overrides(requested, json.loads(to_json(anchor_overrides(overrides)))))

    assert spec.script.args == {"w": {0: 5, "2": 6, 3: {4: "x"}}, "v": {1: 2.0}}


@pytest.mark.parametrize(
    ("job", "key", "value", "message"),
    [
        (
            SCRIPT,
            "script.args.x",
            "caf\udce9.txt",
            "script.args.x: 'caf\\udce9.txt' cannot be written as UTF-8",
        ),
        (SCRIPT, "script.args.x", [{"\ud800": 1}], "script.args.x: '\\ud800' cannot be written as UTF-8"),
        (SCRIPT, "caf\udce9", 1, "cannot be written as UTF-8"),
        (SCRIPT, "code", "/a\ud800", "code: '/a\\ud800' cannot be written as UTF-8"),
        (SCRIPT, "code", "~a\0", "code: control characters are not allowed"),
        (SCRIPT, "script.args.x", ["a\0"], "script.args.x: text may not hold a NUL"),
        (SCRIPT, "script.args.x", {"a\0": 1}, "text may not hold a NUL"),
        (MODEL, "data.chat_template", "{{ messages }}\0", "data.chat_template: text may not hold a NUL"),
        (SCRIPT, "name", "a\0", "name: control characters are not allowed"),
        (MODEL, "data.chat_template", "a/\0", "data.chat_template: 'a/\\x00' is neither"),
        (MODEL, "data.chat_template", "/a\0", "data.chat_template: '/a\\x00' is neither"),
        (SCRIPT, "script.args.x", [math.nan], "script.args.x: must be a finite number"),
        (SCRIPT, "script.args.x", {math.inf: 1}, "script.args.x: must be a finite number"),
        pytest.param(SCRIPT, "script.args.x", 10**5000, "script.args.x: a whole number may have", id="huge"),
        (SCRIPT, "script.args.x", {1, 2}, "script.args.x: expected text, a number, a list or a dictionary"),
        (SCRIPT, "script.args", {0: 1}, "script.args: the key 0 cannot name a keyword argument"),
        pytest.param(SCRIPT, "environment.variables.A", "a" * 2**17, "A may have at most 128 KiB", id="long"),
        (MODEL, "resources", {"hosts": 2**20, "min_hosts": 1}, "resources.hosts: 1,048,576 is more than"),
        (MODEL, "resources.slices", 2**20, "resources.slices: 1,048,576 is more than"),
        (MODEL, "resources.devices_per_host", 2**24, "Use 4,096 or fewer"),
        (MODEL, "resources", {"accelerator": "v4", "topology": "996x996x996"}, "resources.topology: 1 x 996"),
        (
            MODEL,
            "resources",
            {"accelerator": "v5e", "topology": "8x8", "slices": 9999},
            "resources.slices: 9999",
        ),
    ],
)
def test_an_odd_value_is_refused_in_words_that_can_be_stored(job, key, value, message):
    with pytest.raises(InputError) as caught:
        job_document(job, {key: value})
    assert message.encode() in str(caught.value).encode()


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {line % (i, i)}\n" for i in range(60))


HOSTILE_TEXTS = {
    "merges": (doubling("{<<: [*a%d, *a%d]}"), "20,000 values"),
    "long aliases": (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 500}]", "with its aliases written out"),
    "odd spaces": ("name: a" + "\u00a0" * 60_000 + "b", "name: "),
    "brackets": ("a: " + "[" * 250_000, "nest at most 32 deep"),
    "digits": ("priority: 0x" + "f" * 20_000, "priority: a number may have at most 300 digits"),
    "a long path": ("code: " + "a/../" * 10_000, "code: "),
}


@pytest.mark.parametrize(("text", "message"), HOSTILE_TEXTS.values(), ids=HOSTILE_TEXTS)
def test_a_hostile_file_is_refused_at_once(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    began = time.process_time()
    with pytest.raises(InputError, match=message):
        load_job(tmp_path / "job.yaml")
    assert time.process_time() - began < 2


def test_the_largest_sizes_are_checked_at_once():
    resources = {"accelerator": "h100", "hosts": 15_120, "devices_per_host": 990, "min_hosts": 1}
    training = {"steps": 1, "batch_size": 15_120 * 990, "microbatch_size": 2**24 - 4}
    began = time.process_time()

    spec = resolve_resources(
        parse_job({"task": {"entry": "a:b"}, "resources": resources, "training": training})
    )
    assert plain_mesh(spec).fsdp == 15_120 * 990
    assert spec.microbatches_for(2**24 - 3) == 2**24 - 3  # A prime.
    with pytest.raises(InputError, match="unknown key"):
        parse_job(SCRIPT | {"." * 250_000: 1})
    with pytest.raises(InputError, match=r"parallelism\.mesh: it needs"):
        resolve_resources(parse_job(SCRIPT | {"parallelism": {"mesh": {"data": 2**30}}}), Offer("h100"))

    assert time.process_time() - began < 0.5


@pytest.mark.parametrize("accelerator", ["cpu", "h100", "v5e"])
@pytest.mark.parametrize("job", [MODEL, {"task": {"entry": "a:b"}, "training": {"steps": 1}}])
def test_no_number_in_any_key_takes_long_or_raises_another_error(job, accelerator):
    hardware = {"accelerator": accelerator, "topology": "4x4" if accelerator == "v5e" else None}
    for key in map(".".join, _keys(JobSpec)):
        for number in (2**14, 2**24, 2**31 - 1, 10**18 + 9, 10**299, -(10**18), 1e308):
            began = time.thread_time()
            with contextlib.suppress(InputError):
                spec = parse_job(apply_overrides(job | {"resources": hardware}, {key: number}))
                resolve(resolve_resources(spec)).document()
            assert time.thread_time() - began < 0.25, (key, number)


@pytest.mark.parametrize("batch", [1, 6, 8, 36])
@pytest.mark.parametrize("slices", [1, 2])
def test_the_meshes_of_a_size_are_those_that_a_search_of_all_finds(batch, slices):
    job = MODEL | {"model": {"width": 48, "heads": 6}, "training": {"steps": 1, "batch_size": batch}}

    def suits(mesh):
        try:
            check_mesh(spec, mesh)
        except InputError:
            return False
        return mesh.data % slices == 0

    for hosts in range(slices, 19, slices):
        spec = parse_job(job).replace("resources", hosts=hosts, devices_per_host=2, slices=slices)
        devices = 2 * hosts
        every = [
            MeshSpec(data=devices // tensor // fsdp, fsdp=fsdp, tensor=tensor)
            for tensor in range(1, devices + 1)
            for fsdp in range(devices, 0, -1)
            if devices % (tensor * fsdp) == 0
        ]
        expected = [mesh for mesh in every if suits(mesh)]
        assert possible_meshes(spec) == expected
        if expected:
            assert plain_mesh(spec) == expected[0]
        else:
            with pytest.raises(InputError):
                plain_mesh(spec)
