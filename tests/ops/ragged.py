"""Oracles for packed sequences and caches: the dense one, on one sequence after another."""

import contextlib
import itertools
from unittest import mock

import torch

from compiled_attn.kernels import table_values
from tests.support import NEG_INF, eager_attention

FP8 = torch.float8_e4m3fn


def starts(lengths, device, first=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=torch.int32, device=device)


def ints(backend, values):
    return torch.as_tensor(values, dtype=torch.int32, device=backend.device)


@contextlib.contextmanager
def unchecked():
    """As on a GPU without COMPILED_ATTN_CHECK."""
    with mock.patch.object(table_values, "are_checked", lambda device: False):
        yield


def options_for(options, index, queries, keys):
    own = dict(options)
    for name in {"attn_mask", "bias"} & own.keys():
        tensor = own[name][(None,) * (4 - own[name].ndim)]
        own[name] = tensor[min(index, len(tensor) - 1), :, :queries, :keys]
    if "alibi_slopes" in own and own["alibi_slopes"].ndim == 2:
        own["alibi_slopes"] = own["alibi_slopes"][index]
    return own


def eager_varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, seqused_q=None, seqused_k=None, **options):
    """(out, lse)."""
    out = query.new_zeros(*query.shape[:2], value.shape[-1])
    lse = query.new_full(query.shape[1::-1], NEG_INF)
    query_spans, key_spans = (
        [
            slice(start, start + length)
            for start, length in zip(x.tolist(), (x.diff() if n is None else n).tolist(), strict=False)
        ]
        for x, n in ((cu_seqlens_q, seqused_q), (cu_seqlens_k, seqused_k))
    )
    for index, (rows, columns) in enumerate(zip(query_spans, key_spans, strict=True)):
        q, k, v = (x.transpose(0, 1) for x in (query[rows], key[columns], value[columns]))
        part, lse[:, rows] = eager_attention(q, k, v, **options_for(options, index, q.shape[1], k.shape[1]))
        out[rows] = part.transpose(0, 1)
    return out, lse


def eager_decode(query, keys, values, lengths, skips=None, qv=None, **options):
    """(out, lse), from a contiguous cache."""
    results = []
    for index, length in enumerate(lengths):
        q, k, v = query[index], *(x[index, :, (skips[index] if skips else 0) : length] for x in (keys, values))
        if qv is not None:
            q, k = torch.cat([q, qv[index]], -1), torch.cat([k, v], -1)
        own = options_for(options, index, q.shape[1], k.shape[1])
        results.append(eager_attention(q, k, v, align="bottom_right", **own))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def eager_step(query, key, value, queries, keys, qv=None, **options):
    """(out, lse), for packed queries of so many `queries` each, on a contiguous cache."""
    if qv is not None:
        query, key = torch.cat([query, qv], -1), torch.cat([key, value], -1)
    rows = [
        torch.cat([row[:, :length] for row, length in zip(x, keys, strict=True)], 1).transpose(0, 1)
        for x in (key, value)
    ]
    return eager_varlen(query, *rows, starts(queries, "cpu"), starts(keys, "cpu"), align="bottom_right", **options)


def stale(cache, lengths, skips=None):
    """A copy with NaN in every slot that is not in use."""
    slots = torch.arange(cache.shape[2], device=cache.device)
    first, end = (torch.tensor(x, device=cache.device)[:, None] for x in (skips or [0], lengths))
    is_used = ((slots >= first) & (slots < end))[:, None, :, None]
    return cache.float().where(is_used, torch.nan if cache.is_floating_point() else 127).to(cache.dtype)


def paged(caches, page_size):
    """The same rows in shuffled pages, as (pages, heads, page_size, dim) with heads inner, and then the table."""
    batch, _, length, _ = caches[0].shape
    order = torch.randperm(batch * length // page_size, device=caches[0].device)
    pages = [
        x.float().transpose(1, 2).reshape(len(order), page_size, *x.shape[1::2])[order.argsort()].to(x.dtype)
        for x in caches
    ]
    return *(x.transpose(1, 2) for x in pages), order.view(batch, -1).int()


def unpaged(pages, table):
    return pages.float()[table.long()].transpose(1, 2).flatten(2, 3).to(pages.dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`x` is (batch, heads, length, dim) and `positions` (batch, length). A pair is a complex number."""
    width = 2 * cos.shape[1]
    real, imaginary = (
        (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(width // 2), slice(width // 2, width))
    )
    result = x.double().clone()
    turned = (
        torch.complex(result[..., real], result[..., imaginary])
        * torch.complex(cos.double(), sin.double())[positions][:, None]
    )
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result
