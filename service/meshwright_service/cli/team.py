"""The commands on users, their usage and their actions."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal

from meshwright_client import Client, Share, User
from meshwright_client.discovery import input_error
from meshwright_service.cli.terminal import say, say_json, say_table, tell

_SHOWN_ONCE = "This token is shown only once. {name} sets MESHWRIGHT_TOKEN to it, and signs in with it."


def add(name: str, role: str, quota: str | None, json_output: bool, **settings: Any) -> None:
    chips = _quota(quota)
    with Client() as client:
        user = client.users.add(name, role, quota=None if chips == "none" else chips, **settings)
    _say_token(user, json_output)


def change(name: str, role: str | None, quota: str | None, json_output: bool, **settings: Any) -> None:
    if role is None and quota is None and settings["max_priority"] is None and not any(settings.values()):
        raise input_error(
            "Give something to change, such as --quota 8. `meshwright user set --help` has all."
        )
    with Client() as client:
        user = client.users.set(name, role, quota=_quota(quota), **settings)
    if user.token:
        _say_token(user, json_output)
    else:
        _say_users([user], json_output)


def list_users(json_output: bool) -> None:
    with Client() as client:
        _say_users(client.users.list(), json_output)


def remove(name: str, json_output: bool) -> None:
    with Client() as client:
        live = client.users.remove(name)
    if json_output:
        say_json({"name": name, "live_jobs": live})
    else:
        say(f"Removed {name}. Their token no longer works, and their jobs stay.")
    if live:
        tell(f"Jobs of theirs that have not ended: {len(live)}. `meshwright list --owner {name}` shows them.")


def usage(days: float, json_output: bool) -> None:
    with Client() as client:
        found = client.usage(days)
    for kind, shares in (("user", found.users), ("tag", found.tags)):
        if json_output:
            for share in shares:
                figures = dataclasses.asdict(share)
                say_json({kind: figures.pop("name") or None, **figures})
        elif kind == "user" or any(share.name for share in shares):
            say("" if kind == "tag" else f"Since {found.since.astimezone():%Y-%m-%d %H:%M}")
            say_table([kind.upper(), "JOBS", "CHIP_HOURS", "GOODPUT", "ON"], map(_share_row, shares))


def audit(user: str, subject: str, limit: int, json_output: bool) -> None:
    with Client() as client:
        actions = list(itertools.islice(client.users.actions(user=user, subject=subject), limit))
    if json_output:
        for action in actions:
            say_json(vars(action) | {"time": action.time.isoformat()})
        return
    say_table(
        ["TIME", "USER", "ACT", "SUBJECT", "DETAIL"],
        ([f"{x.time.astimezone():%Y-%m-%d %H:%M:%S}", x.user, x.act, x.subject, x.detail] for x in actions),
    )


def _quota(text: str | None) -> int | Literal["none"] | None:
    if text is None:
        return None
    if text.lower() == "none":
        return "none"
    if not (text.isascii() and text.isdecimal() and len(text) <= 9):
        raise input_error(f"--quota: expected a number of chips or none, got {text[:80]!r}.")
    return int(text)


def _say_token(user: User, json_output: bool) -> None:
    if json_output:
        say_json({"name": user.name, "role": user.role, "token": user.token})
    else:
        say(user.token or "")
        tell(_SHOWN_ONCE.format(name=user.name))
    for note in user.notes:
        tell(f"warning: {note}")


def _say_users(users: Sequence[User], json_output: bool) -> None:
    if json_output:
        for user in users:
            say_json({key: value for key, value in vars(user).items() if key not in ("token", "notes")})
        return
    say_table(
        ["NAME", "ROLE", "CHIPS", "QUOTA", "MAX_PRIORITY", "TOKEN", "SECRETS"],
        (
            [
                user.name,
                user.role,
                user.chips,
                "none" if user.quota is None else user.quota,
                user.max_priority,
                "valid" if user.has_token else "revoked",
                "all" if user.role == "admin" else ",".join(user.secrets) or "-",
            ]
            for user in users
        ),
    )


def _share_row(share: Share) -> list[object]:
    goodput = "-" if share.goodput is None else f"{share.goodput:.1%}"
    kinds = ",".join(sorted(share.by_accelerator, key=lambda kind: -share.by_accelerator[kind]))
    return [share.name or "(none)", share.jobs, f"{share.chip_hours:.2f}", goodput, kinds]
