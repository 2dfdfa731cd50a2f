"""The commands in the deployment guide and on the operator's page."""

import enum
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCKS = [
    block
    for page in ("deployment.md", "operations.md")
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / page).read_text(), re.S)
]


class Block(enum.Enum):
    """Those that a test runs, each by some words that no other has."""

    SECRETS = "deploy/make-secrets"
    STORAGE = "cat > deploy/secrets/storage.env"
    KUBERNETES_SECRETS = "create namespace"
    BUNDLES = "make-bundles"
    SET_UP_MACHINE = "~/bundle/*"
    START_HEAD = "--now meshwright-head"
    START_WORKER = "--now meshwright-worker"
    SERVE_BY_TUNNEL = "serve --relay"
    SLURM = "sbatch"
    CONNECT = "export MESHWRIGHT_ADDRESS"
    GRPCURL = "grpcurl"
    BACK_UP = "VACUUM INTO"
    RESTORE = "systemctl stop"
    RESTART_SERVICE = "systemctl restart"

    @property
    def text(self):
        (block,) = (block for block in BLOCKS if self.value in block)
        return block


def clone(folder):
    """The part of a clone that the guide's commands name, without the secrets of this one."""
    for name in ("deploy", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("secrets"))
    return folder
