from meshwright.events import Exited, Notice, Output, Progress, decode
from meshwright.launch import Assignment
from meshwright.spec import parse_job
from meshwright_service.cluster import spool
from meshwright_service.cluster.agent import Agent
from meshwright_service.cluster.environment import PASSED_VARIABLES, USER_HOME, worker_environment
from tests.service.fakes import document


def events_of(spooled):
    return [decode(line) for _, _, line, _ in spooled]


def test_events_can_be_read_again_until_they_are_stored():
    events = spool.Spool()
    for text in "abc":
        events.add(Output(text))
    assert events_of(events.read(2, 0, 0)) == [Output("c")]
    assert events_of(events.read(0, 0, 0)) == [Output("a"), Output("b"), Output("c")]
    assert [number for number, *_ in events.read(0, 2, 0)] == [2]
    assert events.read(3, 3, 0) == []


def read_all(events):
    found = []
    while batch := events.read(cursor := found[-1][0] + 1 if found else 0, cursor, 0):
        found += batch
    return events_of(found)


def test_lines_within_the_logs_limit_all_wait_for_a_service_that_is_behind():
    events, lines = spool.Spool(), [Output(str(number)) for number in range(40_000)]
    for line in lines:
        events.add(line)
    assert read_all(events) == lines


def test_past_the_logs_limit_the_oldest_lines_go_with_a_note_and_no_other_event(monkeypatch):
    monkeypatch.setattr(spool, "MOST_LOG_BYTES", 2 * 65)
    events = spool.Spool()
    for event in (Output("a"), Notice("kept"), *map(Output, "bcde"), Exited(0)):
        events.add(event)
    note = Output("[3 lines were dropped here]")
    assert read_all(events) == [Notice("kept"), note, Output("d"), Output("e"), Exited(0)]


def test_heartbeats_that_nobody_reads_do_not_pile_up_and_one_that_was_read_is_never_replaced():
    events, beats = spool.Spool(), [Progress("stepping", step) for step in range(5)]
    for event in (beats[0], beats[1], Notice("kept"), beats[2], beats[3]):
        events.add(event)
    assert events_of(events.read(0, 0, 0)) == [beats[1], Notice("kept"), beats[3]]
    events.add(beats[4])
    assert events_of(events.read(3, 0, 0)) == [beats[4]]


def test_a_file_name_that_is_not_utf8_becomes_text_that_the_store_takes():
    events = spool.Spool()
    events.add(Notice(b"caf\xe9.txt".decode(errors="surrogateescape")))
    assert events_of(events.read(0, 0, 0)) == [Notice("caf\\udce9.txt")]


def test_a_worker_gets_rays_variables_and_the_real_home_but_no_token_or_stale_slice():
    inherited = {
        "CUDA_VISIBLE_DEVICES": "2,3",
        "HOME": "/tmp/private",
        USER_HOME: "/home/ada",
        "MESHWRIGHT_TOKEN": "secret",
        "RAY_AUTH_TOKEN": "secret",
        "MEGASCALE_NUM_SLICES": "4",
    }
    assert worker_environment(inherited, {}, {}) == {"CUDA_VISIBLE_DEVICES": "2,3", "HOME": "/home/ada"}
    assert worker_environment(inherited, {}, {"MEGASCALE_NUM_SLICES": "2"})["MEGASCALE_NUM_SLICES"] == "2"


def test_a_worker_gets_what_the_platform_and_its_storage_need_and_what_the_operator_passes():
    needed = {
        "PATH",
        "LD_LIBRARY_PATH",
        "NCCL_IB_HCA",
        "XLA_FLAGS",
        "TPU_WORKER_ID",
        "https_proxy",
        "HF_HOME",
    }
    needed |= {"AWS_REGION", "AWS_WEB_IDENTITY_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"}
    needed |= {"TOKENIZERS_PARALLELISM", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}
    bucket = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
    others = {"DATABASE_URL", "HF_TOKEN", "GOOGLE_API_KEY", "WANDB_API_KEY", "SITE_A", "RAY_REDIS_PASSWORD"}
    others |= {"GOOGLE_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS_JSON"}
    bucket |= {"AWS_SSE_CUSTOMER_KEY_BASE64"}
    needed |= {"AWS_SHARED_CREDENTIALS_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_SSE_KMS_KEY_ID"}
    needed |= {"NCCL_IB_PKEY", "UCX_IB_PKEY", "RDMAV_FORK_SAFE", "FI_PROVIDER", "OFI_NCCL_PROTOCOL"}
    needed |= {"MESHWRIGHT_COMPILE_CACHE_GB", "MESHWRIGHT_DATA_CACHE_GB", "XDG_CACHE_HOME", "TMPDIR"}
    needed |= {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AWS_ROLE_ARN", "GCE_METADATA_HOST"}
    others |= {"NCCL_APIKEY"}
    inherited = dict.fromkeys({*needed, *bucket, *others, "MESHWRIGHT_TOKEN"}, "x")

    def names(spec, passed=""):
        return set(worker_environment(inherited | {PASSED_VARIABLES: passed}, spec, {}))

    assert names(document()) == needed
    assert names(document(checkpoint={"directory": "s3://bucket/run"})) == needed | bucket
    assert names(document(), "SITE_*, HF_TOKEN") == needed | {"SITE_A", "HF_TOKEN"}
    assert names(document(), "*") == needed | bucket | others


def test_an_agent_that_is_a_spare_again_has_nothing_of_its_last_gang():
    agent = Agent()
    agent.kill()
    last = agent._shift

    agent.become_spare()
    last.spool.add(Output("A process that outlived its worker prints this."))
    spec = parse_job(document(environment={"secrets": ["GONE"]})).document()
    agent.start(Assignment("train", spec).encode(), {}, {}, b"")

    spooled = agent.read(0, 0, 0)
    assert [(number, after_kill) for number, _, _, after_kill in spooled] == [(0, False), (1, False)]
    assert events_of(spooled)[1] == Exited(1)


def test_a_secret_that_a_restarted_service_lacks_is_named_and_no_worker_starts():
    spec, agent = parse_job(document(environment={"secrets": ["KEPT", "GONE"]})).document(), Agent()
    assert agent.start(Assignment("train", spec).encode(), {}, {"KEPT": "value"}, b"") is None
    failure, end = events_of(agent.read(0, 0, 0))
    assert (failure.code, end) == ("bad_input", Exited(1))
    assert failure.message.startswith("environment.secrets: GONE is no longer in the service's environment")
