"""Times one call's forward and backward for several implementations, once their results agree."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import compiled_attn
from compiled_attn.diagnostics import timing

OURS = "compiled_attn"

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def random_inputs(batch: int, length: int, *heads_and_dims: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    """Laid out as a projection leaves them."""
    tensors = (torch.randn(batch, length, *shape, dtype=dtype, device="cuda") for shape in heads_and_dims)
    return [x.transpose(1, 2).requires_grad_() for x in tensors]


def ours(kernel: Any = None, **options: Any) -> Attend:
    def attend(*inputs: Tensor) -> Tensor:
        with compiled_attn.use_kernel(kernel) if kernel else contextlib.nullcontext():
            return compiled_attn.flash(*inputs, **options)

    return attend


def sdpa(backend: SDPBackend, **options: Any) -> Attend:
    def attend(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)

    return attend


def compiled(attend: Attend, is_fused: bool) -> Attend:
    """A peer must be compiled with the pass off, or it would run our kernels."""

    def call(*inputs: Tensor) -> Tensor:
        return attend(*inputs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps compiled graphs by their code
    function = torch.compile(call, dynamic=False, fullgraph=True)

    def switched(*inputs: Tensor) -> Tensor:
        with compiled_attn.enable() if is_fused else compiled_attn.disable():
            return function(*inputs)

    return switched


def flash_attention_3(is_causal: bool, **options: Any) -> dict[str, Attend]:
    """Its forward, if `pip install fa3-fwd` has been run."""
    if importlib.util.find_spec("fa3_fwd_interface") is None:
        return {}
    from fa3_fwd_interface import flash_attn_func

    def attend(*inputs: Tensor) -> Tensor:
        return flash_attn_func(*(x.detach().transpose(1, 2) for x in inputs), causal=is_causal, **options).transpose(
            1, 2
        )

    return {"FA3": attend}


def run(
    contenders: Mapping[str, Attend], inputs: Sequence[Tensor], biases: Sequence[Tensor] = (), is_random: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds of each forward and each backward. A peer that refuses the call is left out."""
    forwards, backwards, results = {}, {}, {}
    batch, heads, length, _ = inputs[0].shape
    grad = random_inputs(batch, length, (heads, inputs[2].shape[-1]), dtype=inputs[0].dtype)[0].detach()
    torch.cuda.synchronize()
    with torch.cuda.stream(timing.capture_stream()):
        for name, attend in contenders.items():
            try:
                out = attend(*inputs)
            except RuntimeError:
                if name == OURS:
                    raise
                continue
            forwards[name], results[name] = timing.captured(functools.partial(attend, *inputs)), [out.detach()]
            if out.requires_grad:
                backward = functools.partial(torch.autograd.grad, out, (*inputs, *biases), grad, retain_graph=True)
                results[name] += backward()
                backwards[name] = timing.captured(backward)
    torch.cuda.synchronize()
    for name, theirs in {} if is_random else results.items():
        for got, want in zip(results[OURS], theirs, strict=False):
            assert (got.float() - want).norm() < 0.02 * want.float().norm(), f"{name} has another result"
    times = timing.milliseconds(forwards), timing.milliseconds(backwards)
    torch.cuda.empty_cache()
    return times
