"""The same job under Ray Train's `JaxTrainer`, with its default settings.

Its workers run our step on our batches, save with Orbax, and tell their steps through a file. JAX's compile
cache deadlocks two CPU hosts, so they are lent ours, and compile as little as we do. They trace their
step on each start, as any JAX program does.
"""

import concurrent.futures
import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.recovery_speed.timing import SETTLE_SECONDS, Timing, wait_for
from meshwright.spec import JobSpec, resolve


def measure(spec: JobSpec, folder: Path, compile_cache: Path) -> Timing:
    """`spec` is resolved, and this process has joined Ray."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxTrainer

    folder.mkdir()
    (folder / "steps").touch()
    ended = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        killing = pool.submit(_kill_a_worker, folder, ended)
        submitted = time.time()
        JaxTrainer(
            train,
            train_loop_config={"spec": spec.document(), "folder": str(folder), "cache": str(compile_cache)},
            scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1}),  # type: ignore[arg-type]
            run_config=RunConfig(storage_path=str(folder), failure_config=FailureConfig(max_failures=3)),  # type: ignore[arg-type]
        ).fit()
        killed = killing.result()
    rows = [json.loads(line) for line in (folder / "steps").read_text().splitlines()]
    resumed = next(row for row in rows if row["is_resumed"])
    losses = {row["step"]: row["loss"] for row in rows}
    return Timing(rows[0]["time"] - submitted, resumed["time"] - killed, losses)


def _kill_a_worker(folder: Path, ended: threading.Event) -> float:
    wait_for(lambda: ended.is_set() or any(path.name.isdecimal() for path in folder.glob("checkpoints/*")))
    if not ended.wait(SETTLE_SECONDS):
        os.kill(int((folder / "pid-1").read_text()), signal.SIGKILL)
    return time.time()


def train(config: dict[str, Any]) -> None:
    """Runs until it is killed, or for one step if it has resumed."""
    import jax
    import orbax.checkpoint as ocp
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from meshwright.data import open_splits
    from meshwright.data.skip_steps import Positions
    from meshwright.hardware.allocator import keep_freed_memory
    from meshwright.launch import Group, free_port
    from meshwright.sharding import make_mesh
    from meshwright.training.loading import load_feeds
    from meshwright.training.program import Program
    from meshwright.training.save_and_stop import Requests
    from meshwright.worker.group import join

    spec, folder = resolve(JobSpec.model_validate(config["spec"])), Path(config["folder"])
    training, rank = spec.training, ray.train.get_context().get_world_rank()
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    keep_freed_memory()
    jax.config.update("jax_compilation_cache_dir", config["cache"])
    # On CPU, JaxTrainer leaves it to the function to form the group.
    join(Group(rank, 2, broadcast_from_rank_zero(f"127.0.0.1:{free_port('127.0.0.1')}")), "cpu", 1)

    program = Program(spec, make_mesh(spec.mesh.data, spec.mesh.fsdp, spec.mesh.tensor))
    options = ocp.CheckpointManagerOptions(
        max_to_keep=spec.checkpoint.keep, save_interval_steps=spec.checkpoint.every_steps or 1
    )
    checkpoints = ocp.CheckpointManager(folder / "checkpoints", options=options)
    if first := checkpoints.latest_step() or 0:
        state = checkpoints.restore(first, args=ocp.args.StandardRestore(program.states.abstract))
    else:
        state = program.init()
    feed, _ = load_feeds(spec, program.task, open_splits(spec))
    positions = Positions(first, first * training.batch_size, training.batch_size)
    batches = feed.for_training(training.seed, positions, spec.steps - first, program.batch_sharding)
    step, requests = program.trace_step().lower().compile(), Requests().place(program.requests_sharding)
    for number, batch in enumerate(batches, first + 1):
        state, outcome = step(state, batch, requests, program.numbers)
        row = {"step": number, "loss": float(outcome.loss), "time": time.time(), "is_resumed": first > 0}
        if rank == 0:
            with (folder / "steps").open("a") as steps:
                print(json.dumps(row), file=steps)
        if first:
            return
        if number % options.save_interval_steps == 0:
            checkpoints.save(number, args=ocp.args.StandardSave(state))
