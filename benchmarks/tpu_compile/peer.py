"""Compiles MaxText's step, by its own program for that, with the settings given."""

import sys
import time
from pathlib import Path
from unittest import mock

import maxtext
from maxtext.trainers.pre_train import train_compile

from benchmarks.tpu_compile.protocol import write_result

if __name__ == "__main__":
    began, defaults = time.perf_counter(), Path(maxtext.__file__).parent / "configs" / "base.yml"
    with mock.patch.object(
        train_compile, "save_compiled", lambda step, path: write_result(path, step, began)
    ):
        train_compile.main(["", str(defaults), f"compiled_trainstep_file={sys.argv[1]}", *sys.argv[2:]])
