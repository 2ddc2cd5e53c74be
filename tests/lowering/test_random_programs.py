"""Random programs give eager's outputs and gradients, fused or not. RANDOM_PROGRAMS=5000 runs more of them."""

import os

import pytest
import torch

from tests.lowering.graphs import Fused
from tests.lowering.programs import Program
from tests.support import outputs_and_gradients


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 40))))
def test_as_eager(seed):
    program = Program(seed)
    print(program.source, program.tensors)
    with torch.set_grad_enabled(seed % 5 != 0):
        try:
            want = outputs_and_gradients(program.function(), program.inputs(), {})
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            pytest.skip("eager refuses this program")
        fused = Fused(program.function(), dynamic=seed % 3 == 0, backend="eager" if seed % 4 else "aot_eager")
        got = outputs_and_gradients(fused, program.inputs(), {})

    assert fused.calls("attention_forward") or program.has_near_miss, fused.reports
    assert got.keys() == want.keys()
    for name, truth in want.items():
        is_defined = truth.isfinite()  # in a row without keys, eager gives NaN
        torch.testing.assert_close(
            got[name][is_defined],
            truth[is_defined],
            atol=1e-7,
            rtol=1e-7,
            msg=lambda text, name=name: f"{name}: {text}",
        )
