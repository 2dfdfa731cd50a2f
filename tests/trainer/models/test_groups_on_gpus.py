"""Generation for groups by the GPU compiler, for H100s that are not here."""

import json
import math
import os
import re
import subprocess
import sys

import pytest

from meshwright.inference.draws import Sampling
from meshwright.inference.groups import generation_bytes, group_generator
from meshwright.inference.placement import target_for
from meshwright.sharding import make_mesh
from meshwright.spec import parse_job, resolve, resolve_resources
from meshwright.training.compiler import compile_for
from meshwright.training.program import Program
from meshwright.worker.compiling import open_compiler

pytestmark = [pytest.mark.cuda_compiler, pytest.mark.processes, pytest.mark.slow, pytest.mark.exhaustive]


def figures(lora, sizes, prompts, longest, max_tokens):
    """For Llama 3.1 8B and groups of 8. It must run before JAX's first use."""
    document = {
        "model": {"preset": "llama3.1-8b", "lora": lora},
        "data": {"train": "builtin:random", "sequence_length": 1024},
        "training": {"steps": 10, "batch_size": 8, "precision": "bf16"},
        "parallelism": {"mesh": sizes},
        "resources": {"accelerator": "h100", "hosts": 1, "devices_per_host": math.prod(sizes.values())},
    }
    spec, copied = resolve(resolve_resources(parse_job(document))), []
    mesh = make_mesh(**spec.mesh.all_sizes, devices=open_compiler(spec))
    states = Program(spec, mesh).states
    model = states.model.fill([states.abstract[name] for name in states.names])

    def compile(name, lower):
        program = compile_for(spec.resources, lower())
        # A cache has 32 layers and more than one row. Empty values are made as a copy of the empty keys.
        pattern = r"= bf16\[32,(?!1,)\d+,\d+,\d+,128\]\S* (?:copy|transpose)\((?!%broadcast)"
        copied.extend(re.findall(pattern, program.as_text()))
        return program

    sampling = Sampling(max_tokens, temperature=1.0)
    generator = group_generator(model, target_for(mesh, "bf16"), sampling, prompts, 8, longest, [0], compile)
    return (
        generator.peak_bytes,
        generation_bytes(model, spec.mesh.all_sizes, prompts, 8, longest, max_tokens),
        copied,
    )


@pytest.mark.parametrize(
    ("job", "caches"),
    [
        (({"rank": 16, "base": "bf16"}, {"fsdp": 1}, 8, 1024, 1024), 9 * 2**30),
        ((None, {"fsdp": 2, "tensor": 4}, 16, 4096, 512), 2 * 2**30),
    ],
    ids=["lora", "split"],
)
def test_the_caches_are_written_in_place_and_the_estimate_is_within_a_tenth(job, caches):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    output = subprocess.check_output([sys.executable, __file__, json.dumps(job)], env=environment, text=True)

    peak, estimate, copied = json.loads(output)
    print(f"By the compiler {peak / 2**30:.2f} GiB, and by the estimate {estimate / 2**30:.2f}.")
    assert caches < peak < caches + 2**29
    assert estimate == pytest.approx(peak, rel=0.1)
    assert not copied


if __name__ == "__main__":
    print(json.dumps(figures(*json.loads(sys.argv[1]))))
