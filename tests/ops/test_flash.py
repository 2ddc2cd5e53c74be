"""Every option of `flash`, on every kernel, against the oracle. Lengths span several tiles and end inside one."""

import pytest
import torch
import torch.nn.functional as F

import compiled_attn
from tests.support import NEG_INF, Backend, assert_flash_matches, assert_matches, eager_attention

L, S = 200, 333


def documents(queries, keys, size=90):
    return torch.arange(queries)[:, None] // size == torch.arange(keys) // size


def additive(keep, fill=NEG_INF):
    return torch.zeros(keep.shape).masked_fill(~keep, fill)


def padding(keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


OPTIONS = {
    "plain": lambda b: {},
    "causal": lambda b: {"is_causal": True},
    "causal bottom right": lambda b: {"is_causal": True, "align": "bottom_right"},
    "window": lambda b: {"window_left": 150, "window_right": 140, "align": "bottom_right"},
    "narrow window": lambda b: {"window_left": 3, "window_right": 0},
    "huge window": lambda b: {"window_left": 2**62, "window_right": 2**40},
    "chunks": lambda b: {"chunk_size": 144, "is_causal": True, "align": "bottom_right"},
    "softcap": lambda b: {"softcap": 1.5, "is_causal": True},
    "negative scale": lambda b: {"scale": -0.2, "is_causal": True},
    "zero scale": lambda b: {"scale": 0.0, "is_causal": True},
    "alibi": lambda b: {"alibi_slopes": b.put(torch.tensor([0.01, 0.1]), True, torch.float32), "align": "bottom_right"},
    "sinks": lambda b: {"sinks": b.put(torch.tensor([4.0, -1.0]), True), "window_left": 20, "is_causal": True},
    "lowest sinks": lambda b: {
        "sinks": b.put(torch.full((2,), torch.finfo(torch.float32).min), dtype=torch.float32),
        "attn_mask": b.put((torch.arange(L)[:, None] > 3) & (torch.arange(S) > 140 - torch.arange(L)[:, None] // 9)),
    },
    "boolean mask": lambda b: {"attn_mask": b.put(documents(L, S))},
    "random mask": lambda b: {"attn_mask": b.put(torch.rand(2, 2, L, S) > 0.5), "is_causal": True},
    "padding": lambda b: {"attn_mask": b.put(padding(S, 300, 0))},
    "additive mask": lambda b: {"attn_mask": b.put(additive(documents(L, S)), True)},
    "finite mask": lambda b: {"attn_mask": b.put(additive(padding(S, S, 70), torch.finfo(b.dtype).min))},
    "shared bias": lambda b: {"bias": b.randn(1, 2, L, S), "attn_mask": b.put(padding(S, 260, 100))},
    "full bias": lambda b: {"bias": b.randn(2, 2, L, S, dtype=torch.float32), "is_causal": True},
    "key bias": lambda b: {"bias": b.randn(2, 1, 1, S), "window_left": 50},
    "query bias": lambda b: {"bias": b.randn(L, 1)},
    "everything": lambda b: {
        "attn_mask": b.put(additive(padding(S, S, 290)) + torch.randn(2, 1, 1, S), True),
        "is_causal": True,
        "bias": b.randn(L, S),
        "softcap": 5.0,
        "alibi_slopes": b.put(torch.rand(2, 2) / 20),
        "sinks": b.randn(2),
        "window_left": 170,
        "chunk_size": 256,
        "align": "bottom_right",
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option(backend, name):
    assert_flash_matches(*backend.qkv(L, S, key_lead=(2, 1)), **OPTIONS[name](backend))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 130), (130, 1), (128, 128), (300, 70)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_lengths(backend, queries, keys, align):
    assert_flash_matches(*backend.qkv(queries, keys), is_causal=True, align=align)


@pytest.mark.parametrize(
    ("lead", "key_lead"),
    [
        ((), ()),
        ((3,), (3,)),
        ((2, 6), (2, 2)),
        ((2, 2), (1, 2)),
        ((1, 1), (2, 3)),
        ((2, 3, 2), (3, 1)),
        ((2, 1, 2, 2), (2, 2, 1, 1)),
    ],
)
def test_leading_dims(backend, lead, key_lead):
    assert_flash_matches(*backend.qkv(20, 35, lead, key_lead), attn_mask=backend.put(torch.rand(20, 35) > 0.3))


@pytest.mark.parametrize("shape", [(2, 2, 70, 1), (70, 1), (2, 1, 1)], ids=str)
def test_a_bias_that_a_row_shares(backend, shape):
    """It moves the weights only against a sink, and the log-sum-exp."""
    options = {"bias": backend.randn(*shape), "sinks": backend.randn(2, dtype=torch.float32), "is_causal": True}
    assert_flash_matches(*backend.qkv(70, 90, (2, 2)), **options)


@pytest.mark.parametrize("outer", [(2,), (2, 2)])
def test_pair_bias(backend, outer):
    inputs = backend.qkv(32, lead=(*outer, 3, 2))
    mask = backend.put(torch.rand(*outer, 3, 1, 1, 32) > 0.2)
    assert_flash_matches(*inputs, attn_mask=mask, bias=backend.randn(2, 1, 2, 32, 32))


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (13, 13), (80, 80), (128, 128), (192, 128), (256, 256)])
def test_head_dims(backend, dim, value_dim):
    inputs = backend.qkv(70, 150, lead=(1, 2), dim=dim, value_dim=value_dim)
    if backend.is_cuda_kernel and dim % 8:
        with pytest.raises(RuntimeError, match="needs head dims that are multiples of 8"):
            compiled_attn.flash(*inputs)
    else:
        assert_flash_matches(*inputs, is_causal=True, align="bottom_right")


@pytest.mark.parametrize(
    ("lead", "queries", "keys"), [((0, 2), 4, 4), ((2, 0), 4, 4), ((2, 2), 0, 4), ((2, 2), 4, 0), ((0, 2, 2, 2), 4, 4)]
)
def test_empty(backend, lead, queries, keys):
    mask = backend.put(torch.ones(queries, keys, dtype=torch.bool))
    assert_flash_matches(*backend.qkv(queries, keys, lead), attn_mask=mask, bias=backend.randn(queries, keys))


def test_packed_projection_keeps_its_layout(backend):
    def attend(function):
        return lambda packed: function(*packed.permute(2, 0, 3, 1, 4), is_causal=True)

    packed = backend.randn(2, 150, 3, 2, 64)
    assert_matches(attend(compiled_attn.flash_with_lse), attend(eager_attention), packed)
    assert attend(compiled_attn.flash)(packed).transpose(1, 2).is_contiguous()


def test_unaligned_inputs(backend):
    inputs = [x[..., 1:] for x in backend.qkv(70, dim=65)]
    if backend.is_cuda_kernel:
        with pytest.raises(RuntimeError, match="multiples of 16 bytes"):
            compiled_attn.flash(*inputs)
    else:
        assert_flash_matches(*inputs)


def test_float64():
    backend = Backend("reference", "cpu", torch.float64)
    assert_flash_matches(*backend.qkv(L, S), **OPTIONS["everything"](backend))


def test_gradcheck():
    backend = Backend("reference", "cpu", torch.float64)

    def attend(query, key, value, bias, sinks):
        torch.manual_seed(0)
        return compiled_attn.flash_with_lse(query, key, value, None, 0.3, True, bias=bias, sinks=sinks, softcap=2.0)

    assert torch.autograd.gradcheck(attend, (*backend.qkv(4, 5, (2,), (1,), 3), backend.randn(4, 5), backend.randn(2)))


def test_takes_the_place_of_sdpa():
    query, key, value = Backend("reference", "cpu", torch.float32).qkv(30, 40, (2, 4), (2, 2))
    args, options = (query, key, value, torch.rand(30, 40) > 0.5, 0.0, False), {"scale": 0.3, "enable_gqa": True}
    torch.testing.assert_close(
        torch.ops.compiled_attn.flash(*args, **options), F.scaled_dot_product_attention(*args, **options)
    )


@pytest.mark.gpu
def test_wide_float32_gradients_cancel_where_a_row_sees_one_key():
    with Backend.named("triton-cuda-float32").forced() as backend:
        assert_flash_matches(*backend.qkv(1024, lead=(2, 8), dim=256), is_causal=True, window_left=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hopper-cuda-float16", "hopper-cuda-bfloat16", "triton-cuda-bfloat16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("option", ["plain", "causal", "window", "documents", "scattered tiles", "softcap"])
def test_more_tiles_than_multiprocessors(name, dim, option):
    with Backend.named(name).forced() as backend:
        # Scattered, a head's tile has none, one or a few visits, and not as many as the others of its group.
        scattered = (torch.rand(8, 17, 18) < 0.1).repeat_interleave(128, 1).repeat_interleave(128, 2)
        masks = {"documents": documents(2100, 2300, 700), "scattered tiles": scattered[:, :2100, :2300]}
        options = {"attn_mask": backend.put(masks[option])} if option in masks else OPTIONS[option](backend)
        query, key, value = backend.qkv(2100, 2300, (3, 8), (3, 4), dim)
        growing = torch.linspace(0.5, 4, 2300, device="cuda")[:, None]  # so that rows' maxima keep rising
        assert_flash_matches(query, (key.detach() * growing).to(key.dtype).requires_grad_(), value, **options)
