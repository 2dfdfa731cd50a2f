"""Users and their tokens: who a caller is, and what an admin can do about that."""

import collections
import dataclasses
import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.schema.errors import one_of
from meshwright.schema.fields import LARGEST_COUNT
from meshwright.spec import InputError
from meshwright.spec.code import RESERVED_PREFIXES
from meshwright_service.jobs.errors import Conflict, UnknownUser
from meshwright_service.jobs.permissions import Act, Principal, action, check
from meshwright_service.store import FIRST_ADMIN, Action, Role, Store, User

HIGHEST_PRIORITY = 1000
MOST_USERS = 10_000
MOST_GRANTS = 200
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_SHARED_MACHINE = (
    "This service has no --relay, so any job can run code as the service's own user and read its token. "
    "Unless you trust all members with that, deploy the service as docs/guides/deployment.md describes."
)


@dataclass(frozen=True)
class Changes:
    """What to set of a user. A field that is None or empty changes nothing."""

    role: str | None = None
    quota: int | None = None
    lifts_quota: bool = False
    max_priority: int | None = None
    grant: Sequence[str] = ()
    withdraw: Sequence[str] = ()
    renews_token: bool = False
    revokes_token: bool = False


@dataclass(frozen=True)
class Account:
    """A user as others see them."""

    user: User
    has_token: bool
    chips: int
    """The accelerators that their jobs hold now, or else the `cpu` hosts. A quota counts the two apart."""
    token: str | None = dataclasses.field(default=None, repr=False)
    """A new one, which is never shown again."""
    notes: tuple[str, ...] = ()


def token_digest(token: str) -> str:
    """A user's token is 256 random bits, so a quick hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Users:
    def __init__(self, store: Store, service_token: str, shares_machine: bool) -> None:
        self._store, self._table = store, store.users
        self._service_digest, self._shares_machine = token_digest(service_token), shares_machine

    @property
    def are_several(self) -> bool:
        """Whether there is any user but the first admin."""
        return len(self._table.by_name) > 1

    def holder_of(self, digest: str) -> Principal | None:
        """Whose token has this digest. None if it is no one's, or has been revoked."""
        if secrets.compare_digest(digest, self._service_digest):
            return Principal(FIRST_ADMIN, Role.ADMIN)
        user = self._table.by_token_digest.get(digest)
        return Principal(user.name, user.role) if user else None

    def list(self, caller: Principal) -> Sequence[Account]:
        """Only an admin sees which secrets others have."""
        check(caller, Act.LOOK)
        chips = self._chips()
        return [
            Account(
                user if caller.role is Role.ADMIN or user.name == caller.name else _without_grants(user),
                has_token=bool(user.token_digest) or user.name == FIRST_ADMIN,
                chips=chips.get(user.name, 0),
            )
            for user in self._table.by_name.values()
        ]

    def add(self, caller: Principal, name: str, changes: Changes) -> Account:
        check(caller, Act.ADD_USER)
        if not _NAME.fullmatch(name):
            raise InputError(
                f"name: {name[:80]!r} cannot be a user's. Use up to 64 of A-Z, a-z, 0-9 and . _ @ -, "
                "beginning with a letter or digit."
            )
        for other in (other for other in self._table.by_name if other.lower() == name.lower()):
            raise Conflict(f"There is a user {other} already. `meshwright user set` changes them.")
        if len(self._table.by_name) >= MOST_USERS:
            raise Conflict(f"The service has its limit of {MOST_USERS:,} users. Remove some first.")
        changes = dataclasses.replace(changes, role=changes.role or Role.MEMBER.value, renews_token=True)
        notes = []
        if count := self._store.count_jobs_of(name):
            notes.append(f"{name} owns the jobs of an earlier user of that name, of which there are {count}.")
        if self._shares_machine and changes.role == Role.MEMBER:
            notes.append(_SHARED_MACHINE)
        return self._put(caller, Act.ADD_USER, User(name, Role.VIEWER), changes, notes)

    def set(self, caller: Principal, name: str, changes: Changes) -> Account:
        check(caller, Act.SET_USER)
        user = self._stored(name)
        if name == FIRST_ADMIN and (changes.renews_token or changes.revokes_token):
            raise Conflict(
                f"{name} has the service's own token. To replace it, change MESHWRIGHT_TOKEN or delete the "
                "file `token` in the service's home folder, and start the service again."
            )
        if name == FIRST_ADMIN and changes.role not in (None, Role.ADMIN):
            raise Conflict(f"{name} has the service's own token, and stays an admin.")
        return self._put(caller, Act.SET_USER, user, changes, [])

    def remove(self, caller: Principal, name: str) -> Sequence[str]:
        """Their token stops working, and their jobs stay. Returns the ids of those that have not ended."""
        check(caller, Act.REMOVE_USER)
        if self._stored(name).name == FIRST_ADMIN:
            raise Conflict(f"{name} has the service's own token, and cannot be removed.")
        self._table.remove(name, action(caller, Act.REMOVE_USER, name))
        return [job.id for job in self._store.live_jobs() if job.owner == name]

    async def actions(
        self, caller: Principal, user: str, subject: str, before: int | None, limit: int
    ) -> Sequence[Action]:
        """The newest first."""
        check(caller, Act.AUDIT)
        return await self._store.reports.read(lambda snapshot: snapshot.actions(user, subject, before, limit))

    def _put(
        self, caller: Principal, act: Act, before: User, changes: Changes, notes: Sequence[str]
    ) -> Account:
        user, token = _changed(before, changes), None
        if changes.renews_token:
            token = f"mw_{secrets.token_urlsafe(32)}"
        if changes.renews_token or changes.revokes_token:
            user = dataclasses.replace(user, token_digest=token and token_digest(token))
        self._table.put(user, action(caller, act, user.name, _described(user, changes)))
        has_token = bool(user.token_digest) or user.name == FIRST_ADMIN
        return Account(user, has_token, self._chips().get(user.name, 0), token, tuple(notes))

    def _stored(self, name: str) -> User:
        if (user := self._table.by_name.get(name)) is None:
            raise UnknownUser(name)
        return user

    def _chips(self) -> dict[str, int]:
        hosts, chips = collections.Counter[str](), collections.Counter[str]()
        for job in (job for job in self._store.live_jobs() if job.gang):
            (chips if any(rank.chips for rank in job.ranks) else hosts)[job.owner] += job.chips
        return dict(hosts) | dict(chips)


