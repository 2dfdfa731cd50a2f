"""A plan in words."""

from collections.abc import Callable, Sequence

from meshwright_client.plans import Plan, PlannedLink, Setup

_SIZES = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
# Each unit's name, the seconds from which it is used, and its length in seconds.
_TIMES = (("days", 172_800, 86_400), ("h", 7_200, 3_600), ("min", 120, 60), ("s", 1, 1), ("ms", 1e-3, 1e-3))


def plan_summary(plan: Plan) -> str:
    """The plan in one line."""
    verdict = "" if plan.fits else ", which does not fit"
    links = "; ".join(f"{link.where} {_link(link)}" for link in plan.links)
    return (
        f"{_mesh(plan)}, remat {plan.remat}, microbatch {plan.microbatch_size}: about "
        f"{time_range(plan, plan.step_seconds)} a step and {_use(plan)} a device{verdict}."
    ) + (links and f" Links: {links}.")


def plan_report(plan: Plan) -> list[str]:
    """The lines that `meshwright plan` prints."""
    sections = [
        [_verdict(plan)],
        _setup(plan),
        _memory(plan),
        _time(plan),
        _compiled(plan),
        _links(plan),
        _collectives(plan),
        _alternatives(plan),
        list(plan.notes),
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def time_range(plan: Plan, seconds: float, show: Callable[[float], str] | None = None) -> str:
    """A time that is in proportion to the step's, as a range where the plan has one."""
    return " to ".join(map(show or duration_text, (seconds * factor for factor in _factors(plan))))


def _factors(plan: Plan) -> list[float]:
    if plan.fastest_step_seconds is None or plan.slowest_step_seconds is None:
        return [1]
    return [plan.fastest_step_seconds / plan.step_seconds, plan.slowest_step_seconds / plan.step_seconds]


def _setup(plan: Plan) -> list[str]:
    choices = {
        "mesh": _mesh(plan),
        "remat": plan.remat,
        "microbatch": str(plan.microbatch_size),
        "attention": plan.attention_kernel,
        "precision": plan.precision,
    }
    return _table([[name, value] for name, value in choices.items() if value], "<<")


def _verdict(plan: Plan) -> str:
    hardware = f"{plan.devices} x {plan.accelerator}"
    if plan.compiled_fits not in (None, plan.fits):
        verdict = "fits" if plan.compiled_fits else "does not fit"
        return (
            f"The compiler says that the job {verdict} on {hardware}. The estimate is {_use(plan)} a device."
        )
    if not plan.fits:
        return f"The job does not fit on {hardware}. The nearest setup needs {_use(plan)} a device."
    if plan.limit_bytes is None:
        return f"The job needs {_use(plan)} a device on {hardware}, whose memory is not known."
    return f"The job fits on {hardware}, with {_use(plan)} a device."


def _memory(plan: Plan) -> list[str]:
    sizes = {**plan.memory, "peak": plan.peak_bytes, "limit": plan.limit_bytes}
    rows = [
        [
            kind,
            size_text(size),
            f"{size / plan.limit_bytes:.0%}" if plan.limit_bytes and kind != "limit" else "",
        ]
        for kind, size in sizes.items()
        if size is not None
    ]
    return ["Memory on a device, at its fullest", *_table(rows, "<>>")]


def _time(plan: Plan) -> list[str]:
    parts = f"{duration_text(plan.compute_seconds)} computing, {duration_text(plan.waiting_seconds)} waiting"
    rows = [["step", f"{time_range(plan, plan.step_seconds)} ({parts})"]]
    for name, rate, form in (("tokens/s", plan.tokens_per_second, ",.0f"), ("MFU", plan.mfu, ".1%")):
        if rate is not None:
            rows.append(
                [name, " to ".join(format(rate / factor, form) for factor in reversed(_factors(plan)))]
            )
    if plan.total_seconds:
        rows.append(["to finish", time_range(plan, plan.total_seconds)])
    return ["Estimated time", *_table(rows, "<<")]


def _compiled(plan: Plan) -> list[str]:
    figures = [
        ("peak memory", plan.peak_bytes, plan.compiled_peak_bytes, size_text),
        ("FLOPs", plan.flops, plan.compiled_flops, "{:.3g}".format),
        ("bytes sent", plan.collective_bytes, plan.compiled_collective_bytes, size_text),
    ]
    rows = [
        [name, show(ours), show(theirs), f"{ours / theirs - 1:+.0%}" if theirs else ""]
        for name, ours, theirs, show in figures
        if theirs is not None
    ]
    if plan.compiled_fits is not None:
        rows.append(["fits", *("yes" if fits else "no" for fits in (plan.fits, plan.compiled_fits)), ""])
    header = ["", "planner", "compiler", "difference"]
    return ["Beside the compiler", *_table([header, *rows], "<>>>")] if rows else []


def _links(plan: Plan) -> list[str]:
    rows = [[link.where, _link(link)] for link in plan.links]
    return ["Links, for each chip", *_table(rows, "<<")] if rows else []


def _link(link: PlannedLink) -> str:
    rate = rate_text(link.bytes_per_second) + (" over TCP" if link.over_tcp else "")
    if link.source == "measured":
        return f"{rate}, measured at {link.measured_at}"
    return f"{rate}, {'from your own chip' if link.source == 'given' else 'published and not measured'}"


def _collectives(plan: Plan) -> list[str]:
    rows = [
        [
            each.kind,
            ", ".join(each.axes),
            f"{each.count:,}",
            size_text(each.bytes),
            duration_text(each.seconds),
        ]
        for each in plan.collectives
    ]
    header = ["kind", "over", "count", "sent", "time"]
    return ["Collectives in a step", *_table([header, *rows], "<<>>>")] if rows else []


def _alternatives(plan: Plan) -> list[str]:
    rows = [
        [
            *(_mesh(each), each.remat, str(each.microbatch_size)),
            *(size_text(each.peak_bytes), duration_text(each.step_seconds), each.why),
        ]
        for each in plan.alternatives
    ]
    header = ["mesh", "remat", "microbatch", "peak", "step", "why it loses"]
    return ["Next best", *_table([header, *rows], "<<>>><")] if rows else []


def _table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  " + "  ".join(map(format, row, formats)).rstrip() for row in rows]


def _mesh(setup: Setup) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in setup.mesh.items())


def _use(plan: Plan) -> str:
    return size_text(plan.peak_bytes) + (
        "" if plan.limit_bytes is None else f" of {size_text(plan.limit_bytes)}"
    )


def size_text(size: float) -> str:
    return next((f"{size / unit:,.2f} {name}" for name, unit in _SIZES if size >= unit), f"{size:.0f} B")


def rate_text(bytes_per_second: float) -> str:
    rate = bytes_per_second / 1e9
    return f"{rate:,.0f} GB/s" if rate >= 100 else f"{rate:.3g} GB/s"


def duration_text(seconds: float) -> str:
    name, unit = next(((name, unit) for name, start, unit in _TIMES if seconds >= start), ("us", 1e-6))
    number = seconds / unit
    return f"{number:,.0f} {name}" if number >= 100 else f"{number:.3g} {name}" if number else "0 s"
