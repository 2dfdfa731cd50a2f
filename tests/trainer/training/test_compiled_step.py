"""What the compiler made of the step: donation, collectives and memory."""

import collections
import math

import jax
import pytest

from meshwright.checkpoint import restore_arrays
from meshwright.storage import CheckpointDirectory
from meshwright.training.loop import run_steps
from meshwright.training.save_and_stop import Requests
from tests.trainer.jobs import (
    MODES,
    RARELY,
    attempt,
    batches_for,
    one_of_every_mode,
    program_for,
    tiny_job,
)
from tests.trainer.training.hlo import collectives, elements, shapes

MATRICES = {(32, 4, 8), (32, 2, 8), (4, 8, 32), (32, 48), (48, 32), (257, 32)}


def compiled_step(spec):
    return program_for(spec).trace_step().lower().compile()


def bytes_by_device(state):
    held = collections.Counter()
    for array in jax.tree.leaves(state):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return list(held.values())


@one_of_every_mode("auto")
@pytest.mark.slow
def test_under_fsdp_a_device_holds_a_quarter_at_init_in_training_and_after_a_restore(tmp_path, mode):
    spec = tiny_job({"checkpoint.directory": str(tmp_path), "parallelism.mode": mode}, fsdp=4)
    program = program_for(spec)
    quarter = pytest.approx([3 * 4 * spec.model.parameter_count / 4] * 4, rel=0.03)

    state = program.init()
    assert bytes_by_device(state) == quarter
    *_, last = run_steps(program, state, batches_for(program), lambda step: step == 20, Requests)
    assert bytes_by_device(last.state) == quarter
    attempt(spec)
    assert (
        bytes_by_device(
            restore_arrays(CheckpointDirectory(tmp_path).starting_point(), program.states.abstract)
        )
        == quarter
    )


def test_init_never_holds_a_whole_array_on_a_device():
    spec = tiny_job({"model.width": 256, "model.vocab_size": 8192, "model.tie_embeddings": True}, fsdp=4)
    compiled = program_for(spec).states.model_init.compile()

    assert max(map(math.prod, shapes(compiled.as_text()))) == 8192 * 256 // 4
    assert not collectives(compiled)


@one_of_every_mode("explicit")
def test_the_step_writes_the_new_state_over_the_old(mode):
    program = program_for(tiny_job({"parallelism.mode": mode}, fsdp=4))
    compiled, state = program.trace_step().lower().compile(), program.init()

    assert compiled.memory_analysis().alias_size_in_bytes == bytes_by_device(state)[0]
    compiled(state, next(batches_for(program)), Requests().place(program.requests_sharding), program.numbers)
    assert all(array.is_deleted() for array in jax.tree.leaves(state))


@one_of_every_mode("manual")
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_data_sums_each_gradient_once_and_moves_nothing_else(mode, precision):
    spec = tiny_job({"parallelism.mode": mode, "training.precision": precision}, data=4)
    found = collectives(compiled_step(spec))

    assert found.keys() == {"all-reduce"}
    assert elements(found["all-reduce"]) == pytest.approx(spec.model.parameter_count, abs=10)


@pytest.mark.parametrize(
    ("precision", "mode"),
    [
        *(("f32", mode) for mode in MODES),
        *(pytest.param("bf16", mode, marks=pytest.mark.slow if mode == "auto" else RARELY) for mode in MODES),
    ],
)
def test_fsdp_gathers_each_matrix_a_layer_at_a_time_and_never_the_activations(mode, precision):
    spec = tiny_job({"parallelism.mode": mode, "training.precision": precision}, fsdp=4)
    found = collectives(compiled_step(spec))

    tokens = (8, 23)
    assert set(found["all-gather"]) - {tokens} == MATRICES
    # XLA's CPU backend writes a reduce-scatter as an all-reduce and a slice. The embedding needs neither.
    summed = elements(found["all-reduce"]) + 4 * elements(found["reduce-scatter"])
    assert summed == pytest.approx(spec.model.parameter_count - 257 * 32, abs=30)


@one_of_every_mode("auto")
def test_tensor_sums_activations_and_never_gathers_a_matrix(mode):
    found = collectives(
        compiled_step(
            tiny_job({"model.vocab_size": 256, "model.kv_heads": 4, "parallelism.mode": mode}, tensor=4)
        )
    )

    assert found.keys() == {"all-reduce"}
    tokens = 8 * 23
    sizes = collections.Counter(map(math.prod, found["all-reduce"]))
    # Attention and the MLP of two layers, both ways, and then the embedding and the loss.
    assert sizes[tokens * 32] >= 2 * 2 * 2 + 2
    # The rest are the softmax's terms, the norms' scales and scalars.
    assert sizes.keys() <= {tokens * 32, tokens * 2, tokens, 2 * 32, 32, 2, 1}


@pytest.mark.slow
def test_remat_and_microbatches_each_lower_the_memory():
    def temporary_bytes(overrides):
        spec = tiny_job(
            {"data.sequence_length": 256, "model.layers": 4, "training.remat": "full", **overrides}
        )
        return compiled_step(spec).memory_analysis().temp_size_in_bytes

    full = temporary_bytes({})
    none, projections, attention = (
        temporary_bytes({"training.remat": policy}) for policy in ("none", "projections", "attention")
    )
    assert full < attention < projections < none
    assert full < 0.7 * none
    assert temporary_bytes({"training.microbatch_size": 2}) < 0.4 * full
