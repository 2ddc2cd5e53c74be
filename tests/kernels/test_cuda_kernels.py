"""What the CUDA back ends have alike: tiles for each head dim, several passes, and their schedule."""

import pytest
import torch

from compiled_attn import flash, flash_with_lse, use_kernel
from tests.support import NEG_INF, Backend, assert_flash_matches, outputs_and_gradients

pytestmark = pytest.mark.gpu

L, S = 300, 400
# With this many heads, Hopper's forward takes its highest tiles.
LEAD, KEY_LEAD = (4, 33), (4, 11)


@pytest.fixture(params=["hopper-cuda-bfloat16", "ampere-cuda-bfloat16", "ampere-cuda-bfloat16-small"])
def backend(request):
    with Backend.named(request.param).forced() as chosen:
        yield chosen


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(dim, dim) for dim in (8, 32, 40, 72, 96, 112, 136, 160, 192, 224, 248)]
    + [(192, 128), (64, 128), (128, 24), (16, 256), (256, 64)],
)
def test_head_dims(backend, dim, value_dim):
    inputs = backend.qkv(L, S, LEAD, KEY_LEAD, dim, value_dim)
    assert_flash_matches(*inputs, is_causal=True, align="bottom_right")


def blocky(*shape):
    """A mask with hidden, clear and mixed tiles."""
    keep = torch.rand(shape) > 0.3
    keep[..., :128], keep[..., 128:256] = True, False
    return keep


OPERANDS = {
    "bias": lambda b: {"bias": b.randn(LEAD[1], L, S)},
    "float32 bias": lambda b: {"bias": b.randn(L, S, dtype=torch.float32), "is_causal": True},
    "float64 bias": lambda b: {"bias": b.randn(L, S, dtype=torch.float64, grad=False)},
    "transposed bias": lambda b: {"bias": b.randn(S, L, LEAD[1]).permute(2, 1, 0)},
    "unaligned bias": lambda b: {"bias": b.randn(L, S + 1)[:, 1:]},
    "overlapping bias": lambda b: {"bias": b.randn(L + S - 1).unfold(0, S, 1)},
    "key bias": lambda b: {"bias": b.randn(*LEAD, 1, S, dtype=torch.float32)},
    "mask": lambda b: {"attn_mask": b.put(blocky(LEAD[0], 1, L, S))},
    "expanded mask": lambda b: {"attn_mask": b.put(blocky(LEAD[0], 1, 1, S)).expand(-1, -1, L, -1)},
    "bias and key mask": lambda b: {"bias": b.randn(LEAD[1], L, S), "attn_mask": b.put(blocky(LEAD[0], 1, 1, S))},
    "bias and additive mask": lambda b: {
        "bias": b.randn(L, S),
        "attn_mask": b.put(torch.zeros(L, S).masked_fill(~blocky(L, S), NEG_INF)),
        "softcap": 3.0,
    },
}


@pytest.mark.parametrize("name", OPERANDS)
def test_masks_and_biases(backend, either_mode, name):
    assert_flash_matches(*backend.qkv(L, S, LEAD, KEY_LEAD), **OPERANDS[name](backend))


@pytest.mark.parametrize(
    "name", [f"{kernel}-cuda-{dtype}" for kernel in ("hopper", "ampere") for dtype in ("float16", "bfloat16")]
)
@pytest.mark.parametrize(
    "levels",
    [(0, 5, 9, 12, 20), (0, 0, 100, 0, 300), (300, 0, -300, 0, 0), (NEG_INF, NEG_INF, -200, -190, -300)],
    ids=str,
)
def test_weights_are_taken_again_when_the_maximum_is_far_out_of_date(name, levels):
    with Backend.named(name).forced() as backend:
        bias = backend.put(torch.tensor(levels).float().repeat_interleave(128), dtype=torch.float32)
        assert_flash_matches(*backend.qkv(L, len(bias)), bias=bias)


@pytest.mark.parametrize(("heads", "length"), [(2, 300), (12, 2100), (48, 1100)])
def test_blocks_share_out_the_query_heads_of_one_key_head(backend, heads, length):
    assert_flash_matches(*backend.qkv(length, lead=(1, heads), key_lead=(1, 1)), is_causal=True)


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_block_takes_short_and_long_items_in_a_row(backend, either_mode, is_padded):
    keep = backend.put(torch.arange(900) < torch.tensor([900, 1, 600, 130]).view(4, 1, 1, 1)) if is_padded else None
    assert_flash_matches(*backend.qkv(900, lead=(4, 16), key_lead=(4, 8)), attn_mask=keep, is_causal=True)


@pytest.mark.parametrize("dim", [64, 256])
def test_every_pass_draws_the_same_dropout_mask_as_triton(backend, either_mode, dim):
    inputs, results = backend.qkv(L, S, dim=dim), []
    for kernel in (backend.kernel, "triton"):
        torch.manual_seed(0)
        with use_kernel(kernel):
            results.append(outputs_and_gradients(flash_with_lse, inputs, {"dropout_p": 0.5, "is_causal": True}))
    for name, want in results[1].items():
        assert (results[0][name].float() - want).norm() < 0.01 * want.float().norm(), name


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_no_copy_overtakes_the_reads_of_its_slot(backend, dim):
    """A race would show as a rare result with other bits. The queries' gradient is summed in any order."""
    (query, *inputs), options = backend.qkv(L, S, LEAD, KEY_LEAD, dim), OPERANDS["bias and key mask"](backend)
    options["bias"] = options["bias"].detach()

    def results():
        out = flash(query, *inputs, **options)
        return out, *torch.autograd.grad(out, inputs, query)

    first = results()
    assert sum(not all(map(torch.equal, results(), first)) for _ in range(2000)) == 0
