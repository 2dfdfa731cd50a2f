"""Seeded job files with sizes and text that no one should write, and scripts that misbehave."""

import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshwright.spec import apply_overrides, parse_job

Document = dict[str, Any]

_NUMBERS = [
    *(
        2**14,
        2**24,
        2**24,
        2**24 - 3,
        2**31 - 1,
        2**31 - 1,
        1e-308,
        1e308,
    ),  # These are within some keys' limits.
    *(0, -1, 2**31, 2**63, -(2**63) - 1, 10**400, float("nan"), float("inf")),
]
_TEXTS = [
    *("", " ", "caf\udce9.txt", "\ud800", "a\0b", "a\nb\r", "\x1b[2J", "\u202e\ufeff\U0001f600", "../" * 999),
    *(
        "'; DROP TABLE jobs; --",
        "{0}{x}%s${HOME}",
        "<script>",
        "[a-",
        "é" * 4000,
        "://" * 20_000,
        "x" * 200_000,
    ),
]
_OTHER_KEYS = {
    **dict.fromkeys(("resources.hosts", "resources.min_hosts", "resources.devices_per_host"), 1),
    **dict.fromkeys(("parallelism.mesh.fsdp", "parallelism.mesh.tensor"), 1),
    **dict.fromkeys(("resources.topology", "resources.accelerator", "environment.variables.NAME"), ""),
}
_PATH_KEYS = ["data.train", "data.eval", "data.cache", "checkpoint.directory", "checkpoint.start_from.path"]

CODE = """\
import sys
import jax.numpy as jnp
import meshwright as mw


def quiet(**args):
    return args


def floods(lines, width):
    for _ in range(lines):
        print("x" * width)


def writes_bytes():
    sys.stdout.buffer.write(bytes(range(256)) * 100_000)


def raises(size):
    raise ValueError("caf\\udce9\\0\\n" * size)


def returns(size):
    return {"caf\\udce9": ["\\ud800"] * size}


def task(**args):
    def loss(model, batch, keys):
        return jnp.sum((model - batch) ** 2), len(batch)

    return mw.Task(init=lambda key: jnp.ones(1), loss=loss, batch=lambda rows: rows * 1.0)
"""


def known_jobs(folder: Path) -> Iterator[Document]:
    """Those that a random change is unlikely to find. `folder` gets odd files."""
    model, _, script = _plain_jobs(folder)
    for hosts in (2**20, 2**14):
        sizes = {"resources": {"hosts": hosts, "min_hosts": 1}, "training.batch_size": hosts}
        yield apply_overrides(model, sizes | {"model.width": 2**20})
    yield script | {"script": {"entry": "mine:quiet", "args": {"x": "caf\udce9.txt"}}}
    yield script | {"script": {"entry": "mine:quiet", "args": {"x": ["?key=a"] * 15_000}}}
    (folder / "loop").mkdir()
    for name in ("next", "previous"):
        (folder / "loop" / name).symlink_to(".")
    os.mkfifo(folder / "pipe.txt")
    for path in ("loop", "loop/**/**/**/**/**/*x", "pipe.txt"):
        yield apply_overrides(model, {"data.train": f"{folder}/{path}"})
    for entry, args in (
        ("floods", {"lines": 200_000, "width": 200}),
        ("floods", {"lines": 5, "width": 10**7}),
        ("writes_bytes", {}),
        ("raises", {"size": 10**6}),
        ("returns", {"size": 10}),
        ("returns", {"size": 10**6}),
    ):
        yield script | {"script": {"entry": f"mine:{entry}", "args": args}}


def random_job(draw: random.Random, folder: Path) -> Document:
    """A good job, with one or two values replaced."""
    job = draw.choice(_plain_jobs(folder))
    usual = dict(_leaves(parse_job(job).document())) | _OTHER_KEYS
    usual |= dict.fromkeys(_PATH_KEYS if "model" in job else (), "")
    for key in draw.sample([key for key in usual if key != "environment.pip"], draw.choice([1, 1, 2])):
        value = _value(draw, usual[key])
        if key in _PATH_KEYS and isinstance(value, str):
            value = f"{folder}/odd/{value.replace('../', './')}"
        *sections, last = key.split(".")
        section = job
        for name in sections:
            section[name] = dict(found) if isinstance(found := section.get(name), dict) else {}
            section = section[name]
        section[last] = value
    return job


def _plain_jobs(folder: Path) -> list[Document]:
    training, code = {"training": {"steps": 2, "batch_size": 2}}, {"code": str(folder / "code")}
    model = {
        "model": {"layers": 1, "width": 16, "heads": 2},
        "data": {"train": "builtin:python-docs", "sequence_length": 16},
    }
    return [
        model | training,
        code | training | {"task": {"entry": "mine:task", "args": {"x": 1}}},
        code | {"script": {"entry": "mine:quiet", "args": {"x": 1}}},
    ]


def _leaves(document: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _value(draw: random.Random, usual: Any) -> Any:
    """Mostly of the usual value's type, so that it gets past the first check."""
    number, text = draw.choice(_NUMBERS), draw.choice(_TEXTS)
    if isinstance(usual, str | int | float) and draw.random() < 0.8:
        return text if isinstance(usual, str) else number
    nested = json.loads("[" * (depth := draw.choice([20, 200])) + "]" * depth)
    wide = {f"{text[:10]}{n}": number for n in range(draw.choice([1, 5_000]))}
    return draw.choice([number, text, nested, wide, [text[:10]] * 10_000])
