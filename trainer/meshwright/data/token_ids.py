"""Files and records that hold token ids already."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshwright.data.examples import Ids, Unfit
from meshwright.data.files import BadRecord

ID_COMPANIONS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask")

_BLOCK_TOKENS = 2**20
_LLM_C_HEADERS = {20240520: "<u2", 20240801: "<u4"}

Blocks = Iterator[tuple[np.ndarray, np.ndarray]]
"""Tokens, with the offsets among them at which documents end."""


def ids_of(lists: dict[str, Any]) -> Ids:
    """Builds an example from a record's `input_ids`, masked by any of `ID_COMPANIONS`."""
    value = lists["input_ids"]
    if set(map(type, value)) != {int} or min(value) < 0 or max(value) >= 2**24:
        raise Unfit("one of its ids is no token id.")
    tokens, others = np.array(value), {}
    for name in ID_COMPANIONS:
        if lists.get(name) is None:
            continue
        if len(lists[name]) != len(value) or not set(map(type, lists[name])) <= {int, bool, float}:
            raise Unfit(f"{name} must have a number for each of input_ids.")
        others[name] = np.array(lists[name])
    labels, is_real = others.pop("labels", tokens), others.pop("attention_mask", np.ones(len(tokens))) != 0
    if ((labels != tokens) & (labels != -100)).any():
        raise Unfit("each of labels must be -100, or the same as in input_ids.")
    is_trained = np.all([labels != -100, *others.values()], axis=0)[is_real]
    return Ids(tokens[is_real], None if is_trained.all() and is_real.any() else is_trained)


def read_npy(stream: io.BufferedReader, end_token: int | None) -> Blocks:
    """Each row of a matrix is a document. Only the header is parsed, so nothing is unpickled."""
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, is_by_column, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise BadRecord(0, f"this is not a sound .npy file: {error}.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_by_column and len(shape) == 2):
        order = " in Fortran order" if is_by_column else ""
        raise BadRecord(0, f"this holds {dtype}{list(shape)}{order}. Use a vector or rows of whole numbers.")
    count = 0
    for tokens, ends in _blocks(stream, dtype, end_token):
        if len(shape) == 2:
            ends = np.arange(shape[1] - count % shape[1], len(tokens) + 1, shape[1])
        count += len(tokens)
        yield tokens, ends
    if count != np.prod(shape):
        raise BadRecord(0, f"it has {count:,} of its {np.prod(shape):,} tokens. It may be cut short.")


def read_bin(stream: io.BufferedReader, end_token: int | None, vocab_size: int) -> Blocks:
    """Reads ids as nanoGPT or llm.c write them. With no header, they are 16-bit if the vocabulary fits."""
    head = stream.peek(1024)[:1024]
    if dtype := _LLM_C_HEADERS.get(int.from_bytes(head[:4], "little")):
        stream.read(1024)
    else:
        dtype = "<u2" if vocab_size <= 2**16 else "<u4"
        if dtype == "<u2" and len(head) >= 16 and not any(head[2::4] + head[3::4]):
            raise BadRecord(0, "every second 2-byte id is 0, so they may be wider. Save them as .npy.")
    return _blocks(stream, np.dtype(dtype), end_token)


def _blocks(stream: io.BufferedReader, dtype: np.dtype, end_token: int | None) -> Blocks:
    while block := stream.read(_BLOCK_TOKENS * dtype.itemsize):
        if len(block) % dtype.itemsize:
            raise BadRecord(0, f"it ends in the middle of a {dtype.itemsize}-byte id. It may be cut short.")
        tokens = np.frombuffer(block, dtype)
        if tokens.min() < 0 or tokens.max() >= 2**24:
            bad = tokens.min() if tokens.min() < 0 else tokens.max()
            raise BadRecord(0, f"read as {dtype.name}, it has the token id {bad}.")
        yield tokens, np.zeros(0, int) if end_token is None else np.flatnonzero(tokens == end_token) + 1
