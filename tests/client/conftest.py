import pytest

from tests.service.fakes import serving


@pytest.fixture
def served(tmp_path):
    with serving(tmp_path / "home") as served:
        yield served
