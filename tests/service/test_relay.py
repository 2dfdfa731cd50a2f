"""A service and its relay's session on a real connection, with a fake cluster behind them."""

import asyncio
import contextlib
import dataclasses
import io
import pickle
import socket
import sys
import threading
import zipfile
from unittest import mock

import pytest

from meshwright.events import Exited, Output, Prepared, Saved, Started
from meshwright.launch import Assignment
from meshwright.launch.profiles import ProfileError
from meshwright.spec import InputError, parse_job
from meshwright.storage import CheckpointDirectory, Manifest
from meshwright_client import ServiceError
from meshwright_service.cluster import Capacity, ClusterError, Need, Wish, Work
from meshwright_service.jobs import Conflict
from meshwright_service.relay import Listener, connect_to_relay, relayed_cluster
from meshwright_service.relay.messages import PROTOCOL, Farewell, FromRelay, FromService, Hello, Report, Seen
from meshwright_service.relay.session import Session
from meshwright_service.relay.wire import Wire, WireError
from meshwright_service.store import Gang, Order, Rank
from tests.service.command_line import in_process, one_line
from tests.service.fakes import SCRIPT, FakeCluster, cpu_node, document, serving, step, wait_for, write_files

TOKEN = "rays-token"
GANG = Gang("job-1", "train", (Rank("a", "host-a", cpus=1),))
WORK = Work(Assignment("train", parse_job(document()).document()), lambda: b"")


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)


@contextlib.contextmanager
def relayed(behave):
    """The service's end. `behave` gets the other end of the wire, in a thread."""

    def accept():
        with (
            contextlib.closing(Wire(server.accept()[0], FromService)) as wire,
            contextlib.suppress(WireError),
        ):
            wire.authenticate(TOKEN.encode(), is_relay=True)
            wire.receive()
            try:
                behave(wire)
            finally:
                wire.hang_up()

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=accept, daemon=True)).start()
        with connect_to_relay("store", f"127.0.0.1:{server.getsockname()[1]}") as cluster:
            yield cluster
        thread.join()


def session_on(fake):
    return lambda wire: asyncio.run(Session(wire, fake).run())


@pytest.fixture
def served(tmp_path):
    fake = FakeCluster(embedded=False)
    with relayed(session_on(fake)) as cluster, serving(tmp_path / "home", cluster) as served:
        served.cluster = fake
        yield served


def test_a_job_runs_with_its_code_its_events_and_its_stop(served, tmp_path):
    code = write_files(tmp_path / "code", {"mine.py": "answer = 42"})
    job, gang = served.start(code=code, task={"entry": "mine:build"})
    assert zipfile.ZipFile(io.BytesIO(gang.code)).read("mine.py") == b"answer = 42"
    gang.emit(Started(0), step(1, loss=2.5), Output("An é."), step(2, loss=float("inf")))
    wait_for(lambda: gang.gang.ranks[0].cursor == 4)  # The agent may forget them only now.
    assert [row.loss for row in job.metrics()] == [2.5, float("inf")]
    assert [line.text for line in job.logs()] == ["An é."]
    assert [worker.pid for worker in job.status().workers] == [100]
    assert served.cluster.needs == [Need(job.id, (Wish("cpu", 1, 1),), 1, frozenset("a"))]

    served.cluster.nodes = [cpu_node(), cpu_node("b", 7)]
    wait_for(lambda: [node.cpu_hosts for node in served.client.cluster().nodes] == [2, 7])
    job.stop()
    wait_for(lambda: gang.gang.order is Order.SAVE_AND_STOP)
    gang.finish(2, stopped=True)
    assert job.wait(60).state == "stopped"
    wait_for(lambda: not served.cluster.gangs)


def test_a_profile_comes_in_its_pieces_or_as_its_error():
    async def fetch():
        return [piece async for piece in cluster.profile(GANG, 0, 1.5)]

    with relayed(session_on(fake := FakeCluster())) as cluster:
        cluster.launch(GANG, WORK)
        fake.profile_pieces = [b"\x00\xff", b"two"]
        assert (asyncio.run(fetch()), fake.profiled) == (fake.profile_pieces, (0, 1.5))
        fake.profile_pieces = ProfileError("The worker has not started.")
        with pytest.raises(ProfileError, match="has not started"):
            asyncio.run(fetch())


