"""Runs a kernel on a chip beside its plain formula, and compares the values and the gradients."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from meshwright.hardware import chip_of_device_kind
from meshwright.ops.attention import attend
from meshwright.ops.attention.kernels import AttentionKernel, AttentionSizes, choose
from meshwright.ops.attention.tiled import BY_CUDNN
from meshwright.ops.loss import LossSizes, cross_entropy
from meshwright.ops.target import Target, compute_capability_of
from meshwright.ops.tpu import tuning_of
from meshwright.sharding import Layout, Weight

Sizes = AttentionSizes | LossSizes

TOLERANCE = 0.05
"""For each token's error, over the mean of its own size and the usual one. Rounding to bf16 gives 0.01."""

_LOSS_TOLERANCE = 0.002
# On a GPU that is long enough for several tiles, and on a TPU for several blocks.
_LONGEST = {"cpu": 320, "gpu": 2 * BY_CUDNN.longest_side, "tpu": 4096}
_TOKENS, _VOCABULARY = 1100, 4099
# In a long window, one token too many changes too little to be seen, so a short one is tried too.
_SHORT_WINDOW = 45
# The wordings of XLA's errors where cuDNN's front end turns a graph down, before anything runs.
_REFUSAL = re.compile(
    r"graph_\.(validate|build_|check_support)|create_execution_plans|cuDNN frontend error \("
)
_USUAL = (
    AttentionSizes(4096, 8, 2, 128, "bfloat16", None),
    AttentionSizes(4096, 4, 4, 64, "bfloat16", _SHORT_WINDOW),
    AttentionSizes(1024, 4, 2, 64, "float32", None),
    LossSizes(256, "bfloat16"),
)


@dataclass(frozen=True)
class Verdict:
    name: str
    ok: bool
    detail: str


class KernelRefusedError(Exception):
    """cuDNN has no kernel for the sizes. `Target.refused` takes `key`, and then chooses the next kernel."""

    def __init__(self, key: tuple[str, int]) -> None:
        self.key = key


def verify_usual_kernels(device: jax.Device) -> list[Verdict]:
    """At common sizes, for the kernels that a job with those would get on the device."""
    target = Target(_one_device(), device.platform, compute_capability=compute_capability_of(device))
    if chip := chip_of_device_kind(device.platform, device.device_kind):
        target = dataclasses.replace(target, tuning=tuning_of(chip))
    verdicts: list[Verdict] = []
    while len(verdicts) < len(_USUAL):
        try:
            verdicts.append(verify(_USUAL[len(verdicts)], target, device))
        except KernelRefusedError as refusal:
            target = dataclasses.replace(target, refused=target.refused | {refusal.key})
    return verdicts


def verify(sizes: Sizes, target: Target, device: jax.Device) -> Verdict:
    target = dataclasses.replace(target, layout=_one_device(), sequence_axes=(), vocabulary_axes=())
    with jax.default_device(device):
        if isinstance(sizes, LossSizes):
            return _verify_loss(sizes, target)
        kernel, _ = choose(target, sizes)
        try:
            for trial in _trials(sizes, _LONGEST[device.platform]):
                if not (verdict := _verify_attention(kernel, trial, target)).ok:
                    break
            return verdict
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            is_refusal = isinstance(error, NotImplementedError) or _REFUSAL.search(str(error))
            if is_refusal and kernel.name.startswith("cudnn"):
                raise KernelRefusedError((kernel.name, sizes.width)) from error
            raise


def _trials(sizes: AttentionSizes, longest: int) -> Iterator[AttentionSizes]:
    """The job's own heads and type, on rows that the plain formula has room for."""
    window = sizes.window and min(sizes.window, longest)
    yield dataclasses.replace(sizes, length=min(sizes.length, max(longest, 2 * (window or 0))), window=window)
    if window and window > _SHORT_WINDOW:
        yield dataclasses.replace(sizes, length=min(sizes.length, longest), window=_SHORT_WINDOW)


def _one_device() -> Layout:
    return Layout.of(AbstractMesh((1,), ("device",)))


