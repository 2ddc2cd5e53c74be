"""Each kind of parallelism gives one process's outputs and gradients. The cases are in parallel_cases.py."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, run_python


@pytest.mark.parametrize("processes", [2, 4])
def test_on_gloo(processes):
    script = Path(__file__).with_name("parallel_cases.py")
    printed = run_python(
        script, processes, COMPILED_ATTN_FUSE="always", COMPILED_ATTN_CHECK="1", CUDA_VISIBLE_DEVICES=""
    )
    errors = {name: error for line in printed.splitlines() for name, error in json.loads(line).items()}
    assert len(errors) > 20
    assert not any(errors.values()), "\n".join(f"{name}: {error}" for name, error in errors.items() if error)


def test_the_example_learns():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    printed = run_python(*torchrun, ROOT / "examples" / "context_parallel.py", CUDA_VISIBLE_DEVICES="")
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.8 * losses[0]
