"""Format 1's ops for packed sequences. test_export.py loads whole programs that hold them."""

import torch

from compiled_attn import flash_varlen
from compiled_attn.variant.options import Broadcast, Present, variant_for


def test_a_masked_call_and_its_backward():
    query, key, value = (torch.randn(50, 2, 8, requires_grad=True) for _ in range(3))
    starts, mask = torch.tensor([0, 20, 50], dtype=torch.int32), torch.rand(30, 30) > 0.3
    expected = flash_varlen(query, key, value, starts, starts, attn_mask=mask)

    variant = variant_for(Present(Broadcast(torch.bool, (True, True)), None, None, *[False] * 5)).text
    inputs = [x.detach().transpose(0, 1)[None] for x in (query, key, value)]
    tensors = *inputs, None, None, None, starts, starts, *[None] * 10, mask, None, None, None
    args = *tensors, [0, 0, 0, 0], [], 30, 30, 8**-0.5, 0.0, True, False, 0, 0, False, variant
    results = torch.ops.compiled_attn.ragged_forward(*args)
    grads = torch.ops.compiled_attn.ragged_backward(results[0], None, *results, 0, *args)
    torch.testing.assert_close(
        [x[0].transpose(0, 1) for x in (results[0], *grads[:3])],
        [expected, *torch.autograd.grad(expected, (query, key, value), expected)],
    )
    assert len(grads) == 8
