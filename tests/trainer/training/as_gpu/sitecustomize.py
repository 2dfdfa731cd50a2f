"""On a worker's path, this makes it take CPU devices for the GPUs that its job names.

`PLAIN_CUDNN` holds the JSON arguments of `plain_cudnn`.
"""

import json
import os
import sys

if "meshwright.worker" in sys.orig_argv:
    from meshwright.worker import train
    from tests.trainer.ops.plain_cudnn import plain_cudnn

    train.open_devices = lambda spec, group: spec
    replaced = plain_cudnn(**json.loads(os.environ["PLAIN_CUDNN"]))
    replaced.__enter__()