def _without_grants(user: User) -> User:
    return dataclasses.replace(user, secrets=())


def _changed(user: User, changes: Changes) -> User:
    if changes.role is not None and changes.role not in tuple(Role):
        raise InputError(f"role: expected {one_of(Role)}, got {changes.role[:80]!r}.")
    if changes.quota is not None and (changes.lifts_quota or not 0 <= changes.quota <= LARGEST_COUNT):
        raise InputError(f"quota: expected either 0 or more chips or none, got {changes.quota}.")
    if abs(changes.max_priority or 0) > HIGHEST_PRIORITY:
        raise InputError(f"max_priority: expected -1000 to 1000, got {changes.max_priority}.")
    if changes.renews_token and changes.revokes_token:
        raise InputError("new_token: it revokes the old token too. Leave out revoke_token.")
    for position, name in enumerate(changes.grant, 1):
        # The entry is not quoted: it may be a secret's value, given by mistake.
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"grant: entry {position} is not a variable's name. Use one like HF_TOKEN.")
        if name.startswith(RESERVED_PREFIXES):
            raise InputError(f"grant: {name} belongs to the service, and no job may have it.")
    for name in (name for name in changes.withdraw if name not in user.secrets):
        raise InputError(f"withdraw: {name[:80]!r} is not granted to {user.name}.")
    if len(granted := {*user.secrets, *changes.grant} - set(changes.withdraw)) > MOST_GRANTS:
        raise InputError(f"grant: a user may have at most {MOST_GRANTS} secrets.")
    role, priority = Role(changes.role or user.role), changes.max_priority
    if priority is None and (role is Role.ADMIN) != (user.role is Role.ADMIN):
        priority = HIGHEST_PRIORITY if role is Role.ADMIN else 0
    return dataclasses.replace(
        user,
        role=role,
        quota=changes.quota if changes.quota is not None or changes.lifts_quota else user.quota,
        max_priority=user.max_priority if priority is None else priority,
        secrets=tuple(sorted(granted)),
    )


def _described(user: User, changes: Changes) -> str:
    parts = {
        f"role {user.role}": changes.role,
        f"quota {'none' if user.quota is None else user.quota}": changes.quota is not None
        or changes.lifts_quota,
        f"highest priority {user.max_priority}": changes.max_priority is not None,
        f"granted {' '.join(changes.grant)}": changes.grant,
        f"withdrew {' '.join(changes.withdraw)}": changes.withdraw,
        "new token": changes.renews_token,
        "token revoked": changes.revokes_token,
    }
    return ", ".join(text for text, was_set in parts.items() if was_set)
