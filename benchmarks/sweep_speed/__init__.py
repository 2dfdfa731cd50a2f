"""How soon a sweep of learning rates with halving ends: ours beside Ray Tune."""
