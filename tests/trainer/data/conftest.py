import pytest

from tests.trainer.data.hub_server import serving_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "hub-cache") as server:
        yield server
