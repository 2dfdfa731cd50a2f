import asyncio
import errno
import time
from pathlib import Path

import httpx
import pytest

from meshwright_service.dashboard import sessions, viewing_key
from meshwright_service.dashboard.sessions import SESSION_SECONDS, Sessions
from tests.service.fakes import TOKEN, serving


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.json"


def begin(opened, token="one"):
    return asyncio.run(opened.begin(token, replacing=""))


def test_a_session_outlasts_a_restart_unless_it_was_signed_out_and_only_its_digest_is_stored(tmp_path, path):
    def ask(served, method, address, cookies=None, **options):
        with httpx.Client(base_url=served.ports.dashboard_url, cookies=cookies, trust_env=False) as client:
            return client.request(method, address, **options)

    with serving(tmp_path) as served:
        kept, ended = (dict(ask(served, "GET", f"/?token={TOKEN}").cookies) for _ in range(2))
        ask(served, "POST", "/sign-out", ended)
    assert not any(secret in path.read_text() for secret in (TOKEN, *kept.values()))
    assert path.stat().st_mode & 0o077 == 0
    with serving(tmp_path) as served:
        for cookies, owner, status in ((kept, kept, 404), (kept, ended, 403), (ended, ended, 401)):
            key = {"x-meshwright-key": owner["meshwright_key"]}
            assert ask(served, "POST", "/actions/stop/nothing", cookies, headers=key).status_code == status


def test_signing_in_with_the_view_token_ends_the_right_to_act(stranger):
    earlier = dict(stranger.get(f"/?token={TOKEN}").cookies)
    key = {"x-meshwright-key": earlier["meshwright_key"]}
    stranger.get(f"/?token={viewing_key(TOKEN)}")
    assert stranger.post("/actions/stop/nothing", headers=key).status_code == 403
    for address in ("/", "/submit", "/metrics", "/jobs/nothing"):
        assert stranger.get(address).headers["cache-control"] == "no-store"
    stranger.cookies = earlier
    assert stranger.get("/").status_code == 401


def test_another_token_ends_every_session_for_good(path):
    cookie = begin(Sessions(path, "first"))
    assert Sessions(path, "first").find(cookie).token == "one"
    assert [Sessions(path, secret).find(cookie) for secret in ("second", "first")] == [None, None]


def test_sessions_are_bounded_in_number_and_age_and_a_token_pushes_out_only_its_own(path, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_SESSIONS", 2)
    opened = Sessions(path, "secret")
    cookies = [begin(opened), *(begin(opened, "another") for _ in range(3))]
    assert [opened.find(cookie) is not None for cookie in cookies] == [True, False, True, True]
    later = time.time() + SESSION_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert not any(map(opened.find, cookies))


def test_on_a_full_disk_signing_in_works_and_signing_out_outlasts_a_restart(path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    opened = Sessions(path, "secret")
    first = begin(opened)
    monkeypatch.setattr(Path, "write_text", full)
    second = begin(opened)
    assert opened.find(second)
    assert Sessions(path, "secret").find(first)
    asyncio.run(opened.end(first))
    assert (opened.find(first), Sessions(path, "secret").find(first)) == (None, None)
    assert opened.find(second)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"open": 1}'])
def test_a_damaged_file_holds_no_session(path, content):
    path.write_bytes(content)
    cookie = begin(Sessions(path, "secret"))
    assert Sessions(path, "secret").find(cookie)
