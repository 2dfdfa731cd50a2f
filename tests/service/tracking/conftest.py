import pytest

from meshwright_service.tracking import courier
from tests.service.tracking.servers import Listener


@pytest.fixture(autouse=True)
def no_long_pauses(monkeypatch):
    monkeypatch.setattr(courier, "_GATHERING_SECONDS", 0.02)
    monkeypatch.setattr(courier, "_RETRY_SECONDS", (0.05,))


@pytest.fixture
def listener():
    with Listener() as listener:
        yield listener
