import socket
from importlib.resources import files

import pytest

from meshwright.spec import InputError
from meshwright_client import Client, ServiceError
from meshwright_service.dashboard import Health, Keys, make_dashboard, viewing_key
from meshwright_service.jobs import Operations
from meshwright_service.server import Home, Ports
from tests.service.fakes import TOKEN, document

VIEW = viewing_key(TOKEN)


def test_nothing_but_the_health_check_answers_without_a_token(served, stranger, tmp_path):
    job = served.finished(name="secret-name")
    routes = make_dashboard(
        Operations(None, None, None), Keys(TOKEN, VIEW), Health(lambda: 0), tmp_path / "sessions"
    ).routes
    sweep = served.client.submit_sweep(document(name="secret-name"), {"training.seed": [1, 2]})
    parameters = {"job_id": job.id, "sweep_id": sweep.id, "name": "admin"}
    paths = {route.path.format(**parameters) for route in routes} - {"/healthz"}
    paths |= {f"/static/{file.name}" for file in (files("meshwright_service.dashboard") / "static").iterdir()}
    assert {f"/jobs/{job.id}/curves", "/static/style.css", "/metrics", "/actions/submit"} < paths
    assert {f"/sweeps/{sweep.id}", "/users/admin", "/actions/renew-token/admin"} < paths
    form = stranger.get("/docs").text
    for path in paths:
        for method in ("GET", "PUT", "DELETE", "OPTIONS"):
            response = stranger.request(method, path)
            assert (response.status_code, response.text) == (401, form)
        assert stranger.post(path, json={}).status_code == 401
    assert [stranger.get(f"/?token={token}").status_code for token in ("wrong", "é", "")] == [401] * 3
    assert "secret-name" not in form
    assert "not this service" in stranger.post("/", data={"token": "wrong"}).text
    assert "secret-name" in stranger.get("/", headers={"authorization": f"Bearer {TOKEN}"}).text
    assert stranger.get("/healthz").text == "ok\n"
    assert stranger.put("/healthz").status_code == 405


def test_a_connection_to_the_dashboard_sends_a_body_without_waiting_for_an_acknowledgement():
    with (
        Ports("127.0.0.1", 0, 0) as ports,
        socket.create_connection(ports.dashboard.getsockname()),
        ports.dashboard.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_link_with_the_token_signs_in_and_leaves_it_out_of_the_address_and_the_cookie(served, stranger):
    job = served.finished()
    response = stranger.get(f"/jobs/{job.id}?first=3&token={TOKEN}")
    assert response.headers["location"] == f"/jobs/{job.id}?first=3"
    assert TOKEN not in response.headers["set-cookie"]
    assert stranger.get(f"/jobs/{job.id}").status_code == 200
    assert stranger.get("/jobs/nothing").status_code == 404
    elsewhere = stranger.get(f"{served.ports.dashboard_url}/example.invalid/?token={TOKEN}")
    assert elsewhere.headers["location"] == "/example.invalid/"
    stranger.post("/sign-out")
    assert stranger.get("/").status_code == 401


def test_the_view_token_opens_the_pages_and_changes_nothing(served, stranger):
    job, _ = served.start()
    signed_in = stranger.get(f"/?token={VIEW}")
    assert "meshwright_key" not in signed_in.cookies
    assert [stranger.get(path).status_code for path in ("/", "/metrics")] == [200, 200]
    for headers in ({}, {"authorization": f"Bearer {VIEW}"}, {"x-meshwright-key": VIEW}):
        assert stranger.post(f"/actions/stop/{job.id}", headers=headers).status_code == 403
    with (
        Client(served.ports.api_address, VIEW) as client,
        pytest.raises(ServiceError, match="refused the token"),
    ):
        client.cluster()
    assert job.status().state == "starting"


def test_acting_takes_the_key_and_a_request_from_the_same_site(served, stranger):
    job, _ = served.start()
    key = {"x-meshwright-key": stranger.post("/", data={"token": TOKEN}).cookies["meshwright_key"]}
    own = {"origin": served.ports.dashboard_url.rstrip("/")}
    others = [{"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site", **own}]

    # Cookies alone are what another site's form would bring.
    for headers in (own, *(key | other for other in others)):
        assert stranger.post(f"/actions/stop/{job.id}", headers=headers).status_code == 403
    for path in ("/", "/sign-out"):
        assert stranger.post(path, data={"token": TOKEN}, headers=others[0]).status_code == 403
    assert stranger.get(f"/actions/stop/{job.id}", headers=key).status_code == 405
    assert job.status().state == "starting"
    assert stranger.post(f"/actions/stop/{job.id}", headers=key | own).status_code == 200
    assert job.status().state == "stopping"


def test_the_view_token_is_given_or_else_kept_in_the_home(tmp_path, monkeypatch):
    with Home(tmp_path) as home:
        assert home.view_token(TOKEN) == (tmp_path / "view-token").read_text().strip() == VIEW
        assert (tmp_path / "view-token").stat().st_mode & 0o077 == 0
        monkeypatch.setenv("MESHWRIGHT_VIEW_TOKEN", "for-prometheus")
        assert (home.view_token(TOKEN), (tmp_path / "view-token").exists()) == ("for-prometheus", False)
        with pytest.raises(InputError, match="MESHWRIGHT_VIEW_TOKEN: it is the token itself"):
            home.view_token("for-prometheus")
