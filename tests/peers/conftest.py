"""`make test-peers` installs the libraries that these compare with, and fails if it collects nothing."""

import importlib.util
import os

import jax

collect_ignore_glob = [] if importlib.util.find_spec("peft") else ["test_*"]

# Two test processes share two cores, on which PyTorch's threads would spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
