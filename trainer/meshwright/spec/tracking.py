"""The job file's `tracking` and `notify` sections. A service acts on them, and no worker does."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from meshwright.schema.fields import Section, Text
from meshwright.spec.code import RESERVED_PREFIXES
from meshwright.spec.credentials import HIDDEN

# It is strict, so that no library can find another host in a URL than the one that was checked.
_URL = re.compile(
    r"(?P<scheme>https?)://(?P<name>[a-z0-9_][a-z0-9_.-]{0,252}|\[[0-9a-f:.]{2,45}\])(:(?P<port>[0-9]{1,5}))?"
    r"(?P<rest>[/?][!-\[\]-~]*)?",
    re.ASCII | re.IGNORECASE,
)
_USUAL_PORTS = {"http": 80, "https": 443}

Happening = Literal["succeeded", "failed", "stopped", "restarted"]


def host_of(url: str) -> str:
    """Such as `example.com`, or `example.com:5000` if the port is not the scheme's own.

    The `ValueError` for a bad URL does not quote it, since it may hold a secret.
    """
    if re.match(r"https?://[^/?#]*@", url, re.IGNORECASE):
        raise ValueError("a URL may not hold a user or a password. Name a secret in its place")
    if not (found := _URL.fullmatch(url)) or not 0 < int(found["port"] or 1) < 2**16:
        raise ValueError("expected a URL such as https://HOST/PATH or http://HOST:PORT, in ASCII")
    usual = _USUAL_PORTS[found["scheme"].lower()]
    port = int(found["port"] or usual)
    return found["name"].lower() + ("" if port == usual else f":{port}")


def without_webhook(document: dict[str, Any]) -> dict[str, Any]:
    """A job with only the host of its webhook's URL. Whoever knows the rest can post there."""
    match document.get("notify"):
        case str(url):
            return document | {"notify": _without_path(url)}
        case {"url": str(url)}:
            return document | {"notify": document["notify"] | {"url": _without_path(url)}}
    return document


def _without_path(url: str) -> str:
    found = _URL.fullmatch(url)
    if found and found["rest"] in (None, "/"):
        return url
    return f"{url[: found.start('rest')]}/{HIDDEN}" if found else HIDDEN


def _url(url: str) -> str:
    host_of(url)
    return url


def _server(url: str) -> str:
    if "?" in url or "#" in url:
        raise ValueError("expected the server's own address, without a ? or # and what follows it")
    return _url(url).rstrip("/")


def _secret(name: str) -> str:
    # The name is not quoted: it may be a secret's value, given by mistake. A key often looks like a name.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,127}", name):
        raise ValueError("expected the name of a variable in capitals, such as LAB_KEY, and not its value")
    if name.startswith(RESERVED_PREFIXES):
        raise ValueError(f"{name} belongs to the service. Use another name")
    return name


def _wandb_name(name: str) -> str:
    if len(name) > 128 or not set(name).isdisjoint("/\\#?%:"):
        raise ValueError(r"W&B takes up to 128 characters, and none of / \ # ? % :")
    return name


def _short_for(section: type[Section], key: str) -> BeforeValidator:
    """Takes text in place of the section, as the value of one key."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value, section | str | None
    )


_Server = Annotated[Text, AfterValidator(_server)]
_Secret = Annotated[str, AfterValidator(_secret)]
_WandbName = Annotated[Text, AfterValidator(_wandb_name)]
_Happenings = Annotated[
    tuple[Happening, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class WandbSpec(Section):
    """A run in Weights & Biases. Text in place of the section is its `project`."""

    project: _WandbName = "meshwright"
    """It is made if it does not exist."""
    entity: _WandbName | None = None
    """The team. Default: that of the API key."""
    offline: bool = False
    """Write files for `wandb sync` in the service's home folder, and contact no server."""
    url: _Server = "https://api.wandb.ai"
    """The server's API, on a host that the service allows."""
    secret: _Secret = "WANDB_API_KEY"
    """The name of the secret that holds the API key."""


class MlflowSpec(Section):
    """A run on an MLflow server. Text in place of the section is its `url`."""

    url: _Server
    """The tracking server, on a host that the service allows."""
    experiment: Annotated[Text, Field(max_length=500)] = "meshwright"
    """It is made if it does not exist."""
    secret: _Secret | None = None
    """The name of the secret that holds a bearer token, or the password of `username`."""
    username: Annotated[Text, Field(max_length=255)] | None = None
    """For a server with basic authentication."""

    @model_validator(mode="after")
    def _has_a_password(self) -> Self:
        if self.username and not self.secret:
            raise ValueError("username needs a password. Set secret to the name of the secret that holds it")
        return self


class TrackingSpec(Section):
    """Where a service sends the job's settings and logged steps. See [trackers](../guides/trackers.md)."""

    wandb: Annotated[WandbSpec | None, _short_for(WandbSpec, "project")] = None
    """The service needs the `wandb` extra for it."""
    mlflow: Annotated[MlflowSpec | None, _short_for(MlflowSpec, "url")] = None
    """The service needs the `mlflow` extra for it."""

    @model_validator(mode="before")
    @classmethod
    def _names_a_tracker(cls, values: Any) -> Any:
        """In YAML a bare `wandb:` is null, with which the job would run and not be tracked."""
        if values == {"wandb": None}:
            raise ValueError("wandb is empty. Give it a project's name, or leave out tracking")
        return values


class NotifySpec(Section):
    """A [webhook](../guides/trackers.md#webhooks). Text in place of the section is its `url`."""

    url: Annotated[Text, AfterValidator(_url)] | None = None
    """Where to post, on a host that the service allows. Only its host is ever shown."""
    secret: _Secret | None = None
    """In place of `url`: the name of the secret that holds it."""
    events: _Happenings = ("succeeded", "failed", "stopped", "restarted")
    """When to post."""

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if (self.url is None) == (self.secret is None):
            raise ValueError("give either url, or secret with the name of the secret that holds the URL")
        return self


Notify = Annotated[NotifySpec | None, _short_for(NotifySpec, "url")]
Outlet = WandbSpec | MlflowSpec | NotifySpec
_NOTIFY = TypeAdapter[NotifySpec | None](Notify)


def sections_of(document: dict[str, Any]) -> dict[str, Any]:
    """A job's trackers and webhook as they were written, by key, such as `tracking.wandb`."""
    sections = {f"tracking.{name}": value for name, value in (document.get("tracking") or {}).items()}
    sections["notify"] = document.get("notify")
    return {key: value for key, value in sections.items() if value is not None}


def outlet_in(document: dict[str, Any], key: str) -> Outlet | None:
    """One of `sections_of` a job that was accepted, with its defaults."""
    if (section := sections_of(document).get(key)) is None:
        return None
    if key == "notify":
        return _NOTIFY.validate_python(section)
    name = key.removeprefix("tracking.")
    return getattr(TrackingSpec.model_validate({name: section}), name)
