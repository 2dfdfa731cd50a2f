"""The compiled step and nothing else: one batch that stays on the device, and a line for each step."""

import collections
import sys

import jax

from meshwright.data import open_splits
from meshwright.data.skip_steps import Positions
from meshwright.hardware.allocator import keep_freed_memory
from meshwright.sharding import make_mesh
from meshwright.spec import JobSpec, resolve
from meshwright.training.loading import load_feeds
from meshwright.training.loop import STEPS_IN_FLIGHT
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests


def main() -> None:
    keep_freed_memory()
    spec = resolve(JobSpec.model_validate_json(sys.argv[1]))
    program = Program(spec, make_mesh(devices=jax.devices()[:1]))
    feed, _ = load_feeds(spec, program.task, open_splits(spec))
    (batch,) = feed.for_training(0, Positions(0, 0, spec.training.batch_size), 1, program.batch_sharding)
    step, state, requests = (
        program.compile_step(),
        program.init(),
        Requests().place(program.requests_sharding),
    )
    losses = collections.deque[jax.Array]()
    while True:
        state, outcome = step(state, batch, requests, program.numbers)
        losses.append(outcome.loss)
        if len(losses) > STEPS_IN_FLIGHT:
            losses.popleft().block_until_ready()
            print(flush=True)


if __name__ == "__main__":
    main()
