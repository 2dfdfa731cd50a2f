"""`meshwright check`: a script job measures the chips and links, and pure functions judge its figures.

Only `measuring`, `chip_rates` and `collective_rates` import JAX, and they run in the job's workers.
"""
