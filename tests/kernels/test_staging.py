"""Which loads the Hopper kernels stage, and the copy that TMA gets of a tensor that it cannot read. Needs no GPU."""

import pytest
import torch

from compiled_attn.kernels.cuda.hopper.common.staging import plan_staging
from compiled_attn.kernels.steps.copies import add_aligned_copy
from compiled_attn.problem.device import Device, describe_device
from compiled_attn.problem.layout import Layout
from compiled_attn.problem.records import Scores
from compiled_attn.runtime.launch import Program
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.variant.expression import HEAD, KEY, QUERY, SCORE, load
from compiled_attn.variant.primitives import Kind
from compiled_attn.variant.variant import Variant
from tests.support import Backend

BIAS = load(0, Kind.FLOAT, (HEAD, QUERY, KEY))


def scores_with(bias):
    return Scores(Variant.of(SCORE + BIAS), (2, *bias.shape), (Layout.of(bias),), (), (), Device("cuda"))


@pytest.mark.parametrize(("kib", "stages", "is_staged"), [(128, 2, True), (127, 1, True), (63, 2, False)])
def test_a_bias_takes_the_room_that_there_is(kib, stages, is_staged):
    staging = plan_staging(scores_with(torch.empty(3, 200, 300)), 128, 128, False, kib * 1024)
    assert (staging.stages, BIAS in staging.loads, staging.is_complete) == (stages, is_staged, is_staged)


def test_a_bias_is_never_expanded():
    by_key = scores_with(torch.empty(3, 1, 300).expand(-1, 200, -1))
    assert plan_staging(by_key, 128, 128, False, 2**20).loads[BIAS].rows == 1
    by_distance = scores_with(torch.empty(3, 499).unfold(1, 300, 1))
    assert not plan_staging(by_distance, 128, 128, False, 2**20).loads


@pytest.mark.parametrize("name", ["triton-cpu-float16", pytest.param("triton-cuda-float16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", [lambda x: x > 0, lambda x: x[..., 1:], lambda x: x.transpose(3, 4)])
def test_the_aligned_copy(name, make):
    copies = []

    def describe(view):
        program = Program(describe_device(view.device))
        copies.append(add_aligned_copy(program, view, "copy"))
        program.results = copies[0]
        return program.bind()

    with Backend.named(name).forced() as backend:
        source = make(backend.randn(1, 2, 3, 11, 270, grad=False))
        copy = Launchers(describe)(source)
    assert copies[0].suits_tma
    assert torch.equal(copy.as_strided(copies[0].shape, copies[0].strides), source)
