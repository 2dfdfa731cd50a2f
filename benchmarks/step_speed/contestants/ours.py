"""Meshwright's own loop, input pipeline included."""

import jax

from benchmarks.step_speed.contestants.protocol import Entry
from meshwright.data import open_splits
from meshwright.data.skip_steps import Positions
from meshwright.hardware.allocator import keep_freed_memory
from meshwright.launch import Group
from meshwright.sharding import make_mesh
from meshwright.spec import parse_job, resolve
from meshwright.training.loading import load_feeds
from meshwright.training.loop import run_steps
from meshwright.training.program import Program
from meshwright.training.save_and_stop import Requests
from meshwright.worker.group import join


def main(entry: Entry) -> None:
    spec = parse_job(entry.job)
    group = Group(rank=entry.rank, size=entry.ranks, coordinator=f"127.0.0.1:{entry.port}")
    join(group, spec.resources.chip.platform, 1)
    mesh = make_mesh(fsdp=entry.ranks, devices=jax.devices()[: entry.ranks])
    program, training = Program(resolve(spec), mesh), spec.training
    feed, _ = load_feeds(spec, program.task, open_splits(spec))
    positions = Positions(0, 0, training.batch_size)
    batches = feed.for_training(training.seed, positions, spec.steps, program.batch_sharding)
    goal = 0
    finished = run_steps(program, program.init(), batches, lambda step: step == goal, Requests)

    def run(steps: int) -> float:
        nonlocal goal
        goal += steps
        return float(next(done for done in finished if done.step == goal).outcome.loss)

    parameters = sum(array.size for array in program.states.model.arrays)
    entry.serve(f"jax {jax.__version__}", parameters, run)


if __name__ == "__main__":
    keep_freed_memory()
    main(Entry.given())
