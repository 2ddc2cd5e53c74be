"""A server's steps beside FlashAttention-3, and the cost of batch invariance, in microseconds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import report
import torch
import torch.nn.functional as F
from contest import OURS
from fa3_fwd_interface import flash_attn_func as their_prefill
from fa3_fwd_interface import flash_attn_with_kvcache as theirs
from serving import randn, relative_error
from torch import Tensor

import compiled_attn
from compiled_attn.diagnostics import timing
from compiled_attn.flash_attn import flash_attn_func as our_prefill
from compiled_attn.flash_attn import flash_attn_with_kvcache as ours

Calls = dict[str, Callable[[], Tensor]]


def step(
    queries: Sequence[int], keys: int, heads: int, key_heads: int, page_size: int = 0, is_latent: bool = False
) -> Calls:
    """FlashAttention-3 always reads a contiguous cache."""
    counts, dims = torch.tensor(queries, device="cuda"), (64, 512) if is_latent else (128, 128)
    rows: tuple[int, ...] = len(queries), queries[0]
    options: dict[str, Any] = {"cache_seqlens": torch.full_like(counts, keys).int(), "causal": True}
    if len(set(queries)) > 1:
        rows = (sum(queries),)
        options |= {"cu_seqlens_q": F.pad(counts.cumsum(0), (1, 0)).int(), "max_seqlen_q": max(queries)}
    if is_latent:
        options["qv"] = randn(*rows, heads, dims[1])
    query, caches = randn(*rows, heads, dims[0]), [randn(len(queries), keys, key_heads, dim) for dim in dims]
    calls: Calls = {"FA3": functools.partial(theirs, query, *caches, **options)}
    if page_size:
        order = torch.randperm(len(queries) * keys // page_size, device="cuda")
        caches = [x.view(len(order), page_size, *x.shape[2:])[order.argsort()] for x in caches]
        options["page_table"] = order.view(len(queries), -1).int()
    return calls | {OURS: functools.partial(ours, query, *caches, **options)}


def steps() -> Iterator[tuple[str, Calls]]:
    for heads, key_heads, tokens in ((64, 4, 1), (64, 8, 4), (32, 8, 8), (64, 8, 16)):
        yield f"32 x {tokens} tokens, {heads}/{key_heads} heads", step([tokens] * 32, 8192, heads, key_heads)
    yield "512 + 63 x 1 tokens", step([512] + [1] * 63, 4096, 32, 8)
    yield "64 x 64 tokens", step([64] * 64, 4096, 32, 8)
    for page_size in (0, 16, 1):
        yield f"2 x 2,048 tokens, pages of {page_size or 'all'}", step([2048] * 2, 8192, 32, 8, page_size)
    for heads, tokens in ((16, 1), (128, 1), (128, 2)):
        yield f"latent, 64 x {tokens} tokens, {heads} heads", step([tokens] * 64, 8192, heads, 1, is_latent=True)
    yield "latent, 2,048 chosen keys", step([1] * 64, 2048, 128, 1, page_size=1, is_latent=True)


def fp8_prefills() -> Iterator[tuple[str, Calls]]:
    for dim, is_causal in itertools.product((64, 128, 256), (False, True)):
        inputs = randn(3, 1, 16384, 2048 // dim, dim).to(torch.float8_e4m3fn)
        prefills = {"FA3": their_prefill, OURS: our_prefill}
        calls: Calls = {name: functools.partial(each, *inputs, causal=is_causal) for name, each in prefills.items()}
        yield f"head dim {dim}{', causal' * is_causal}", calls


def with_and_without_invariance() -> Iterator[tuple[str, Calls]]:
    inputs = randn(3, 4, 16, 4096, 128)
    calls = {"prefill of 4 x 4,096": functools.partial(compiled_attn.flash, *inputs, is_causal=True)}
    for batch, keys in ((1, 32768), (16, 8192), (17, 8192), (128, 2048)):
        calls[f"decoding of {batch} x {keys:,}"] = step([1] * batch, keys, 32, 8)[OURS]
    for name, call in calls.items():
        yield name, {"usual": call, "invariant": compiled_attn.batch_invariant()(call)}


def measure(name: str, calls: Calls, tolerance: float = 0.01) -> dict[str, Any]:
    """The ratio is the first call's time over the second's."""
    assert relative_error(*(call() for call in calls.values())) < tolerance, name
    times = timing.milliseconds({contender: timing.captured(call) for contender, call in calls.items()})
    first, second = times.values()
    return {"step": name} | {contender: 1000 * ms for contender, ms in times.items()} | {"ratio": first / second}


if __name__ == "__main__":
    out = report.parser_for("steps", __doc__).parse_args().out
    report.write([measure(*each) for each in steps()], out)
    # Each kernel rounds the weights to FP8 in its own way, which changes the result by 2.6%.
    report.write([measure(*each, tolerance=0.05) for each in fp8_prefills()], Path(f"{out}_fp8"))
    report.write([measure(*each) for each in with_and_without_invariance()], Path(f"{out}_invariance"))
