"""What stands in for `flash_attn.layers.rotary`."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from compiled_attn.flash_attn import rotary
from tests.interfaces import test_flash_attn
from tests.ops.ragged import starts
from tests.support import Backend, assert_matches

backend = test_flash_attn.backend


def tables(like, pairs=6):
    angles = torch.rand(40, pairs, device=like.device) * 6
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def turned(x, cos, sin, rows, interleaved=False):
    """Column by column. `rows` has each token's position."""
    columns, pairs = list(x.unbind(-1)), cos.shape[-1]
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        c, s = cos[rows, pair, None].to(x), sin[rows, pair, None].to(x)
        columns[a], columns[b] = x[..., a] * c - x[..., b] * s, x[..., a] * s + x[..., b] * c
    return torch.stack(columns, -1)


def whole_graph(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("how", ["one offset", "offsets", "packed"])
def test_positions(backend, how, interleaved):
    x, offsets = backend.randn(2, 9, 3, 16), torch.tensor([7, 2], device=backend.device)
    options, rows = {"seqlen_offsets": offsets}, offsets[:, None] + torch.arange(9, device=x.device)
    if how == "one offset":
        options, rows = {"seqlen_offsets": 7}, rows[0]
    if how == "packed":
        x, rows = backend.randn(8, 3, 16), torch.cat([rows[0, :3], rows[1, :5]])
        options |= {"cu_seqlens": starts([3, 5], x.device), "max_seqlen": 5}
    cos, sin = tables(x, 8 if how == "offsets" else 6)
    expected = functools.partial(turned, cos=cos, sin=sin, rows=rows, interleaved=interleaved)

    def ours(x):
        return rotary.apply_rotary_emb(x, cos, sin, interleaved, **options)

    for function in (ours, whole_graph(ours)):
        assert_matches(function, expected, x)
    assert_matches(
        lambda x: rotary.apply_rotary_emb_torch(x, cos[rows].to(x), sin[rows].to(x), interleaved), expected, x
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_kernel_in_the_interpreter(interleaved):
    from compiled_attn.flash_attn import rotary_kernel

    with Backend.named("triton-cpu-float32").forced():
        x, rows = torch.randn(2, 30, 3, 3, 16)[:, :, 1], torch.randint(40, (2, 30))
        cos, sin = tables(x)
        for tokens, places in ((x, rows), (x, rows[0]), (x[1], rows[1])):
            expected = turned(tokens, cos, sin, places, interleaved)
            rotary_kernel.turn(tokens, tokens, cos[places], sin[places], interleaved)
            assert_close(tokens, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("layout", ["qkv", "side by side", "q and kv", "unbound"])
def test_the_layer_rotates_in_place(backend, layout, is_compiled):
    layer = rotary.RotaryEmbedding(12, base=50, device=backend.device).to(backend.dtype)
    rows = torch.arange(4, 13, device=backend.device)
    angles = torch.arange(13.0)[:, None].double() / 50 ** (torch.arange(6) / 6)
    cos, sin = (x.to(backend.device, backend.dtype) for x in (angles.cos(), angles.sin()))

    def ours(x):
        x = x * 1
        if layout == "qkv":
            return layer(x, seqlen_offset=4)
        if layout == "side by side":
            return layer(x.flatten(2, 3), seqlen_offset=4, num_heads_q=2).unflatten(2, (3, 2))
        if layout == "q and kv":
            q, kv = layer(x[:, :, 0], x[:, :, 1:], seqlen_offset=4)
            return torch.cat([q[:, :, None], kv], 2)
        *qk, v = x.unbind(2)
        return torch.stack([*(rotary.apply_rotary_emb(y, cos, sin, False, True, 4) for y in qk), v], 2)

    def expected(x):
        return torch.stack([*(turned(y, cos, sin, rows) for y in x.unbind(2)[:2]), x[:, :, 2]], 2)

    x = backend.randn(2, 9, 3, 2, 16)
    assert_matches(whole_graph(ours) if is_compiled else ours, expected, x)
    with torch.inference_mode():
        (whole_graph(layer.forward) if is_compiled else layer)(written := x.detach().clone(), seqlen_offset=4)
    assert_close(written, ours(x))


@pytest.mark.parametrize("inplace", [False, True])
def test_transforms_and_export_see_the_rotation(inplace):
    x, other = torch.randn(2, 1, 5, 2, 16)
    cos, sin = tables(x)
    expected = functools.partial(turned, cos=cos, sin=sin, rows=torch.arange(5))

    class Layer(torch.nn.Module):
        def forward(self, x):
            out = rotary.apply_rotary_emb(x := x * 1, cos, sin, inplace=inplace)
            return x if inplace else out

    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(Layer()(forward_ad.make_dual(x, other))).tangent, expected(other))
    assert_close(torch.func.jvp(Layer(), (x,), (other,)), (expected(x), expected(other)))
    assert_close(*(torch.func.vjp(function, x)[1](other) for function in (Layer(), expected)))
    assert_close(torch.vmap(Layer())(torch.stack([x, other]))[1], expected(other))
    assert_close(torch.export.export(Layer(), (x,)).module()(other), expected(other))


def test_xpos_decays_with_distance():
    x, layer = torch.ones(1, 9, 3, 1, 2), rotary.RotaryEmbedding(2, scale_base=4)
    q, k, _ = layer(x)[0, :, :, 0].unbind(1)
    distance = torch.arange(9.0)[:, None] - torch.arange(9)
    assert_close(q @ k.T, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: rotary.apply_rotary_emb(x, y, y, seqlen_offsets=2), "have 5 positions, but 4 tokens start at 2"),
        (lambda x, y: rotary.apply_rotary_emb(x[..., :4], y, y), "at most 2"),
        (lambda x, y: rotary.apply_rotary_emb(x[0], y, y), "x must have shape"),
        (lambda x, y: rotary.apply_rotary_emb_qkv_(x, y, y), "num_heads_q=None"),
        (lambda x, y: rotary.RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([0])), "needs max_seqlen"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 4, 3, 8), torch.ones(5, 4))
