"""Where a job may send, and with which credentials. No W&B job here is ever prepared, so none is online."""

import base64
import re

import jsonschema
import pytest

from meshwright.events import Started
from meshwright.spec import InputError, JobSpec, parse_job
from meshwright.spec.tracking import NotifySpec
from meshwright_client import ServiceError
from meshwright_service.jobs import Denied, allowed_hosts, destinations
from meshwright_service.store import Role, User
from tests.service.command_line import in_process, one_line
from tests.service.fakes import SCRIPT, document, serving, wait_for
from tests.service.tracking.servers import notice, notices


def mlflow(url, **keys):
    return {"tracking": {"mlflow": {"url": url, **keys}}}


@pytest.mark.parametrize(
    ("sections", "error"),
    [
        (mlflow("sqlite:///runs.db"), "tracking.mlflow.url: expected a URL such as https://HOST/PATH"),
        (mlflow("file:///runs"), "tracking.mlflow.url: expected a URL"),
        (mlflow("./mlruns"), "tracking.mlflow.url: expected a URL"),
        (mlflow("databricks"), "tracking.mlflow.url: expected a URL"),
        (mlflow("http://lab.invalid:99999"), "tracking.mlflow.url: expected a URL"),
        (mlflow("http://lab.invalid/#/experiments/1"), "tracking.mlflow.url: expected the server's own"),
        (mlflow("http://me:s3cr3t@lab.invalid"), "tracking.mlflow.url: a URL may not hold a user"),
        (mlflow("http://lab.invalid", username="me"), "tracking.mlflow: username needs a password"),
        (mlflow("http://lab.invalid", secret="s3cr3t"), "tracking.mlflow.secret: expected the name of a"),
        (
            mlflow("http://lab.invalid", secret="MESHWRIGHT_TOKEN"),
            "tracking.mlflow.secret: MESHWRIGHT_TOKEN be",
        ),
        (mlflow("http://lab.invalid") | {"script": SCRIPT}, "tracking.mlflow: this has no effect"),
        ({"tracking": {"wandb": None}}, "tracking: wandb is empty"),
        ({"tracking": {"wandb": "team/lab"}}, "tracking.wandb.project: W&B takes up to 128 characters"),
        (
            {"tracking": {"wandb": {"offline": True, "secret": "KEY"}}},
            "tracking.wandb.secret: this has no ef",
        ),
        (
            {"tracking": {"wandb": {"projekt": "a"}}},
            "tracking.wandb.projekt: unknown key. Did you mean project?",
        ),
        ({"notify": "lab.invalid/s3cr3t"}, "notify.url: expected a URL"),
        ({"notify": "http://lab.invalid\\other.invalid/s3cr3t"}, "notify.url: expected a URL"),
        ({"notify": "http://lab.invalid/s3cr3t and more"}, "notify.url: expected a URL"),
        ({"notify": {"events": "failed"}}, "notify: give either url, or secret"),
        ({"notify": {"secret": "HOOK", "events": "ended"}}, "notify.events: 'ended' is not known. Use succ"),
    ],
)
def test_a_mistake_is_named_without_quoting_a_secret(sections, error):
    with pytest.raises(InputError, match=f"^{re.escape(error)}") as refusal:
        parse_job(document(**sections))
    assert "s3cr3t" not in str(refusal.value)


def test_a_host_is_allowed_on_the_ports_of_the_web_or_on_the_one_that_is_named():
    hosts = allowed_hosts(["Hooks.invalid, lab.invalid:5000", "[::1]:8000", "tls.invalid:443"])
    allowed = ["https://hooks.INVALID:443/a", "http://hooks.invalid", "http://lab.invalid:5000?a"]
    refused = {
        "http://hooks.invalid:22/s3cr3t": "hooks.invalid:22",
        "https://hooks.invalid.other.invalid": "hooks.invalid.other.invalid",
        "https://lab.invalid": "lab.invalid",
        "http://[::1]:8001": "[::1]:8001",
    }

    def destination(url):
        return destinations.destination_of("notify", NotifySpec(url=url), User("ada", Role.ADMIN), hosts)

    for url in [*allowed, "http://[::1]:8000", "https://tls.invalid"]:
        assert destination(url).url == url
    for url, host in refused.items():
        with pytest.raises(Denied, match=re.escape(f"`meshwright serve --allow-host {host}`")):
            destination(url)


