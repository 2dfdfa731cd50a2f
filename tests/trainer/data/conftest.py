import pytest

from tests.trainer.data.corpora import examples
from tests.trainer.data.hub_server import serving_hub
from tests.trainer.hub.folders import write_lines, write_tokenizer


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "hub-cache") as server:
        yield server


@pytest.fixture
def shown(tmp_path):
    """Gives the examples of some records under a template, with $ for the end token."""

    def run(source, *records, **data):
        records = [{"messages": x} if isinstance(x, list) else x for x in records]
        tokenizer = write_tokenizer(tmp_path / "tokenizer", source)
        found = examples(write_lines(tmp_path / "a.jsonl", records), tokenizer=tokenizer, **data)
        return [tuple(text.replace("<|end|>", "$") for text in example) for example in found]

    return run
