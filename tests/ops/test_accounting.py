"""FLOP counts, and what selective checkpointing and a memory budget keep."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from compiled_attn import flash, flash_kvcache, flash_varlen
from compiled_attn.kernels.reference import attention as reference
from compiled_attn.ops.core import accounting
from tests.lowering.graphs import Fused
from tests.ops.ragged import starts

aten, ours = torch.ops.aten, torch.ops.compiled_attn


def flops(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_for_sdpa(device):
    shapes = (2, 4, 10, 16), (2, 4, 30, 16), (2, 4, 30, 8)
    q, k, v = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    forward, out = flops(lambda: flash(q, k[:, :2], v[:, :2], is_causal=True))
    assert forward == sdpa_flop_count(*shapes)
    assert flops(lambda: out.backward(out))[0] == sdpa_backward_flop_count(out.shape, *shapes)
    with torch.inference_mode():
        assert flops(lambda: flash(q, k, v))[0] == forward


def test_ragged_flops_follow_the_lengths():
    x, cu_seqlens = torch.randn(12, 2, 8, requires_grad=True), starts((3, 9), "cpu")
    forward, out = flops(lambda: flash_varlen(x, x, x, cu_seqlens, cu_seqlens))
    assert forward == 4 * 8 * 2 * (9 + 81) and flops(lambda: out.backward(out))[0] == 2.5 * forward
    cache = torch.randn(2, 2, 50, 8)
    assert flops(lambda: flash_kvcache(cache[:, :, :1], cache, cache, torch.tensor([7, 20])))[0] == 4 * 8 * 2 * 27


def forwards_in_a_step(function, *args):
    with mock.patch.object(reference, "forward", wraps=reference.forward) as forward:
        function(*args).sum().backward()
    return forward.call_count


def never_ours(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE if op.namespace == "compiled_attn" else CheckpointPolicy.PREFER_SAVE


@pytest.mark.parametrize("through_pass", [False, True])
@pytest.mark.parametrize(
    ("policy", "forwards"),
    [
        ([aten._scaled_dot_product_flash_attention.default], 1),
        ([aten._scaled_dot_product_cudnn_attention.default, aten.mm.default], 1),
        ([ours.flash.default], 1),
        ([aten.mm.default], 2),
        (never_ours, 2),
    ],
)
def test_a_policy_that_keeps_sdpa_keeps_ours(policy, forwards, through_pass):
    attend, x = F.scaled_dot_product_attention if through_pass else flash, torch.randn(1, 2, 20, 8, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def layer(x):
        return attend(x.sin(), x, x, is_causal=True).cos()

    def checkpointed(x):
        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)

    function = Fused(checkpointed) if through_pass else checkpointed
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (function, layer)))
    assert forwards_in_a_step(function, x) == forwards


def test_a_memory_budget_drops_cheaper_results_first():
    def layers(x, weight):
        for _ in range(2):
            x = flash(*[(x @ weight).tanh()] * 3)
        return x.sum()

    args = torch.randn(1, 2, 256, 8), torch.randn(8, 8, requires_grad=True)
    torch.compiler.reset()
    accounting.tell_partitioner()  # as the pass does; this backend has Inductor's partitioner without its compile time
    with torch._functorch.config.patch(activation_memory_budget=0.7):
        assert forwards_in_a_step(torch.compile(layers, backend="aot_eager_decomp_partition"), *args) == 2
