"""A job's progress: a bar on a terminal, plain lines elsewhere, or JSON."""

import math
import sys
from typing import Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from meshwright.events import Evaluated, Sampled, Scored, Step, Tokenizing
from meshwright_client import Plan, plan_summary
from meshwright_service.cli.terminal import plain, say, say_json, step_json, tell

_LONGEST_PROMPT = 100
_LONGEST_ANSWER = 200
_BESIDE_A_REWARD = ("reward", "answer_length", "kl")


class JobDisplay:
    """With `json_output`, standard output gets one object a step, and all else goes to standard error."""

    def __init__(self, json_output: bool, total_steps: int) -> None:
        self._json_output = json_output
        self._total_steps = total_steps
        self._bar: Progress | None = None
        self._task: TaskID | None = None
        self._tokenizing: TaskID | None = None
        self._tenth = self._scored_tenth = -1

    def __enter__(self) -> Self:
        self.expect(self._total_steps)
        return self

    def expect(self, total_steps: int) -> None:
        """The steps of a run of epochs are known only once it is prepared."""
        self._total_steps, console = total_steps, Console()
        is_on_terminal = not self._json_output and sys.stdout.isatty() and console.is_interactive
        if total_steps and self._bar is None and is_on_terminal:
            self._bar = Progress(
                MofNCompleteColumn(),
                BarColumn(),
                TextColumn("{task.description}", markup=False),
                TimeRemainingColumn(),
                console=console,
                refresh_per_second=4,
                speed_estimate_period=600,
            )
            self._bar.start()

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def step(self, event: Step) -> None:
        if self._json_output:
            say_json(step_json(event))
        elif self._bar is None:
            say(self._line(event))
        else:
            # The first step and the evaluated ones stay on the screen, above the bar.
            is_evaluated = event.eval_loss is not None or any(x.startswith("eval_") for x in event.metrics)
            if self._task is None or is_evaluated:
                self.note(self._line(event))
            if self._task is None:
                self._task = self._bar.add_task("", total=self._total_steps, completed=event.step)
            own = [
                f"{name} {value:.4g}" for name, value in event.metrics.items() if not name.startswith("eval_")
            ]
            if "reward" in event.metrics:  # The bar has no room for all of such a job's metrics.
                own = [f"{x} {event.metrics[x]:.4g}" for x in _BESIDE_A_REWARD if x in event.metrics]
            summary = "  ".join([f"loss {event.loss:z.4f}", *own, f"{event.tokens_per_second:,.0f} tokens/s"])
            self._bar.update(self._task, completed=event.step, description=plain(summary))

    def evaluated(self, event: Evaluated) -> None:
        parts = [] if event.eval_loss is None else [f"eval loss {event.eval_loss:z.4f}"]
        parts += (f"{name} {value:.4g}" for name, value in event.metrics.items())
        self.note(f"Before training: {'  '.join(parts)}")

    def sampled(self, event: Sampled) -> None:
        self.note(f"Answers at step {event.step}:")
        for prompt, answer in zip(event.prompts, event.answers, strict=False):
            self.note(
                f"  > {prompt if len(prompt) <= _LONGEST_PROMPT else '...' + prompt[-_LONGEST_PROMPT:]}"
            )
            for line in answer.strip("\n").split("\n"):
                self.note(f"    {line}".rstrip())

    def scored(self, event: Scored) -> None:
        """Shows one prompt with its best and its worst answer, once in each tenth of the run."""
        tenth = 10 * event.step // max(self._total_steps, 1)
        if tenth == self._scored_tenth or not event.samples:
            return
        self._scored_tenth = tenth
        group = [x for x in event.groups()[0] if not math.isnan(x.reward)] or event.groups()[0]
        self.note(f"The best and the worst of {len(group)} answers at step {event.step}:")
        self.note(f"  > {_in_one_line(group[0].prompt, _LONGEST_PROMPT)}")
        for sample in (group[0], group[-1]):
            mark = ", cut off" if sample.is_cut_off else ""
            self.note(f"    reward {sample.reward:.4g}{mark}: {_in_one_line(sample.answer, _LONGEST_ANSWER)}")

    def tokenizing(self, event: Tokenizing) -> None:
        percent, text = (
            100 * event.done_bytes // event.total_bytes,
            f"{event.key} ({decimal(event.total_bytes)})",
        )
        if self._bar is None:
            if percent // 10 != self._tenth:
                self.note(f"Tokenizing {text}: {percent}%")
            self._tenth = percent // 10
            return
        if self._tokenizing is None:
            self._tokenizing = self._bar.add_task("", total=100, completed=percent)
        self._bar.update(self._tokenizing, completed=percent, description=plain(f"tokenizing {text}"))
        if percent == 100:
            self._bar.remove_task(self._tokenizing)
            self._tokenizing = None
            self.note(f"Tokenized {text}.")

    def planned(self, plan: Plan) -> None:
        for line in (f"Plan: {plan_summary(plan)}", *plan.notes):
            self.note(line)

    def saved(self, step: int, path: str, bytes: int, is_best: bool = False) -> None:
        self.note(
            f"Saved step {step} ({decimal(bytes)}{', the best checkpoint' if is_best else ''}) in {path}"
        )

    def note(self, text: str) -> None:
        if self._bar is not None:
            self._bar.console.out(plain(text), highlight=False)
        elif self._json_output:
            tell(text)
        else:
            say(text)

    def _line(self, event: Step) -> str:
        total = str(self._total_steps)
        parts = [
            f"step {event.step:>{len(total)}}/{total}",
            f"loss {event.loss:z.4f}",
            *([] if math.isnan(event.learning_rate) else [f"lr {event.learning_rate:.2e}"]),
            f"grad norm {event.gradient_norm:.3f}",
            f"{event.tokens_per_second:,.0f} tokens/s",
        ]
        if event.mfu is not None:
            parts.append(f"MFU {event.mfu:.1%}")
        if event.eval_loss is not None:
            parts.append(f"eval loss {event.eval_loss:z.4f}")
        if event.expert_imbalance:
            parts.append(f"expert imbalance {max(event.expert_imbalance.values()):.2f}")
        parts += (f"{name} {value:.4g}" for name, value in event.metrics.items())
        return "  ".join(parts)


def _in_one_line(text: str, longest: int) -> str:
    """A long text keeps its end, which has a prompt's question or an answer's result."""
    line = " ".join(text.split())
    return line if len(line) <= longest else f"...{line[-longest:]}"
