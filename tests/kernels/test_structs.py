"""What the host packs for a CUDA kernel has the types that the printed struct declares."""

import pytest
import torch

from compiled_attn.kernels.cuda.kernel import CudaKernel
from compiled_attn.kernels.cuda.structs import cuda_types
from compiled_attn.runtime.packing import format_of
from tests.kernels.compile_for_gpu import problem_for, programs_for

FORMATS = {"int": "i", "u32": "i", "i64": "q", "float": "f"} | dict.fromkeys(
    ["TensorMap", "QuerySource", "KeySource"], "128s"
)


def scalars_in(record):
    for declared, value in zip(cuda_types(type(record)).values(), record, strict=True):
        if not isinstance(value, tuple):
            yield "Q" if declared.endswith("*") else FORMATS[declared], format_of(value)
        elif hasattr(value, "_fields") and declared != "T":  # the operands are printed from their values
            yield from scalars_in(value)


def cuda_launches(case, kernel):
    programs = programs_for(problem_for(case, "sm90", torch.bfloat16, [128]), kernel, False)
    return [step for each in programs for step in each.steps if isinstance(getattr(step, "kernel", 0), CudaKernel)]


@pytest.mark.parametrize("kernel", ["hopper", "ampere"])
def test_nothing_follows_a_member_that_can_be_empty(kernel):
    """C++ gives it a byte, which the host's packing does not."""
    for launch in cuda_launches("bare", kernel):
        fields = launch.args[0]._fields
        assert "scoring" not in fields or fields[fields.index("scoring") + 1 :] in ((), ("staged",))


@pytest.mark.parametrize("case", ["causal+mask+dropout", "packed+sinks", "paged+decode+int8", "paged+tiny pages"])
@pytest.mark.parametrize("kernel", ["hopper", "ampere"])
def test_every_field_is_packed_as_it_is_declared(case, kernel):
    launches = cuda_launches(case, kernel)
    declared, packed = zip(*(pair for launch in launches for pair in scalars_in(*launch.args)), strict=True)
    assert declared == packed and len(packed) > 50
