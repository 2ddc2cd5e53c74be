"""A lowered program serves all the sizes that were exported, though its runtime checks no guard."""

import pytest
import torch
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx

import compiled_attn
from compiled_attn.kernels.reference import whole
from compiled_attn.lowering.export import additive
from compiled_attn.lowering.export.exported import in_plain_ops, lower
from compiled_attn.lowering.fuse import why_no_gain


def export(function, *args, dims):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    sizes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in dims)
    return torch.export.export(Model(), args, dynamic_shapes=(sizes,))


def guards_broken_by(length, program):
    guards = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env.guards
    return [guard.expr for guard in guards if not guard.expr.subs(dict.fromkeys(guard.expr.free_symbols, length))]


def on_every_other_key(x):
    """With an even length, these keys' and this bias's strides let dims be merged without a copy."""
    return compiled_attn.flash(x, x[:, :, ::2], x[:, :, ::2], (x @ x.mT)[..., ::2])


@pytest.mark.parametrize("lower_forward", [in_plain_ops, additive.lower_forward])
def test_the_examples_strides_are_not_relied_on(lower_forward):
    program = export(on_every_other_key, torch.randn(2, 2, 10, 16), dims=[[2]])
    lowered, x = lower(program, why_no_gain, lower_forward), torch.randn(2, 2, 7, 16)
    assert not guards_broken_by(7, lowered)
    torch.testing.assert_close(lowered.module()(x), on_every_other_key(x))


def test_inductor_finds_no_such_strides_either():
    lowered = lower(export(on_every_other_key, torch.randn(2, 2, 10, 16), dims=[[2]]), why_no_gain, in_plain_ops)
    x = next(iter(lowered.graph.nodes)).meta["val"]
    with torch._inductor.config.patch(force_disable_caches=True), tracing(TracingContext(x.fake_mode)):
        compile_fx(lowered.graph_module, [x])
    assert not guards_broken_by(7, lowered)


@pytest.mark.parametrize(
    ("ask", "message"),
    [(int, "lowering fixed these dynamic sizes"), (lambda length: bool(length % 2 == 0), "lowering relied on Eq")],
    ids=["fixed", "even"],
)
def test_a_lowering_that_relies_on_the_example_is_refused_each_time(ask, message):
    def lower_forward(problem, call):
        ask(call.query.shape[2])
        return whole.forward(problem, call)

    program = export(lambda x: compiled_attn.flash(x, x, x), torch.randn(2, 2, 10, 16), dims=[[2]])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            lower(program, why_no_gain, lower_forward)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: compiled_attn.flash(x, x, x, scale=1 / x.shape[2]),
        lambda x: compiled_attn.flash(x, x, x, softcap=2.0 * x.shape[2]),
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=x.shape[2] ** -0.5),
    ],
    ids=["scale", "softcap", "sdpa"],
)
def test_a_float_that_export_fixed_is_refused(attend, tmp_path):
    program = export(attend, torch.randn(2, 2, 10, 16), dims=[[2]])
    torch.export.save(program, tmp_path / "model.pt2")
    for each in (program, torch.export.load(tmp_path / "model.pt2")):
        with pytest.raises(ValueError, match="scale and softcap cannot depend on a dynamic size"):
            lower(each, why_no_gain, in_plain_ops)


def test_the_query_takes_a_dynamic_scale():
    program = export(lambda x: compiled_attn.flash(x / x.shape[1], x, x, scale=1.0), torch.ones(2, 10, 16), dims=[[1]])
    lowered, x = lower(program, why_no_gain, in_plain_ops), torch.randn(2, 7, 16)
    torch.testing.assert_close(lowered.module()(x), compiled_attn.flash(x, x, x, scale=1 / 7))


def test_caches_that_are_unpacked_from_one_tensor_stay_dynamic():
    def step(x, caches, lengths):
        keys, values = (cache.transpose(1, 2) for cache in caches)
        return compiled_attn.flash_kvcache(x, keys, values, lengths, key=x, value=-x)

    def example(room):
        return torch.randn(2, 2, 3, 8), torch.randn(2, 2, room, 2, 8), torch.tensor([1, 4], dtype=torch.int32)

    lowered = lower(export(step, *example(10), dims=[[], [2], []]), why_no_gain, in_plain_ops)
    args = example(17)
    copies = [x.clone() for x in args]
    torch.testing.assert_close((lowered.module()(*args), args[1]), (step(*copies), copies[1]))
