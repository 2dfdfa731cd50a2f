"""Carries out a request: in the command's own process, or on every host of a script job."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from meshwright.checkpoint.host_agreement import agree, on_every_host
from meshwright.families import Family
from meshwright.inference.generate import sampling_mesh
from meshwright.inference.load import SavedModel, with_model
from meshwright.inference.placement import mesh_for, model_on, precision_of, target_for
from meshwright.scoring.files import opening_files, score_files
from meshwright.scoring.request import Request, naming_flags
from meshwright.scoring.tasks import check_model_for_tasks, find_tasks, score_tasks


def score(
    request: Request, warn: Callable[[str], None], mesh_of: Callable[[Family], Mesh] = sampling_mesh
) -> list[dict[str, Any]]:
    """One object for each file, and then for each task. Every host must call this."""
    tasks = on_every_host(lambda: find_tasks(request)) if request.tasks else None

    def work(saved: SavedModel) -> list[dict[str, Any]]:
        # A job that is still running may have saved again while the hosts looked.
        if len(steps := agree("main", lambda: saved.step, lambda steps: [*dict.fromkeys(steps)])) > 1:
            return score(dataclasses.replace(request, step=min(steps)), warn, mesh_of)
        check_model_for_tasks(saved, request)
        mesh, precision, results = mesh_of(saved.spec), request.precision or precision_of(saved), []
        target = target_for(mesh, precision)
        with opening_files(saved, request) as opened:  # A bad file is refused before any weight is read.
            model = model_on(saved, mesh, precision)
            if opened:
                results += score_files(saved, model, target, opened, request.batch_size)
        if tasks:
            results += score_tasks(saved, model, target, tasks, request)
        return [each | {"step": saved.step, "precision": precision} for each in results]

    with naming_flags():
        return with_model(request.source, work, warn, request.family, request.step)


def score_in_job(**values: Any) -> list[dict[str, Any]]:
    """A script's mesh is chosen with no model in view, so this lays out the job's devices anew."""
    with jax.set_mesh(None):
        return score(
            Request(**values),
            lambda text: print(text, file=sys.stderr),
            lambda spec: mesh_for(spec, jax.devices()),
        )
