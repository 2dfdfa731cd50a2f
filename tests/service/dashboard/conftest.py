import httpx
import pytest

from tests.service.fakes import TOKEN, FakeCluster, cpu_node, serving


@pytest.fixture
def served(tmp_path):
    with serving(
        tmp_path / "home", FakeCluster([cpu_node("a", 1), cpu_node("b", 1)], embedded=False)
    ) as served:
        yield served


@pytest.fixture
def stranger(served):
    with httpx.Client(base_url=served.ports.dashboard_url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def owner(served):
    headers = {"authorization": f"Bearer {TOKEN}"}
    with httpx.Client(
        base_url=served.ports.dashboard_url, headers=headers, trust_env=False, timeout=60
    ) as client:
        yield client
