"""Who may do what. Every operation asks `check`, whether its call came by gRPC or from a page."""

import time
from dataclasses import dataclass
from enum import Enum, StrEnum

from meshwright.events.texts import encodable
from meshwright.spec.credentials import hide_credentials
from meshwright_service.jobs.errors import Denied
from meshwright_service.store import Action, Role, User

_LONGEST_DETAIL = 500


@dataclass(frozen=True)
class Principal:
    """Who is calling."""

    name: str
    role: Role


class Act(StrEnum):
    LOOK = "look"
    PLAN = "plan"
    SUBMIT = "submit"
    STOP = "stop"
    RESUME = "resume"
    DELETE = "delete"
    PROFILE = "profile"
    KEEP_LINKS = "keep links"
    FORGET_LINKS = "forget links"
    ADD_USER = "add user"
    SET_USER = "set user"
    REMOVE_USER = "remove user"
    AUDIT = "read the record of actions"


class Who(Enum):
    """An admin may do everything."""

    EVERYONE = "everyone"
    MEMBERS = "a member or an admin"
    OWNER = "its owner or an admin"
    ADMINS = "an admin"


RULES = {
    Act.LOOK: Who.EVERYONE,
    Act.PLAN: Who.MEMBERS,  # It runs the job's code.
    Act.SUBMIT: Who.MEMBERS,
    Act.STOP: Who.OWNER,
    Act.RESUME: Who.OWNER,
    Act.DELETE: Who.OWNER,
    Act.PROFILE: Who.OWNER,
    Act.KEEP_LINKS: Who.ADMINS,  # Everyone's jobs are planned with them.
    Act.FORGET_LINKS: Who.ADMINS,
    Act.ADD_USER: Who.ADMINS,
    Act.SET_USER: Who.ADMINS,
    Act.REMOVE_USER: Who.ADMINS,
    Act.AUDIT: Who.ADMINS,
}


def may(caller: Principal, act: Act, owner: str | None = None) -> bool:
    """`owner` is that of the job or sweep that the act is on."""
    who = RULES[act]
    if who is Who.EVERYONE or caller.role is Role.ADMIN:
        return True
    return caller.role is Role.MEMBER and (who is Who.MEMBERS or (who is Who.OWNER and owner == caller.name))


def check(caller: Principal, act: Act, owner: str | None = None) -> None:
    if may(caller, act, owner):
        return
    if caller.role is Role.MEMBER and RULES[act] is Who.OWNER:
        raise Denied(f"This belongs to {owner}. Only {Who.OWNER.value} may {act} it.")
    who = Who.MEMBERS if RULES[act] is Who.OWNER else RULES[act]
    raise Denied(f"You are signed in as {caller.name}, a {caller.role}. Only {who.value} may {act}.")


def check_grant(owner: User, key: str, secret: str) -> None:
    """Call it before looking in the environment, so that no one learns what that has of others' secrets."""
    if not owner.has_secret(secret):
        raise Denied(
            f"{key}: {secret} is not granted to {owner.name}. "
            f"An admin can grant it with `meshwright user set {owner.name} --grant {secret}`."
        )


def action(caller: Principal, act: Act, subject: str, detail: str = "") -> Action:
    """The record of what `caller` does, which the store commits with the change."""
    detail = encodable(hide_credentials(detail)[:_LONGEST_DETAIL])
    return Action(time.time(), caller.name, act.value, subject, detail)