def test_the_relay_gets_only_the_secrets_that_a_job_names_and_its_owner_has(served, monkeypatch):
    for name in ("GRANTED", "WITHDRAWN", "UNNAMED"):
        monkeypatch.setenv(name, f"{name} \udcff")
    ada = served.member("ada", grant=["GRANTED", "WITHDRAWN", "UNNAMED"])
    assert served.client.users.add("bo").notes == ()
    with mock.patch.object(served.cluster, "launch", wraps=served.cluster.launch) as launch:
        job = ada.submit(document(script=SCRIPT, environment={"secrets": ["GRANTED", "WITHDRAWN"]}))
        preparing = served.gang(job, "prepare")
        served.client.users.set("ada", withdraw=["WITHDRAWN"])
        preparing.prepare()
        served.gang(job)
    assert launch.call_args.args[1].environment == {"GRANTED": "GRANTED \udcff"}


def test_preparing_cannot_change_what_a_job_was_admitted_with(served):
    job = served.client.submit(document(script=SCRIPT))
    preparing = served.gang(job, "prepare")
    admitted = preparing.assignment.spec
    environment = admitted["environment"] | {"secrets": ["MESHWRIGHT_TOKEN"]}
    changes = {"environment": environment, "priority": 1000, "time_limit_hours": 9}
    preparing.emit(Prepared(admitted | changes), Exited(0))
    assert served.gang(job).assignment.spec == admitted


def test_only_the_relay_opens_a_checkpoint_directory(served, tmp_path):
    directory, threads = CheckpointDirectory(tmp_path / "run"), set()
    (tmp_path / "link").symlink_to(directory.path)
    job = served.finished(Started(0), Saved(1, "a", 1, [1]), checkpoint={"directory": str(tmp_path / "link")})
    directory.path.mkdir()
    (claim := directory.claim(job=job.id)).start_from(None)
    (claim.checkpoint(1).path / "arrays" / "w" / "0").write_whole("123456788")
    claim.commit(Manifest(1, {}, 0, "", {}, {"arrays/w/0": 9}, {"arrays/w/0": 0xCBF43926}))

    def note_thread(path):
        threads.add(threading.current_thread().name.partition("_")[0])
        return CheckpointDirectory(path)

    with mock.patch("meshwright_service.jobs.checkpoints.CheckpointDirectory", note_thread):
        (found,) = job.checkpoints(verify=True)
        assert found.damage.endswith("arrays/w/0 does not match its checksum.")
        with pytest.raises(InputError, match=r"has no checkpoint at step 7\. Use 1"):
            job.resume(step=7)
        other = served.finished(checkpoint={"directory": str(directory.path)})
        with pytest.raises(ServiceError, match=f"{other.id} also keeps its checkpoints"):
            job.delete(checkpoints=True)
        other.delete()
        job.delete(checkpoints=True)
    assert (directory.path.files(), threads) == ([], {"disk"})


def test_a_running_gang_is_found_before_the_relay_ends_those_that_it_does_not_know():
    fake = FakeCluster()
    fake.launch(GANG, WORK)
    fake.launch(dataclasses.replace(GANG, name="stray"), WORK)
    fake.gangs[GANG.name].emit(Started(0), step(1))
    stored = dataclasses.replace(GANG, ranks=(dataclasses.replace(GANG.ranks[0], cursor=1),))
    with relayed(session_on(fake)) as cluster:
        records = wait_for(lambda: cluster.follow(stored, WORK).records)
        assert ([record.event for record in records], len(fake.gangs)) == ([step(1)], 2)
        cluster.keep_only([GANG.name])
    assert list(fake.gangs) == [GANG.name]


def test_a_gang_whose_code_cannot_be_read_is_lost_alone():
    broken = dataclasses.replace(GANG, name="broken"), Work(WORK.assignment, lambda: 1 / 0)
    with relayed(session_on(fake := FakeCluster())) as cluster:
        cluster.launch(*broken)
        cluster.launch(GANG, WORK)
        cluster.keep_only(["broken", GANG.name])
        wait_for(lambda: cluster.follow(*broken).lost and cluster.follow(GANG, WORK).pids)
        cluster.check()
    assert list(fake.gangs) == [GANG.name]


