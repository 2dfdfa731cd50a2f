"""The service's users, what they have used, and what they have done."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from meshwright.events.texts import encodable
from meshwright_client.connection import Connection
from meshwright_protos.v1 import jobs_pb2 as pb


@dataclass(frozen=True)
class User:
    name: str
    role: str
    """One of "admin", "member" and "viewer"."""
    quota: int | None
    """In chips. None is no limit."""
    max_priority: int
    secrets: tuple[str, ...]
    """The names that were granted. Only an admin sees those of others."""
    has_token: bool
    chips: int
    """Those that their jobs hold now."""
    token: str | None = field(repr=False)
    """Only from the call that made it."""
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Action:
    time: datetime
    user: str
    act: str
    subject: str
    """The id of a job or a sweep, or the name of a user."""
    detail: str


@dataclass(frozen=True)
class Share:
    name: str
    """A user or a tag. It is empty for the jobs that have no tag."""
    jobs: int
    chip_hours: float
    goodput: float | None
    """The part of the chip-hours that went into steps which were kept."""
    by_accelerator: dict[str, float]


@dataclass(frozen=True)
class Usage:
    since: datetime
    users: tuple[Share, ...]
    tags: tuple[Share, ...]
    """A job counts in full under each of its tags."""


class Users:
    """`Client.users`. All but `list` need an admin's token."""

    def __init__(self, connection: Connection) -> None:
        self._call, self._pages = connection.call, connection.pages

    def list(self) -> Sequence[User]:
        return [*map(_user_of, self._call(lambda stub: stub.ListUsers, pb.ListUsersRequest()).users)]

    def add(
        self,
        name: str,
        role: str = "member",
        *,
        quota: int | None = None,
        max_priority: int | None = None,
        grant: Iterable[str] = (),
    ) -> User:
        """The result has the user's `token`, which cannot be read again."""
        request = pb.AddUserRequest(
            name=encodable(name), settings=_settings(role, quota, max_priority, grant)
        )
        return _user_of(self._call(lambda stub: stub.AddUser, request, repeatable=False))

    def set(
        self,
        name: str,
        role: str | None = None,
        *,
        quota: int | Literal["none"] | None = None,
        max_priority: int | None = None,
        grant: Iterable[str] = (),
        withdraw: Iterable[str] = (),
        new_token: bool = False,
        revoke_token: bool = False,
    ) -> User:
        """Changes only what is given. A `quota` of "none" lifts it, and `new_token` revokes the old one."""
        settings = _settings(role, quota, max_priority, grant, withdraw)
        request = pb.SetUserRequest(
            name=encodable(name), settings=settings, new_token=new_token, revoke_token=revoke_token
        )
        return _user_of(self._call(lambda stub: stub.SetUser, request, repeatable=False))

    def remove(self, name: str) -> tuple[str, ...]:
        """Their jobs stay. Returns the ids of those that have not ended."""
        request = pb.RemoveUserRequest(name=encodable(name))
        return tuple(self._call(lambda stub: stub.RemoveUser, request, repeatable=False).live_jobs)

    def actions(self, *, user: str = "", subject: str = "") -> Iterator[Action]:
        """Who did what, newest first."""
        request = pb.ListActionsRequest(user=encodable(user), subject=encodable(subject))
        for page in self._pages(lambda stub: stub.ListActions, request):
            for each in page.actions:
                yield Action(each.time.ToDatetime(UTC), each.user, each.act, each.subject, each.detail)


def usage_of(usage: pb.Usage) -> Usage:
    def share_of(share: pb.Share) -> Share:
        goodput = share.goodput if share.HasField("goodput") else None
        return Share(share.name, share.jobs, share.chip_hours, goodput, dict(share.by_accelerator))

    users, tags = (tuple(map(share_of, shares)) for shares in (usage.users, usage.tags))
    return Usage(usage.since.ToDatetime(UTC), users, tags)


def _settings(
    role: str | None,
    quota: int | Literal["none"] | None,
    max_priority: int | None,
    grant: Iterable[str],
    withdraw: Iterable[str] = (),
) -> pb.UserSettings:
    def names(given: Iterable[str]) -> Iterable[str]:
        return map(encodable, [given] if isinstance(given, str) else given)

    return pb.UserSettings(
        role=encodable(role or ""),
        quota=None if quota == "none" else quota,
        no_quota=quota == "none",
        max_priority=max_priority,
        grant=names(grant),
        withdraw=names(withdraw),
    )


def _user_of(user: pb.User) -> User:
    return User(
        name=user.name,
        role=user.role,
        quota=user.quota if user.HasField("quota") else None,
        max_priority=user.max_priority,
        secrets=tuple(user.secrets),
        has_token=user.has_token,
        chips=user.chips,
        token=user.token or None,
        notes=tuple(user.notes),
    )
