import contextlib

import pytest

from meshwright.spec import parse_job, resolve_resources
from meshwright_service.store import Job, Store, Update
from tests.service.fakes import document, serving
from tests.service.world import World


@pytest.fixture
def served(tmp_path):
    with serving(tmp_path / "home") as served:
        yield served


@pytest.fixture
def world(tmp_path):
    store = Store(tmp_path / "store")
    yield World(store)
    store.close()


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "store")) as store:
        spec = resolve_resources(parse_job(document())).document()
        store.create(Update(Job("j", document(), spec, "/checkpoints", 1.0, 1.0), 1.0))
        yield store
