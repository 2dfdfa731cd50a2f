"""The description of the hardware and settings that a program is traced for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshwright.hardware import Platform
from meshwright.sharding import Layout

_active: ContextVar["Target"] = ContextVar("target")


@dataclass(frozen=True)
class Target:
    """Operations read this, and never `jax.devices()`, so a step compiles for chips that are not here."""

    layout: Layout
    platform: Platform
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Left alone, TPUs multiply f32 as bf16, and GPUs as TF32.
        exact = self.dtype == jnp.float32 and self.platform != "cpu"
        precision = jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()
        token = _active.set(self)
        try:
            with self.layout.active(), precision:
                yield
        finally:
            _active.reset(token)


def active_target() -> Target:
    return _active.get()
