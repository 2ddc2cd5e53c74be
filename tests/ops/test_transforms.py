"""`torch.vmap`, forward mode and double backward, beside the same transforms of the oracle."""

import functools
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import compiled_attn
from compiled_attn import flash, flash_with_lse
from compiled_attn.kernels.reference import blocks
from tests.ops.ragged import eager_varlen, starts
from tests.support import Backend, assert_as_accurate, assert_matches, eager_attention, widened

pytestmark = pytest.mark.interpreted_once

EXACT = Backend("reference", "cpu", torch.float64)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 1)
    monkeypatch.setattr(blocks, "_ACCELERATOR_BLOCK", 1)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.largest, self.made = [], 0, weakref.WeakKeyDictionary()

    def still_held(self):
        gc.collect()
        return sum(self.made.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ours += [func._opname] * (func.namespace == "compiled_attn")
        results = func(*args, **(kwargs or {}))
        for x in tree_leaves(results):
            if torch.is_tensor(x) and not x._is_zerotensor():
                self.largest, self.made[x.untyped_storage()] = max(self.largest, x.numel()), x.numel()
        return results


def assert_transforms_alike(transform, *args, ours=flash_with_lse, oracle=eager_attention):
    """`transform` takes the attention, and then `args`."""
    results = transform(ours, *args), transform(oracle, *args), transform(oracle, *tree_map(widened, args))
    leaves = ({index: x.detach() for index, x in enumerate(tree_leaves(each))} for each in results)
    assert_as_accurate(*leaves, tree_leaves(args)[0].dtype)


def inputs(backend, *samples, queries=40, keys=50, dim=16):
    shapes = {"query": (2, 4, queries, dim), "key": (2, 2, keys, dim), "value": (2, 2, keys, dim)}
    shapes |= {"bias": (4, 1, keys), "alibi_slopes": (4,), "sinks": (4,)}
    drawn = {name: backend.randn(*samples, *shape, grad=False) for name, shape in shapes.items()}
    return drawn | {"alibi_slopes": drawn["alibi_slopes"].abs() / 16}


def attended(attend, tensors, mask=None):
    return attend(**tensors, attn_mask=mask, is_causal=True, softcap=8.0, align="bottom_right")


def loss(attend, tensors, mask=None):
    out, lse = attended(attend, tensors, mask)
    return out.sin().sum() + lse.cos().sum()


def mask_for(backend, *samples):
    return backend.put(torch.rand(*samples, 2, 1, 1, 50) > 0.3)


@pytest.mark.parametrize(
    "batched", [("query", "key", "value", "mask"), ("query",), ("bias", "value"), ("mask",)], ids=str
)
def test_per_sample_gradients_take_one_launch_each_way(backend, batched):
    tensors = inputs(backend) | {name: x for name, x in inputs(backend, 3).items() if name in batched}
    dims = {name: 0 if name in batched else None for name in tensors}, 0 if "mask" in batched else None
    mask = mask_for(backend, *[3] * ("mask" in batched))

    def per_sample(attend, *args):
        return vmap(grad(functools.partial(loss, attend)), dims)(*args)

    with Calls() as calls:
        assert_transforms_alike(per_sample, tensors, mask)
    assert calls.ours == ["tile_map", "attention_forward", "attention_backward"]


def test_vmap_of_every_tensor_twice_and_along_other_dims():
    def twice(attend, tensors, mask):
        return vmap(vmap(grad(functools.partial(loss, attend)), -1), (0, None))(tensors, mask)

    tensors = tree_map(lambda x: x.movedim(1, -1), inputs(EXACT, 2, 3))
    assert_transforms_alike(twice, tensors, mask_for(EXACT, 3).movedim(0, -1))
    del tensors["sinks"]
    assert_transforms_alike(twice, tensors, mask_for(EXACT, 3).movedim(0, -1))


def test_autograd_around_vmap():
    def outside(attend, tensors, bias):
        leaves = [x.detach().requires_grad_() for x in (tensors["query"], bias)]
        losses = vmap(lambda q, k, v: loss(attend, {"query": q, "key": k, "value": v, "bias": leaves[1]}))
        return torch.autograd.grad(losses(leaves[0], tensors["key"], tensors["value"]).sum(), leaves)

    assert_transforms_alike(outside, inputs(EXACT, 3), EXACT.randn(40, 50, grad=False))


def test_dropout_follows_vmaps_randomness():
    x = torch.randn(2, 9, 8).expand(3, -1, -1, -1)
    drop = functools.partial(vmap, lambda x: flash(x, x, x, dropout_p=0.5))
    same, different = (drop(randomness=mode)(x) for mode in ("same", "different"))
    assert torch.equal(same[0], same[1]) and not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        drop()(x)


def pushed(attend, tensors, tangents, mask):
    return jvp(lambda x: attended(attend, x, mask), (tensors,), (tangents,))


def with_duals(attend, tensors, tangents, mask):
    with forward_ad.dual_level():
        duals = tree_map(forward_ad.make_dual, tensors, tangents)
        return [tuple(forward_ad.unpack_dual(x)) for x in attended(attend, duals, mask)]


def penalty(attend, tensors, weights, mask):
    """A double backward in ordinary autograd."""
    leaves = tree_map(lambda x: x.detach().requires_grad_(), tensors)
    gradients = torch.autograd.grad(loss(attend, leaves, mask), tree_leaves(leaves), create_graph=True)
    return torch.autograd.grad(gradients, tree_leaves(leaves), tree_leaves(weights))


def forward_over_backward(attend, tensors, tangents, mask):
    return jvp(grad(lambda x: loss(attend, x, mask)), (tensors,), (tangents,))


def backward_over_forward(attend, tensors, tangents, mask):
    return grad(lambda x: pushed(attend, x, tangents, mask)[1][0].square().sum())(tensors)


def forward_twice(attend, tensors, tangents, mask):
    return jvp(lambda x: pushed(attend, x, tangents, mask), (tensors,), (tangents,))


def backward_thrice(attend, tensors, weights, mask):
    def along(function):
        return lambda x: sum(
            (g * w).sum() for g, w in zip(*map(tree_leaves, (grad(function)(x), weights)), strict=True)
        )

    return grad(along(along(lambda x: loss(attend, x, mask))))(tensors)


@pytest.mark.parametrize("transform", [pushed, penalty])
def test_other_derivatives_on_every_kernel(backend, transform):
    assert_transforms_alike(transform, inputs(backend), inputs(backend), mask_for(backend))


@pytest.mark.parametrize("varying", ["query", "key", "value", "attn_mask", "sinks"])
def test_one_tangent_alone_with_dropout_and_clear_tiles(backend, varying):
    tensors = dict(zip(("query", "key", "value"), backend.qkv(70, 200, (1, 2), (1, 1), 16), strict=True))
    mask = torch.zeros(70, 200).masked_fill(torch.arange(200) > 150, -torch.inf)
    tensors |= {"attn_mask": backend.put(mask), "sinks": backend.randn(2)}
    ones = backend.put(torch.ones(1, 2, 200, 8))
    torch.manual_seed(0)
    kept = flash(ones[:, :, :70], ones, backend.put(torch.eye(200))[None], dropout_p=0.25) != 0

    def ours(tangent, **tensors):
        torch.manual_seed(0)
        return push(functools.partial(flash_with_lse, dropout_p=0.25), tangent, tensors)

    def oracle(tangent, **tensors):
        return push(functools.partial(eager_attention, dropout_scale=kept.to(tangent) / 0.75), tangent, tensors)

    def push(attend, tangent, tensors):
        return jvp(lambda x: attend(**tensors | {varying: x}, softcap=9.0), (tensors[varying],), (tangent,))[1]

    tensors = {name: x.detach() for name, x in tensors.items()}
    assert_matches(ours, oracle, torch.randn_like(tensors[varying]), **tensors)


@pytest.mark.parametrize(
    "transform", [with_duals, forward_over_backward, backward_over_forward, forward_twice, backward_thrice]
)
def test_derivatives_compose(transform):
    assert_transforms_alike(transform, inputs(EXACT), inputs(EXACT), mask_for(EXACT))


@pytest.mark.parametrize("transform", [jacfwd, jacrev, hessian])
def test_jacobians(transform):
    def of_one_head(attend, q, k):
        return transform(lambda q: attend(q, k, k, is_causal=True)[0])(q)

    assert_transforms_alike(of_one_head, *EXACT.randn(2, 3, 2, grad=False))


@pytest.mark.parametrize("transform", [with_duals, forward_over_backward])
def test_compiled(transform):
    def compiled(attend, *args):
        is_ours = attend is flash_with_lse
        return (torch.compile(transform, backend="aot_eager", fullgraph=True) if is_ours else transform)(attend, *args)

    torch.compiler.reset()
    assert_transforms_alike(compiled, *(inputs(EXACT, queries=8) for _ in range(2)), mask_for(EXACT))


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.4}, {"is_causal": True, "align": "bottom_right"}, {"attn_mask": torch.arange(35)[:, None] > 9}],
    ids=lambda options: next(iter(options)),
)
def test_dropout_and_rows_without_keys_by_finite_differences(options):
    def attend(*args):
        torch.manual_seed(0)
        return flash(*args, **options)

    args = EXACT.qkv(35, 2, lead=(1,), dim=2)
    assert torch.autograd.gradcheck(attend, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, args, check_fwd_over_rev=True, fast_mode=True)


