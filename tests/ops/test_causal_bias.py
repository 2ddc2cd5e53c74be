"""torch's `CausalBias` objects as `attn_mask`."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import compiled_attn
from tests.support import eager_attention, outputs_and_gradients

pytestmark = pytest.mark.usefixtures("default_settings")


def qkv(queries=30, keys=70):
    return [torch.randn(2, 2, length, 16, requires_grad=True) for length in (queries, keys, keys)]


@pytest.mark.parametrize("lengths", [(30, 70), (40, 40)])
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(
    "flash",
    [compiled_attn.flash, torch.ops.compiled_attn.flash, lambda *args: compiled_attn.flash_with_lse(*args)[0]],
    ids=["function", "op", "with_lse"],
)
def test_the_result_is_sdpas(flash, make, lengths):
    args, mask = qkv(*lengths), make(*lengths)
    got = outputs_and_gradients(lambda *args: flash(*args, mask), args, {})
    assert type(got["output 0"]) is torch.Tensor
    want = outputs_and_gradients(lambda *args: F.scaled_dot_product_attention(*args, mask), args, {})
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("attention", [compiled_attn.flash, F.scaled_dot_product_attention], ids=["flash", "sdpa"])
def test_compiled(attention):
    torch.compiler.reset()
    args, mask = qkv(), causal_lower_right(30, 70)
    got = torch.compile(lambda mask, *args: 2 * attention(*args, mask))(mask, *args)
    torch.testing.assert_close(got, 2 * eager_attention(*args, is_causal=True, align="bottom_right")[0])


def test_it_leaves_a_windows_alignment_alone():
    args, visible = qkv(), torch.ones(30, 70, dtype=torch.bool).tril(40)
    got = compiled_attn.flash(*args, causal_lower_right(30, 70), window_left=5)
    torch.testing.assert_close(got, eager_attention(*args, visible, window_left=5)[0])


def test_where_it_has_no_meaning_it_is_refused():
    (q, k, v), mask, starts = qkv(), causal_lower_right(30, 70), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=r"must be for lengths \(30, 70\)"):
        compiled_attn.flash(q, k, v, causal_lower_right(30, 60))
    with pytest.raises(ValueError, match="is_causal must be False"):
        compiled_attn.flash(q, k, v, mask, is_causal=True)
    with pytest.raises(TypeError, match="pass that as attn_mask"):
        compiled_attn.flash(q, k, v, bias=mask)
    with pytest.raises(TypeError, match="pass is_causal=True"):
        compiled_attn.flash_kvcache(q, k, v, None, attn_mask=mask)
    with pytest.raises(TypeError, match="pass is_causal=True"):
        compiled_attn.flash_varlen(q[0], q[0], q[0], starts, starts, attn_mask=mask)
