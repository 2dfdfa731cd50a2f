"""The environment that a worker gets."""

from collections.abc import Mapping

USER_HOME = "MESHWRIGHT_USER_HOME"
"""The embedded Ray runs with a HOME of its own, and keeps the real one here. Empty means there was none."""

_WITHHELD = ("MESHWRIGHT_TOKEN", "MESHWRIGHT_VIEW_TOKEN", "RAY_AUTH_TOKEN", USER_HOME)
_SLICE_VARIABLES = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")


def worker_environment(inherited: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """All that Ray gave the agent, such as CUDA_VISIBLE_DEVICES, but for tokens and another job's slices."""
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in _WITHHELD and name not in _SLICE_VARIABLES
    }
    if inherited.get(USER_HOME):
        environment["HOME"] = inherited[USER_HOME]
    elif USER_HOME in inherited:
        environment.pop("HOME", None)
    return {**environment, **added}
