"""Fusion under the modes and habits that people compile with."""

import pytest
import torch
import transformers
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

import compiled_attn
from tests.lowering.graphs import Fused, assert_as_eager, inputs
from tests.lowering.test_models import MODELS, SIZES
from tests.support import assert_as_accurate, outputs_and_gradients, widened


def layer(q, k, v, bias, keep):
    return (q @ k.mT / 4 + bias).masked_fill(~keep, -1e9).softmax(-1) @ v


def test_automatic_dynamic_shapes_compile_twice():
    fused = Fused(layer, dynamic=None)
    for length in (24, 40, 17, 130):
        assert_as_eager(fused, layer, lambda length=length: inputs(length))
    assert len(fused.graphs) == len(fused.calls("attention_forward")) == 2


def test_sites_on_both_sides_of_a_graph_break():
    def model(q, *rest):
        hidden = layer(q, *rest)
        torch._dynamo.graph_break()
        return layer(hidden, *rest)

    fused = Fused(model)
    assert_as_eager(fused, model)
    assert len(fused.graphs) == len(fused.calls("attention_forward")) == 2


@pytest.mark.usefixtures("default_settings")
@pytest.mark.parametrize("attention", ["written out", "flash"])
def test_training_through_scan(attention):
    def step(q, k, v):
        return compiled_attn.flash(q, k, v, scale=0.25) if attention == "flash" else (q @ k.mT / 4).softmax(-1) @ v

    def scanned(q, k, v, *_):
        return scan(lambda carry, x: (step(carry, x, v).contiguous(), carry.sum()), q, torch.stack([k, v]))[0]

    torch.compiler.reset()
    assert_as_eager(torch.compile(scanned), lambda q, k, v, *_: step(step(q, k, v), v, v))


def llama(device, attention="eager"):
    config = transformers.AutoConfig.for_model("llama", **SIZES, **MODELS["llama"], initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).eval()
    mask = (torch.arange(40, device=device) >= torch.tensor([[0], [13]], device=device)).long()
    return model, {"input_ids": torch.randint(3, 100, mask.shape, device=device), "attention_mask": mask}


def test_layers_compiled_one_by_one_share_a_graph():
    model, batch = llama("cpu")
    want, fused = model(**batch, use_cache=False).logits, Fused(lambda: None)
    for block in model.model.layers:
        block.compile(backend=fused.compile_graph, fullgraph=True)
    torch.testing.assert_close(model(**batch, use_cache=False).logits, want)
    assert fused.is_fused
    assert len(fused.graphs) == 1


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generation_with_a_static_cache(device, attention):
    model, batch = llama(device, attention)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static", "disable_compile": True}
    want = model.generate(**batch, **options)
    fused = model.forward = Fused(model.forward, backend="inductor" if device == "cuda" else "aot_eager")
    assert torch.equal(model.generate(**batch, **options), want)
    assert [report.fused for report in fused.reports[:2]] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_with_cuda_graphs(mode):
    """Each replay gets another mask, which a tile map that was recorded once would miss."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(layer, mode=mode, fullgraph=True)
    for shown in (300, 20, 170, 260, 2):
        shapes = [(2, 4, 300, 64)] * 3 + [(4, 300, 300)]
        args = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes]
        args.append(torch.arange(300, device="cuda") < shown)
        exact, eager = (outputs_and_gradients(layer, given, {}) for given in ([*map(widened, args)], args))
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_accurate(outputs_and_gradients(compiled, args, {}), eager, exact, torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled(*args).sum().item()
    assert any(event.name.endswith("attention_forward") for event in profile.events())
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_checkpointed_dropout_under_autocast(mode):
    """With the identity for values, the output is the dropped weights, which the values' gradient must match."""

    def dropped(q, v):
        return torch.nn.functional.dropout((q @ q.mT / 64).softmax(-1), 0.5) @ v

    torch.compiler.reset()
    compiled = torch.compile(lambda *args: checkpoint(dropped, *args, use_reentrant=False), mode=mode)
    q, v = torch.randn(2, 64, 64, device="cuda"), torch.eye(64, device="cuda").repeat(2, 1, 1).requires_grad_()
    masks = set()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            weights = compiled(q, v)
        (grad,) = torch.autograd.grad(weights, v, v.detach().bfloat16())
        torch.testing.assert_close(grad.mT, weights.float(), rtol=0.02, atol=0)
        masks.add(str(weights[0, 0].bool().tolist()))
    assert len(masks) == 4