def _verify_attention(kernel: AttentionKernel, sizes: AttentionSizes, target: Target) -> Verdict:
    random, length, window = np.random.default_rng(0), sizes.length, sizes.window
    # One row has a few long documents. The other has many short ones, down to one token, and padding.
    places = np.arange(length)
    few = np.digitize(places, [1, length // 15, length - length // 11]) + 1
    many = np.where(
        places < length - length // 9, np.cumsum(random.random(length) < 0.05 + (places < 20)) + 1, 0
    )
    segment_ids = np.stack([few, many]).astype(np.int32)
    query, key, value, cotangent = (
        random.standard_normal((2, length, heads, sizes.width), np.float32).astype(jnp.dtype(sizes.dtype))
        for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
    )
    label = f"attention {kernel.name}, {sizes.heads}/{sizes.kv_heads} heads of {sizes.width}, {sizes.dtype}"
    return _compare(
        label + (", with a window" if window else ""),
        target,
        # Splash must keep the job's blocks, though a shorter row would get smaller ones.
        functools.partial(kernel.attend if target.platform == "tpu" else attend, window=window),
        functools.partial(_plain_attention, window=window),
        {"queries": query, "keys": key, "values": value},
        [segment_ids],
        cotangent,
    )


def _plain_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array, window: int | None
) -> jax.Array:
    _, length, heads, width = query.shape

    @jax.checkpoint
    def one_head(head: jax.Array) -> jax.Array:
        shared, distance = head // (heads // key.shape[2]), jnp.arange(length)[:, None] - jnp.arange(length)
        visible = (
            (segment_ids[:, :, None] == segment_ids[:, None])
            & (distance >= 0)
            & (distance < (window or length))
        )
        scores = query[:, :, head] @ key[:, :, shared].mT / width**0.5
        return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ value[:, :, shared]

    return jnp.moveaxis(jax.lax.map(one_head, jnp.arange(heads)), 0, 2)


def _verify_loss(sizes: LossSizes, target: Target) -> Verdict:
    random, dtype = np.random.default_rng(0), jnp.dtype(sizes.dtype)
    x = random.standard_normal((1, _TOKENS, sizes.width), np.float32).astype(dtype)
    table = (random.standard_normal((1, _VOCABULARY, sizes.width), np.float32) * 3 / sizes.width**0.5).astype(
        dtype
    )
    targets = random.integers(_VOCABULARY, size=(1, _TOKENS), dtype=np.int32)

    def kernel(x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return cross_entropy(x, Weight(table[0], axes=("vocab", "embed")), targets, weights)[None, None]

    def plain(x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        picked = jnp.take_along_axis(jax.nn.log_softmax(x @ table.mT), targets[..., None], axis=2)
        return -jnp.sum(picked[..., 0] * weights, keepdims=True)

    return _compare(
        f"cross-entropy, {sizes.width} wide, {sizes.dtype}",
        target,
        kernel,
        plain,
        {"inputs": x, "table": table},
        [targets, random.random((1, _TOKENS), np.float32)],
        np.ones((1, 1), np.float32),
        _LOSS_TOLERANCE,
    )


def _compare(
    name: str,
    target: Target,
    kernel: Callable[..., jax.Array],
    plain: Callable[..., jax.Array],
    inputs: dict[str, np.ndarray],
    others: Sequence[np.ndarray],
    cotangent: np.ndarray,
    result_tolerance: float = TOLERANCE,
) -> Verdict:
    """The functions take the `inputs`, whose gradients are compared, and then the `others`."""

    def with_gradients(function: Callable[..., jax.Array], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        def run(cotangent: jax.Array, others: Sequence[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
            result, pullback = jax.vjp(lambda *arrays: function(*arrays, *others), *arrays)
            return [result, *pullback(cotangent.astype(result.dtype))]

        compiled = jax.jit(run, compiler_options=target.tuning.compiler_options or None)
        return [np.asarray(array, np.float32) for array in compiled(cotangent, others, *arrays)]

    with target.active():
        actual = with_gradients(kernel, list(inputs.values()))
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(plain, [array.astype(np.float32) for array in inputs.values()])
    errors, limits = list(map(_worst_error, actual, expected)), [result_tolerance, *[TOLERANCE] * len(inputs)]
    worst = int(np.argmax(np.divide(errors, limits)))
    what = ["the result", *(f"the gradient of the {each}" for each in inputs)][worst]
    detail = f"The worst error is {errors[worst]:.2g}, in {what}, where the limit is {limits[worst]}."
    return Verdict(name, errors[worst] <= limits[worst], detail)


def _worst_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Token by token, so that a fault at one document's edge is not lost in a mean."""
    error, size = (np.linalg.norm(x.reshape(*x.shape[:2], -1), axis=2) for x in (actual - expected, expected))
    return float(np.nan_to_num(2 * error / (size + size.mean() + 1e-3), nan=np.inf, posinf=np.inf).max())
