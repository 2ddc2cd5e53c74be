"""Takes uncompiled calls of SDPA and `varlen_attn` over, wherever our kernels are expected to be faster.

It registers a kernel for each of their ops. A function of ours in the place of torch's would miss earlier imports, and
subclasses that compare functions would no longer know it. torch's registry of flash implementations does not serve
either, as SDPA passes those by on Hopper and with any mask.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from compiled_attn import settings
from compiled_attn.kernels import peers
from compiled_attn.kernels.peers import Peer
from compiled_attn.lowering import hook
from compiled_attn.ops.public import composite, torch_varlen
from compiled_attn.ops.public.arguments import has_heads_inner
from compiled_attn.ops.public.functional import flash
from compiled_attn.ops.public.request import Request, numbers_of
from compiled_attn.ops.snapshot import snapshot
from compiled_attn.ops.transforms import may_have_tangents
from compiled_attn.problem.device import describe_device
from compiled_attn.problem.pose import pose_problem
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.torch_internals import attention, eager
from compiled_attn.torch_internals.compiler import hidden_from_dynamo

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_NOT_INVARIANT = "compiled_attn leaves this call of SDPA to torch, so it is not batch-invariant"


@functools.cache
def install() -> list[torch.library.Library]:
    """The libraries hold the kernels. A CPU has a gain to offer only to tests, which fuse always."""
    is_always = settings.fuses_always()
    keys = ["AutogradCUDA", "CUDA", *(["AutogradCPU", "CPU"] if is_always else [])]  # inference mode skips autograd's
    least_operations = 0 if is_always else peers.MASKED_SDPA.least_operations_alone
    theirs = {
        key: [torch.library.get_kernel(op, key).call_boxed for op in (_SDPA, attention.varlen_op)] for key in keys
    }
    aten, torch_attn = (torch.library.Library(name, "IMPL") for name in ("aten", "torch_attn"))
    for key, (their_sdpa, their_varlen) in theirs.items():
        aten.impl(_SDPA, _sdpa_kernel(their_sdpa, least_operations), key)
        torch_attn.impl(attention.varlen_op, _varlen_kernel(their_varlen), key, with_keyset=True)
    return [aten, torch_attn]


def _sdpa_kernel(theirs: Callable[..., Tensor], least_operations: float) -> Callable[..., Tensor]:
    """Every short call pays for this function, so it does as little as it can before it hands one back."""
    least_size = least_operations / 4  # each of two products multiplies and adds
    least_sizes = least_size, least_size * peers.TRAINING_FACTOR
    any_keys = attention.ANY_DISPATCH_KEYS  # torch's kernel is made of other ops, and does not read them

    @hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        query = args[0]
        is_large = type(query) is Tensor and query.numel() * args[1].size(-2) >= least_sizes[query.requires_grad]
        is_invariant = settings.is_batch_invariant()
        if (is_large or is_invariant) and _is_ours_to_take(*args):
            if (out := _sdpa(*args, **kwargs)) is not None:
                return out
            if is_invariant:
                warnings.warn(_NOT_INVARIANT, stacklevel=2)
        return theirs(any_keys, *args, **kwargs)

    return kernel


def _varlen_kernel(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def kernel(dispatch_keys: Any, *args: Any) -> Any:
        return (_is_ours_to_take(*args) and _varlen(*args)) or theirs(dispatch_keys, *args)

    return kernel


def _is_ours_to_take(*args: Any) -> bool:
    return eager.are_ordinary(args) and hook.is_on() and not (may_have_tangents() or peers.is_backend_chosen())


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that is left to torch."""
    # `flash` takes more than SDPA does, and the rest must still raise.
    if query.ndim != 4 or key.ndim != 4 or not (enable_gqa or query.shape[1] == key.shape[1]):
        return None
    if attn_mask is not None and (is_causal or not _means_the_same(attn_mask, query.dtype)):
        return None
    args = query, key, value, attn_mask, dropout_p, is_causal
    # A checkpoint may run a call without gradients and again with them, and both must drop the same weights.
    is_training = dropout_p > 0 or (torch.is_grad_enabled() and eager.any_requires_grad(*args))
    if not _gains(peers.SDPA if attn_mask is None else peers.MASKED_SDPA, composite.read(*args, scale), is_training):
        return None
    if not _has_torchs_layout(query, attention.sdpa_backend(*args, scale=scale, enable_gqa=enable_gqa)):
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool and is_training:
        attn_mask = snapshot(attn_mask)  # SDPA keeps a copy, so the program may refill its own
    return flash(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)


def _means_the_same(mask: Tensor, dtype: torch.dtype) -> bool:
    """`flash` lets a float16 fill swallow the score."""
    return mask.dtype in (torch.bool, dtype) and mask.dtype != torch.float16 and mask.ndim >= 2


def _has_torchs_layout(query: Tensor, backend: int) -> bool:
    """Whether our output is laid out as that backend's, on which a later `view` may count."""
    is_inner = has_heads_inner(query)
    if 0 in query.stride() or (query.shape[0] > 1 and query.stride(0) < max(query.stride()[1:])):
        return False
    return {SDPBackend.EFFICIENT_ATTENTION.value: True, SDPBackend.MATH.value: False}.get(backend, is_inner) == is_inner


def _varlen(*args: Any) -> Any:
    named = dict(zip(eager.argument_names(attention.varlen_op), args, strict=False))
    if torch_varlen.why_not_ours(named):
        return None
    args = torch_varlen.arguments_in(named)
    is_training = eager.any_requires_grad(*args)  # also inside torch's own forward, which has gradients off
    is_heads_inner = args[0].stride(0) >= args[0].stride(1)
    if not (is_heads_inner and _gains(peers.VARLEN, torch_varlen.request_of(*args), is_training)):
        return None
    return torch_varlen.torch_varlen.function(*args)


def _gains(peer: Peer, request: Request, is_training: bool) -> bool:
    try:
        return _is_faster(None if settings.fuses_always() else peer.alone(is_training), request)
    except (TypeError, ValueError):  # torch says what is wrong in its own words
        return False


@Launchers
def _is_faster(peer: Peer | None, request: Request) -> bool:
    """Without a peer, it says only whether the call is valid."""
    if not (numbers := numbers_of(request)):
        return False
    problem = pose_problem(request.call(numbers), describe_device(request.query.device))
    return peer is None or not peers.why_peer_wins(peer, problem)
