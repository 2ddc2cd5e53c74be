"""The ops on random shapes, strides, dtypes and options, against float64. RANDOM_CALLS sets the count per kernel."""

import collections
import os

import pytest
import torch

from tests.kernels.calls import Family, ServingFamily
from tests.support import Backend, evaluations, rounding_floor, worst_error

DTYPES = {
    "reference-cpu": ("float32", "bfloat16", "float16"),
    "triton-cpu": ("float32", "float16"),
    "triton-cuda": ("bfloat16", "float16", "float32"),
    "hopper-cuda": ("bfloat16", "float16"),
    "ampere-cpu": ("float16", "float16-small"),
    "ampere-cuda": ("bfloat16", "float16-small", "float16", "bfloat16-small"),
    "hopper-cpu": ("float16",),
}
# The calls by default, the calls in a family, and the longest sequence. The interpreter is slow.
SIZES = {
    "reference-cpu": (400, 25, 150),
    "triton-cpu": (32, 8, 70),
    "triton-cuda": (100, 25, 700),
    "hopper-cuda": (200, 25, 700),
    "ampere-cpu": (32, 8, 200),
    "ampere-cuda": (200, 25, 700),
    "hopper-cpu": (24, 8, 200),
}


def families():
    for first_seed, (name, (calls, each, longest)) in enumerate(SIZES.items()):
        for index in range(int(os.environ.get("RANDOM_CALLS", calls)) // each):
            backend = f"{name}-{DTYPES[name][index % len(DTYPES[name])]}"
            marks = [pytest.mark.gpu] if "cuda" in name else []
            yield pytest.param(backend, 1000 * first_seed + index, each, longest, marks=marks, id=f"{backend}-{index}")


@pytest.mark.parametrize(("name", "seed", "count", "longest"), list(families()))
def test_family(name, seed, count, longest):
    check_family(Family, name, seed, count, longest)


@pytest.mark.parametrize(
    ("name", "seed", "count", "longest"),
    [
        *(("hopper-cpu-float16", seed, 4, 80) for seed in range(2)),
        *(pytest.param("hopper-cuda-bfloat16", seed, 20, 500, marks=pytest.mark.gpu) for seed in range(2, 8)),
    ],
)
def test_serving_family(name, seed, count, longest):
    check_family(ServingFamily, name, seed, count, longest)


def check_family(kind, name, seed, count, longest):
    """A small call has too few elements to show eager's worst error, so that is taken over the family."""
    ours, eagers = collections.defaultdict(list), collections.defaultdict(float)
    with Backend.named(name).forced() as backend:
        family = kind(seed, backend, longest)
        for call in (family.draw() for _ in range(count)):
            got, eager, exact = evaluations(call.ours, call.oracle, *call.args, **call.options)
            assert {key: x.shape for key, x in got.items()} == {key: x.shape for key, x in exact.items()}, str(call)
            for key, truth in exact.items():
                size = max(worst_error(truth.nan_to_num(0, 0, 0), torch.zeros_like(truth)), 1)  # that of the inputs
                ours[key].append((worst_error(got[key], truth) / size, str(call)))
                eagers[key] = max(eagers[key], worst_error(eager[key], truth) / size)
    for key, errors in ours.items():
        (error, call), allowed = max(errors), 2 * eagers[key] + rounding_floor(backend.dtype)
        assert error <= allowed < 0.5, f"{key} of {call}"
