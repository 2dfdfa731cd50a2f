"""What a worker does for each action of an assignment."""

from meshwright.data.description import describe
from meshwright.data.splits import help_tokenize
from meshwright.data.tokenizing import Share
from meshwright.events import Notice, Prepared
from meshwright.events.progress import Stage, mark
from meshwright.launch import Assignment
from meshwright.launch.installation import own_imports
from meshwright.rewards import check_rewards
from meshwright.spec import JobSpec, resolve
from meshwright.spec.default_choices import needs_plan
from meshwright.storage import check_sources
from meshwright.worker.channel import Channel
from meshwright.worker.prepare import open_inputs, prepare

_EXAMPLES_ON_A_PAGE = 3


def carry_out(spec: JobSpec, assignment: Assignment, channel: Channel) -> None:
    """Loads JAX only where it is needed."""
    if assignment.action == "train":
        if not spec.script:
            channel.stop_on_signals()
        with own_imports():
            from meshwright.worker.train import train

        train(spec, assignment, channel)
        return
    mark(Stage.PREPARING)
    if assignment.action == "plan":
        if assignment.checks_data:
            check_sources(spec)
        check_rewards(spec)
        with own_imports():
            from meshwright.worker.planning import report_plan

        report_plan(spec, assignment.compile, channel.report, assignment.links)
        return
    if spec.has_own_classes:  # Their modules may use JAX as they are imported.
        with own_imports():
            from meshwright.worker.rehearsal import use_virtual_devices

        use_virtual_devices(spec)
    rank, hosts = (assignment.group.rank, assignment.group.size) if assignment.group else (0, 1)
    if rank:
        help_tokenize(spec, Share(rank, hosts, only_helps=True))
        channel.report(Prepared(spec.document()))
        return
    check_rewards(spec)
    spec, splits = open_inputs(spec, Share(rank, hosts, report=channel.report), assignment.from_step)
    preparation = prepare(spec, splits, assignment.from_step)
    job = resolve(preparation.spec, preparation.previous)
    if splits and splits.train_sources:
        channel.report(describe(job, splits, _EXAMPLES_ON_A_PAGE))
    if job.runs_user_code or needs_plan(preparation.spec, preparation.previous):
        with own_imports():
            from meshwright.worker.planning import take_over_plan, try_out

        if assignment.is_planned:
            job = take_over_plan(preparation)
        else:
            job = try_out(preparation, assignment.force, channel.report, assignment.links)
    for note in preparation.notes:
        channel.report(Notice(note))
    channel.report(Prepared(job.document()))
