"""The pages on users, their usage and their actions, and what their forms do."""

import collections

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from meshwright_service.dashboard.access import ACTIONS, Caller
from meshwright_service.dashboard.forms import fields_of, go_to
from meshwright_service.dashboard.pages import Position, Words
from meshwright_service.dashboard.rendering import fragment, page
from meshwright_service.dashboard.user_form import changes_in
from meshwright_service.jobs import Account, Changes, Jobs, Principal, Users
from meshwright_service.jobs.errors import UnknownUser
from meshwright_service.jobs.usage import USUAL_DAYS

_ACTIONS_ON_A_PAGE = 100
_ACTIONS_OF_A_USER = 10


def add_routes(app: FastAPI, jobs: Jobs, users: Users) -> None:
    def accounts(caller: Principal) -> dict[str, Account]:
        return {account.user.name: account for account in users.list(caller)}

    @app.get("/usage")
    async def usage(caller: Caller, request: Request, days: float = USUAL_DAYS) -> Response:
        found = await jobs.usage(caller, days)
        hours: dict[str, float] = collections.defaultdict(float)
        for share in found.users:
            for accelerator, spent in share.by_accelerator.items():
                hours[accelerator] += spent
        return await page(
            request, "usage.html", usage=found, days=days, hours=hours, accounts=accounts(caller)
        )

    @app.get("/users")
    async def user_list(caller: Caller, request: Request) -> Response:
        return await page(request, "team/users.html", accounts=users.list(caller))

    @app.get("/users/{name}")
    async def user(caller: Caller, request: Request, name: str) -> Response:
        actions = await users.actions(caller, name, "", None, _ACTIONS_OF_A_USER)
        if (account := accounts(caller).get(name)) is None:
            raise UnknownUser(name)
        return await page(request, "team/user.html", account=account, actions=actions)

    @app.get("/audit")
    async def audit(
        caller: Caller, request: Request, user: Words = "", subject: Words = "", before: Position = 0
    ) -> Response:
        found = await users.actions(caller, user.strip(), subject.strip(), before, _ACTIONS_ON_A_PAGE + 1)
        return await page(
            request,
            "team/audit.html",
            actions=found[:_ACTIONS_ON_A_PAGE],
            older=found[-2].number if len(found) > _ACTIONS_ON_A_PAGE else None,
            is_first=not before,
            user=user,
            subject=subject,
            names=list(accounts(caller)),
        )

    @app.post(f"{ACTIONS}add-user")
    async def add(caller: Caller, request: Request) -> Response:
        fields = await fields_of(request)
        return await _show_token(users.add(caller, fields.get("name", "").strip(), changes_in(fields)))

    @app.post(ACTIONS + "set-user/{name}")
    async def change(caller: Caller, request: Request, name: str) -> Response:
        account = users.set(caller, name, changes_in(await fields_of(request)))
        return go_to("/users", [f"Saved {name}.", *account.notes])

    @app.post(ACTIONS + "renew-token/{name}")
    async def renew_token(caller: Caller, name: str) -> Response:
        return await _show_token(users.set(caller, name, Changes(renews_token=True)))

    @app.post(ACTIONS + "revoke-token/{name}")
    async def revoke_token(caller: Caller, name: str) -> Response:
        users.set(caller, name, Changes(revokes_token=True))
        return go_to(f"/users/{name}", [f"The token of {name} no longer works. Their jobs go on."])

    @app.post(ACTIONS + "remove-user/{name}")
    async def remove(caller: Caller, name: str) -> Response:
        live = users.remove(caller, name)
        notes = [f"Removed {name}. Their token no longer works, and their jobs stay."]
        if live:
            notes.append(f"Jobs of theirs that have not ended: {len(live):,}.")
        return go_to("/users", notes)


async def _show_token(account: Account) -> Response:
    """The token is in this answer alone: no address, page or browser's storage ever holds it."""
    return JSONResponse({"html": await fragment("team/token.html", account=account)})
