"""Runs the user's reward functions, in processes of their own. It loads no JAX."""

from meshwright.rewards.calls import Sample
from meshwright.rewards.scorer import Scorer, check_rewards
from meshwright.schema.errors import RewardError

__all__ = ["RewardError", "Sample", "Scorer", "check_rewards"]