@pytest.mark.parametrize("given", ["https://hooks.invalid/s3cr3t", "*.invalid", "lab.invalid:port"])
def test_serve_refuses_what_is_no_host_in_its_flag_or_its_variable(given):
    for result in (
        in_process("serve", "--allow-host", given),
        in_process("serve", MESHWRIGHT_ALLOW_HOSTS=given),
    ):
        assert "--allow-host: expected HOST or HOST:PORT" in one_line(result, 2)
        assert "s3cr3t" not in result.stderr


def test_a_submission_a_resume_and_a_sweep_are_refused_what_the_owner_may_not_use(served, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "the-service's-own")
    monkeypatch.setenv("HOOK", "no URL")
    monkeypatch.delenv("ABSENT", raising=False)
    ada = served.member("ada", grant=["ABSENT", "HOOK"])
    for sections, error in [
        (
            mlflow("http://lab.invalid:5000"),
            "tracking.mlflow.url: the service may not send to lab.invalid:5000",
        ),
        ({"tracking": {"wandb": "lab"}}, "tracking.wandb.secret: WANDB_API_KEY is not granted to ada"),
        ({"tracking": {"wandb": {"secret": "ABSENT"}}}, "ABSENT is not in the service's environment"),
        ({"tracking": {"wandb": {"secret": "HOOK"}}}, "the service may not send to api.wandb.ai"),
        ({"notify": {"secret": "HOOK"}}, "notify.secret: HOOK must hold a URL"),
    ]:
        with pytest.raises((ServiceError, ValueError), match=re.escape(error)):
            ada.submit(document(**sections))
    with pytest.raises(ServiceError, match=r"may not send to lab\.invalid"):
        served.finished().resume({"training.steps": 20, "notify": "http://lab.invalid"})
    with pytest.raises(ValueError, match=r"notify\.url: a sweep cannot vary this"):  # It would name the runs.
        ada.submit_sweep(document(), {"notify.url": ["http://lab.invalid/a", "http://lab.invalid/b"]})
    monkeypatch.setattr(destinations, "_is_installed", lambda library: False)
    with pytest.raises(ValueError, match=re.escape("Install Meshwright there with [wandb]")):
        ada.submit(document(tracking={"wandb": {"offline": True}}))


@pytest.mark.slow
def test_mlflow_gets_only_the_named_secret_and_its_redirects_are_not_followed(
    tmp_path, listener, monkeypatch
):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login service password its-own-password\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "the-services-own-token")
    monkeypatch.setenv("LAB_KEY", "a-granted-s3cr3t")
    listener.status, listener.location = 302, f"{listener.url}/elsewhere"
    basic = base64.b64encode(b"me:a-granted-s3cr3t").decode()
    cases = {
        "plain": ({}, None),
        "token": ({"secret": "LAB_KEY"}, "Bearer a-granted-s3cr3t"),
        "basic": ({"secret": "LAB_KEY", "username": "me"}, f"Basic {basic}"),
    }
    with serving(tmp_path / "home", hosts={listener.host}) as served:
        jobs = [
            served.finished(Started(0), **mlflow(f"{listener.url}/{name}", **keys))
            for name, (keys, _) in cases.items()
        ]
        assert all("302" in notice(job, "tracking.mlflow: ") for job in jobs)
        wait_for(lambda: len(listener.requests) > 2 * len(cases))
        said = [text for job in jobs for text in notices(job)]

    sent = {
        (request.path.split("/")[1], request.headers.get("Authorization")) for request in listener.requests
    }
    assert sent == {(name, header) for name, (_, header) in cases.items()}
    assert len(said) == len(cases)
    assert "Bearer [LAB_KEY]" in said[1]
    assert not any("s3cr3t" in text or basic in text for text in said)


def test_editors_take_text_in_place_of_a_section_too():
    job = document(tracking={"wandb": "lab", "mlflow": "http://lab.invalid"}, notify="http://lab.invalid/a")
    jsonschema.validate(job, JobSpec.model_json_schema())
    spec = parse_job(job)
    assert (spec.tracking.wandb.project, spec.notify.url) == ("lab", "http://lab.invalid/a")