def test_a_float16_fill_passes_the_tangent():
    q, k, v, t = Backend("", "cpu", torch.float16).randn(4, 2, 6, 8, grad=False)
    fill = torch.full((6, 6), torch.finfo(torch.float16).min).half()
    got, eager = (jvp(lambda q, f=f: f(q / 9, k, v, fill)[0], (q,), (t,))[1] for f in (flash_with_lse, eager_attention))
    torch.testing.assert_close(got, eager, atol=1e-3, rtol=0)
    assert eager.abs().max() > 0.02


def test_forward_mode_takes_linear_memory_even_beside_autograd():
    q, k, v = EXACT.qkv(512, lead=(1,), dim=8)
    with Calls() as calls:
        results = jvp(flash, (q, k, v), (v, q, k))
    assert all(x.requires_grad for x in results)
    assert calls.largest <= 32 * 512 and calls.still_held() < 512 * 512 // 4


@pytest.mark.parametrize("transform", [pushed, penalty, forward_over_backward])
def test_packed_sequences(transform):
    def packed(function):
        def attend(query, key, value, **options):
            out, lse = function(query, key, value, starts((33, 0, 7), "cpu"), starts((20, 5, 25), "cpu"), **options)
            return out, lse.clamp(min=-99)

        return lambda attn_mask, **tensors: attend(**tensors)

    def draw():
        tensors = inputs(EXACT)
        return {name: x[0].transpose(0, 1) if x.ndim == 4 else x for name, x in tensors.items() if name != "bias"}

    ours = packed(functools.partial(compiled_attn.flash_varlen, return_lse=True))
    assert_transforms_alike(transform, draw(), draw(), None, ours=ours, oracle=packed(eager_varlen))


