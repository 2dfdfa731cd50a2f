"""The queue's policy, on a simulated cluster."""