def then(act):
    """A relay that lists its nodes, waits for a gang, does `act`, and only listens from then on."""

    def behave(wire):
        wire.send(Report(0, Capacity((cpu_node(),), True), {}))
        while not hasattr(wire.receive()[0], "assignment"):
            pass
        act(wire)
        while True:
            wire.receive()

    return behave


def test_a_silent_relay_counts_as_the_services_lag_and_then_as_lost(monkeypatch):
    monkeypatch.setattr(relayed_cluster, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(relayed_cluster, "_FRESH_SECONDS", 0.1)
    with relayed(then(lambda wire: None)) as cluster:
        wait_for(lambda: cluster.follow(GANG, WORK).lag > 0.1)
        with pytest.raises(Conflict, match="has lost its relay"):
            cluster.call(len, "")
        with pytest.raises(ClusterError, match=r"The relay at .* does not answer"):
            cluster.check()


def report_of(*records, pids=None):
    return lambda wire: wire.send(Report(0, None, {GANG.name: Seen(records, pids or {}, {}, False, 0)}))


@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda wire: [wire._frames.send_bytes(pickle.dumps(Farewell("x"))) for _ in "12"], "cannot be read"),
        (lambda wire: wire.send(Hello(PROTOCOL, "store")), "a message that cannot be read"),
        (report_of((0, 0, 0, "[]", False)), "an event that cannot be read"),
        (report_of(pids={1: 5}), "a rank that its gang does not have"),
        (lambda wire: wire.send(Farewell("Ray's head\x1b\nis gone.")), "^Ray's head  is gone.$"),
        (lambda wire: wire.hang_up(), "has ended the connection"),
    ],
)
def test_a_relay_that_leaves_or_sends_anything_but_its_messages_is_given_up(act, error):
    with relayed(then(act)) as cluster:
        cluster.launch(GANG, WORK)
        with pytest.raises(ClusterError, match=error):
            wait_for(cluster.check)


SESSION = """
import socket, sys
_, log, ray_address, store, descriptor = sys.argv
print("began", store, file=open(log, "a"), flush=True)
socket.socket(fileno=int(descriptor)).recv(1)
print("ended", store, file=open(log, "a"), flush=True)
"""


def test_the_port_asks_for_rays_token_and_gives_a_store_one_session_at_a_time(tmp_path, monkeypatch):
    (log := tmp_path / "log").touch()
    session = [sys.executable, "-S", "-c", SESSION, str(log)]
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(Listener("127.0.0.1", 0, "head:6379", TOKEN.encode(), session))
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(listener.shutdown)

        def greet(store, protocol=PROTOCOL):
            wire = Wire(socket.create_connection(listener.server_address), FromRelay)
            stack.callback(wire.close)
            wire.authenticate(TOKEN.encode(), is_relay=False)
            wire.send(Hello(protocol, store))
            return wire

        monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
        with pytest.raises(ClusterError, match="has another RAY_AUTH_TOKEN"):
            stack.enter_context(connect_to_relay("a", f"127.0.0.1:{listener.server_address[1]}"))
        assert "another version" in greet("a", PROTOCOL + 1).receive()[0].reason
        for store, lines in (("a", 1), ("b", 2), ("a", 4)):
            greet(store)
            wait_for(lambda lines=lines: log.read_text().count("\n") == lines)
        assert log.read_text().splitlines() == ["began a", "began b", "ended a", "began a"]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--relay=127.0.0.1:1", "--storage: with --relay, jobs cannot use the service's home"),
        ("--relay=127.0.0.1:1 --ray-address=auto", "--ray-address: with --relay"),
        ("--relay=127.0.0.1:1 --cpu-hosts=1", "leave out --relay"),
        ("--relay=nowhere --storage=s3://bucket", "--relay: expected the relay's HOST:PORT"),
    ],
)
def test_flags_that_do_not_go_with_a_relay_are_refused(flags, error, tmp_path):
    result = in_process("serve", "--port=0", "--dashboard-port=0", *flags.split(), MESHWRIGHT_HOME=tmp_path)
    assert error in one_line(result, 2)


def test_a_relay_does_not_start_without_a_token(tmp_path):
    result = in_process("relay", "--port=0", RAY_AUTH_TOKEN="", RAY_AUTH_TOKEN_PATH=tmp_path / "none")
    assert "RAY_AUTH_TOKEN: it is not set" in one_line(result, 2)