def test_vmap_of_packed_sequences():
    def attend(x):
        return compiled_attn.flash_varlen(x, x, x, *[starts((3, 6), "cpu")] * 2).sin().sum()

    x = torch.randn(3, 9, 2, 8)
    torch.testing.assert_close(vmap(grad(attend))(x), torch.stack([grad(attend)(each) for each in x]))


def test_merge():
    def oracle(outs, lses):
        return (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)

    def second(merge, outs, lses):
        return vmap(hessian(lambda *args: sum(x.sin().sum() for x in merge(*args)), (0, 1)), 2)(outs, lses)

    args = EXACT.randn(3, 1, 2, 2, grad=False), EXACT.randn(3, 1, 2, grad=False)
    assert_transforms_alike(second, *args, ours=compiled_attn.merge, oracle=oracle)


def test_a_cache_refuses_forward_mode():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="flash_kvcache has no forward-mode derivative"):
        jvp(lambda q: compiled_attn.flash_kvcache(q, x, x, None), (x,), (x,))


@pytest.mark.parametrize("after_forward_mode", [False, True])
def test_batched_gradients(after_forward_mode, monkeypatch):
    """A vectorised `jacobian` passes `is_grads_batched`. The second results are derivatives of the first."""
    monkeypatch.setattr("compiled_attn.ops.transforms._has_seen_forward_mode", after_forward_mode)
    inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2, 3), (2, 2)))

    def derivatives(vectorize):
        first = torch.autograd.functional.jacobian(
            lambda x, bias: flash(x, x, x, bias=bias), inputs, create_graph=True, vectorize=vectorize
        )
        return first, torch.autograd.grad(sum(x.square().sum() for x in (*first, *inputs)), inputs)

    torch.testing.assert_close(derivatives(True), derivatives(False))
