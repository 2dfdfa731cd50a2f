"""What each contestant reports."""

from dataclasses import dataclass

RATE = "optimizer.learning_rate"


@dataclass(frozen=True)
class Result:
    seconds: float
    """From submitting the sweep to knowing that it has ended."""
    losses: dict[float, dict[int, float]]
    """The evaluation loss by rate and step."""

    @property
    def steps(self) -> int:
        return sum(max(by_step, default=0) for by_step in self.losses.values())

    @property
    def best_rate(self) -> float:
        return min(self.losses, key=lambda rate: min(self.losses[rate].values(), default=float("inf")))
