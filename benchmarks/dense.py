"""Dense attention in bfloat16, in TFLOP/s, beside cuDNN, FlashAttention-2 and, if installed, FlashAttention-3.

Every case has 16,384 tokens and a model width of 2,048. FlashAttention-3's forward is `pip install fa3-fwd`.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import report
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench, do_bench_cudagraph

import compiled_attn

TOKENS, WIDTH = 16384, 2048


def sdpa(backend: SDPBackend, *inputs: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, is_causal=is_causal)


def flash_attention_3(*inputs: Tensor, is_causal: bool) -> Tensor:
    import fa3_fwd_interface

    return fa3_fwd_interface.flash_attn_func(*(x.detach().transpose(1, 2) for x in inputs), causal=is_causal).transpose(
        1, 2
    )


CONTENDERS: dict[str, Callable[..., Tensor]] = {
    "compiled_attn": compiled_attn.flash,
    **({"FA3": flash_attention_3} if importlib.util.find_spec("fa3_fwd_interface") else {}),
    "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FA2": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
}


def measure(head_dim: int, length: int, is_causal: bool) -> Iterator[dict[str, Any]]:
    shape = TOKENS // length, length, WIDTH // head_dim, head_dim
    *inputs, grad = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in range(4))
    inputs = [x.requires_grad_() for x in inputs]
    forwards, backwards, results = {}, {}, {}
    for name, attend in CONTENDERS.items():
        forward = functools.partial(attend, *inputs, is_causal=is_causal)
        try:
            out = forward()
        except RuntimeError:
            if name == "compiled_attn":
                raise
            continue  # this peer does not take the shape
        forwards[name], results[name] = forward, [out]
        if out.requires_grad:
            backwards[name] = functools.partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)
            results[name] += backwards[name]()
    for ours, theirs in zip(results["compiled_attn"], results["FA2"], strict=True):
        assert (ours.float() - theirs).norm() < 0.01 * theirs.float().norm(), "a wrong result has no speed"

    flops = 4 * TOKENS * length * WIDTH / (2 if is_causal else 1)
    for direction, calls, timer, work in (
        ("forward", forwards, functools.partial(do_bench_cudagraph, rep=3), flops),
        ("backward", backwards, functools.partial(do_bench, warmup=10, rep=20), 2.5 * flops),
    ):
        rates = {name: work / time / 1e9 for name, time in report.milliseconds(calls, timer, rounds=3).items()}
        best_peer = max(rate for name, rate in rates.items() if name != "compiled_attn")
        case = {"pass": direction, "head dim": head_dim, "causal": is_causal, "length": length}
        yield case | rates | {"ours / best peer": rates["compiled_attn"] / best_peer}


if __name__ == "__main__":
    parser = report.parser_for("dense", __doc__)
    parser.add_argument("--head-dims", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 16384])
    options = parser.parse_args()
    cases = itertools.product(options.head_dims, (False, True), options.lengths)
    rows = [row for head_dim, is_causal, length in cases for row in measure(head_dim, length, is_causal)]
    report.write(sorted(rows, key=lambda row: row["pass"] != "forward"), options.out)
