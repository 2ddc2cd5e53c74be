"""`varlen_attn`. torch has no kernel for it on a CPU, so the oracle is each sequence alone."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from tests.lowering.graphs import Fused
from tests.support import NEG_INF, assert_matches

QUERIES, KEYS = [0, 30, 35, 90], [0, 30, 50, 120]


def one_by_one(query, key, value, window):
    outs, lses = [], []
    for rows, columns in zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in (QUERIES, KEYS)), strict=True):
        scores = torch.einsum("ihd,jhd->hij", query[rows], key[columns]) * 0.2
        i, j = (torch.arange(-length, 0, device=query.device) for length in scores.shape[1:])
        left, right = (1000 if size < 0 else size for size in window)
        scores = scores.masked_fill((j < i[:, None] - left) | (j > i[:, None] + right), NEG_INF)
        outs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), value[columns]))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1).detach()


@pytest.mark.interpreted_once
@pytest.mark.parametrize(("window", "dynamic"), [((-1, -1), False), ((-1, 0), True), ((7, 3), False)])
def test_fuses(backend, window, dynamic):
    starts = [backend.put(torch.tensor(x, dtype=torch.int32)) for x in (QUERIES, KEYS)]

    def attention(*args):
        out, lse = varlen_attn(*args, *starts, 55, 70, scale=0.2, window_size=window, return_aux=AuxRequest(lse=True))
        return out, lse.detach()

    fused = Fused(attention, dynamic)
    inputs = (backend.randn(ends[-1], 2, 32) for ends in (QUERIES, KEYS, KEYS))
    assert_matches(fused, lambda *args: one_by_one(*args, window), *inputs)
    assert [report.fused for report in fused.reports] == [True] and not fused.calls("_varlen_attn")


def test_a_chosen_backend_is_respected():
    x, starts = torch.randn(90, 2, 32), torch.tensor(QUERIES, dtype=torch.int32)
    fused = Fused(lambda: varlen_attn(x, x, x, starts, starts, 55, 55))
    fused.backend = lambda module, _: lambda *args: [None]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused()
    assert "sdpa_kernel" in fused.reports[0].reason and fused.calls("_varlen_attn")
