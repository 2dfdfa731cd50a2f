"""A corpus is tokenized while its job is prepared: in view of the user, and on more nodes if it is large."""

import dataclasses

import pytest

from meshwright.events import Exited, Prepared, Tokenizing
from meshwright_client.messages import event_of
from meshwright_service.api.messages import event_message
from meshwright_service.cli.display import JobDisplay
from meshwright_service.scheduler.preparing import BYTES_FOR_A_NODE
from tests.service.fakes import FakeCluster, cpu_node, gpu_node


def test_progress_reaches_the_jobs_reason_and_its_watchers(world, capsys):
    world.submit("a")
    events = [Tokenizing("data.train", done, 10**7) for done in (0, 10**5, 4 * 10**6)]
    (gang := world.cluster.gang_of("a", "prepare")).emit(*events)

    assert (world.state("a"), world.reason("a")) == ("preparing tokenizing", "Tokenizing data.train: 40%.")
    assert [event_of(event_message(entry)) for entry in world.store.history("a", 0, 9)] == events
    with JobDisplay(json_output=False, total_steps=1) as display:
        for event in events:
            display.tokenizing(event)
    assert capsys.readouterr().out.splitlines() == [f"Tokenizing data.train (10.0 MB): {n}%" for n in (0, 40)]
    gang.prepare()
    assert world.state("a") == "starting"


@pytest.mark.parametrize(("shares", "hosts"), [(1, 1), (2, 2), (99, 3)])
def test_idle_nodes_help_with_a_large_corpus_and_only_the_lead_decides_the_spec(world, shares, hosts):
    world.restart(FakeCluster([cpu_node(name, 1) for name in "abcd"], embedded=False))
    world.run("first", hosts=2)
    world.submit("a")
    (gang := world.cluster.gang_of("a", "prepare")).emit(
        Tokenizing("data.train", 0, shares * BYTES_FOR_A_NODE)
    )
    world.settle()
    if hosts > 1:
        gang.obey_kill()
        world.settle()

    gang = world.cluster.gang_of("a", "prepare")
    assert [rank.node for rank in gang.gang.ranks] == ["a", "c", "d"][:hosts]
    gang.prepare()
    for rank in range(1, hosts):
        assert world.store.job("a").state == "preparing"
        gang.emit(Prepared({}), Exited(0), rank=rank)
    assert (world.state("a"), world.store.job("a").recovery.retries) == ("starting", 0)


def test_an_idle_node_with_chips_helps_even_if_it_offers_no_cpu_host(world):
    only_chips = dataclasses.replace(gpu_node("q"), cpus=0, free_cpus=0)
    world.restart(FakeCluster([cpu_node("p"), only_chips], embedded=False))
    world.submit("a")
    (gang := world.cluster.gang_of("a", "prepare")).emit(Tokenizing("data.train", 0, 2 * BYTES_FOR_A_NODE))
    world.settle()
    gang.obey_kill()
    world.settle()
    assert [rank.node for rank in world.store.job("a").gang.ranks] == ["p", "q"]
