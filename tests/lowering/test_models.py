"""Real architectures, small and with random weights."""

import copy

import pytest
import torch
import transformers
from expecttest import assert_expected_inline

from compiled_attn.lowering.export.exported import lower
from compiled_attn.lowering.fuse import why_no_gain
from compiled_attn.ops import core
from tests.lowering.graphs import Fused
from tests.support import count_fused

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 100, "pad_token_id": 0}
MODELS = {
    "llama": {"intermediate_size": 64, "num_key_value_heads": 1},
    "gemma2": {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 20},
    "bloom": {},
    "gpt2": {},
    "bert": {"intermediate_size": 64},
    "modernbert": {"intermediate_size": 64, "local_attention": 20},
    "t5": {"d_ff": 64},
}


def build(name, length=50):
    config = transformers.AutoConfig.for_model(name, use_cache=False, **SIZES, **MODELS[name])
    maker = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    model = maker.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim == 2:  # with the usual small weights, attention is uniform and any mask error is faint
            torch.nn.init.normal_(weight, std=0.04 if name == "t5" else 0.1)
    positions = torch.arange(length)
    mask = torch.stack([positions >= 0, positions < length // 2, positions >= length // 3]).long()
    return model, {"input_ids": torch.randint(1, 100, mask.shape), "attention_mask": mask}


def step(function, model, inputs):
    """The output, and all gradients as one vector."""
    out = function(**inputs).last_hidden_state
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    grads = torch.autograd.grad(out, list(model.parameters()), direction, materialize_grads=True)
    return out.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()


def errors(got, want):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)])


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager(name):
    model, inputs = build(name)
    fused = Fused(model)
    assert errors(step(fused, model, inputs), step(model, model, inputs)).max() < 1e-5
    assert fused.is_fused
    assert len(fused.calls("tile_map")) == len(fused.variants.splitlines())


def test_masks_become_index_arithmetic():
    def variants(name):
        model, inputs = build(name)
        fused = Fused(model, backend="eager")
        fused(**inputs)
        return f"{name}\n{fused.variants}".replace(str(torch.finfo().min), "MIN")

    assert_expected_inline(
        "\n".join(map(variants, MODELS)),
        """\
llama
add(score, where(and(le(j, i), tensor0[batch, 0, 0, j]), 0.0, MIN))
gemma2
add(mul(tanh(score), 50.0), where(and(and(lt(sub(i, 20), j), le(j, i)), tensor0[batch, 0, 0, j]), 0.0, MIN))
add(mul(tanh(score), 50.0), where(and(le(j, i), tensor0[batch, 0, 0, j]), 0.0, MIN))
bloom
add(add(score, tensor0[batch, head, 0, j]), where(and(le(j, i), tensor1[batch, 0, 0, j]), 0.0, MIN))
gpt2
add(score, where(and(le(j, i), tensor0[batch, 0, 0, j]), 0.0, MIN))
bert
add(score, where(tensor0[batch, 0, 0, j], 0.0, MIN))
modernbert
add(score, where(tensor0[batch, 0, 0, j], 0.0, MIN))
add(score, where(and(le(abs(sub(i, j)), 10), tensor0[batch, 0, 0, j]), 0.0, MIN))
t5
add(add(score, tensor0[0, head, i, j]), where(tensor1[batch, 0, 0, j], 0.0, MIN))""",
    )


@pytest.mark.parametrize("name", ["gemma2", "bloom", "t5"])
def test_an_exported_model_fuses(name):
    model, inputs = build(name)
    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    fused = lower(program, why_no_gain, lambda *_: NotImplemented)
    assert len(fused.graph.find_nodes(op="call_function", target=core.attention_forward.op)) == 2
    others = {key: x[1:, :33] for key, x in inputs.items()}
    torch.testing.assert_close(fused.module()(**others).last_hidden_state, model(**others).last_hidden_state)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_the_gpu_through_inductor(name):
    exact, inputs = build(name, length=500)
    inputs = {key: x.cuda() for key, x in inputs.items()}
    model = copy.deepcopy(exact.bfloat16().float().cuda()).bfloat16()
    torch.compiler.reset()
    compiled, truth = torch.compile(model), step(exact, exact, inputs)
    assert (errors(step(compiled, model, inputs), truth) <= 2 * errors(step(model, model, inputs), truth)).all()
    assert count_fused(lambda: compiled(**inputs)) == 2
