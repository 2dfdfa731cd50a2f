"""Who may use the service, and what each of them has done."""

import dataclasses
import json
import sqlite3
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Role(StrEnum):
    ADMIN = "admin"
    MEMBER = "member"
    VIEWER = "viewer"


@dataclass(frozen=True)
class User:
    name: str
    role: Role
    quota: int | None = None
    """In chips. None is no limit."""
    max_priority: int = 0
    secrets: tuple[str, ...] = ()
    """The names that were granted. An admin needs no grant."""
    token_digest: str | None = field(default=None, repr=False)

    def has_secret(self, name: str) -> bool:
        return self.role is Role.ADMIN or name in self.secrets


@dataclass(frozen=True)
class Action:
    time: float
    user: str
    act: str
    subject: str
    """The id of a job or a sweep, or the name of a user."""
    detail: str = ""
    number: int = 0
    """Its place in the record. The store gives it."""


class UserTable:
    """Every call looks its caller up, so all users are kept in memory too."""

    def __init__(self, database: sqlite3.Connection, change: Callable[..., object]) -> None:
        """`change` is the store's way to run a transaction."""
        self._database, self._change = database, change
        self.by_name: Mapping[str, User] = {}
        self.by_token_digest: Mapping[str, User] = {}
        self._load()

    def even_if_removed(self, name: str) -> User:
        """One who was removed still owns their jobs, and has no grant and no quota."""
        return self.by_name.get(name) or User(name, Role.VIEWER, quota=0)

    def put(self, user: User, action: Action) -> None:
        values = vars(user) | {"secrets": json.dumps(user.secrets)}
        statement = "REPLACE INTO users VALUES (:name, :role, :quota, :max_priority, :secrets, :token_digest)"
        self._write(statement, values, action)

    def remove(self, name: str, action: Action) -> None:
        self._write("DELETE FROM users WHERE name = :name", {"name": name}, action)

    def _write(self, statement: str, values: Mapping[str, object], action: Action) -> None:
        # It is vital, since a token must be revocable even while the disk is full.
        self._change(lambda: self._database.execute(statement, values), is_vital=True, action=action)
        self._load()

    def _load(self) -> None:
        query = "SELECT name, role, quota, max_priority, secrets, token_digest FROM users ORDER BY name"
        users = [
            User(name, Role(role), quota, max_priority, tuple(json.loads(secrets)), digest)
            for name, role, quota, max_priority, secrets, digest in self._database.execute(query)
        ]
        self.by_name = {user.name: user for user in users}
        self.by_token_digest = {user.token_digest: user for user in users if user.token_digest}


def record(database: sqlite3.Connection, action: Action | None) -> None:
    """Called within the transaction that makes the change, so that there is never one without the other."""
    if action:
        statement = "INSERT INTO actions (time, user, act, subject, detail) VALUES (?, ?, ?, ?, ?)"
        database.execute(statement, dataclasses.astuple(action)[:-1])


def actions(
    database: sqlite3.Connection, user: str, subject: str, before: int | None, limit: int
) -> list[Action]:
    """The newest first. An empty `user` or `subject` matches all."""
    filters = {name: value for name, value in (("user", user), ("subject", subject)) if value}
    conditions = " AND ".join([*(f"{name} = ?" for name in filters), "number < ?"])
    query = f"SELECT * FROM actions WHERE {conditions} ORDER BY number DESC LIMIT ?"
    return [Action(**row) for row in database.execute(query, (*filters.values(), before or 2**63 - 1, limit))]
