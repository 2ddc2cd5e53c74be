"""`attn_implementation="compiled_attn"`, beside the same model's eager attention."""

import copy

import pytest
import torch
import transformers
from test_models import errors
from torch.testing import assert_close
from transformers import masking_utils

import compiled_attn.transformers
from compiled_attn.transformers import mask as masks

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 100, "pad_token_id": 0}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt_oss": DECODER | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": DECODER | {"attention_chunk_size": 8, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 10},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build(name, device="cpu", maker=transformers.AutoModel):
    """Ours, and eager."""
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    eager = maker.from_config(config, attn_implementation="eager")
    for weight in eager.parameters():
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.2)
    ours = maker.from_config(copy.deepcopy(config), attn_implementation="compiled_attn")
    ours.load_state_dict(eager.state_dict())
    return ours.eval().to(device), eager.eval().to(device)


def batch(device="cpu", length=30, pads_right=True):
    positions = torch.arange(length, device=device)
    mask = torch.stack([positions >= 0, positions >= length // 3, positions < (length // 2 if pads_right else length)])
    return {"input_ids": torch.randint(3, 100, mask.shape, device=device), "attention_mask": mask.long()}


def step(model, **inputs):
    """At the tokens that are not padding."""
    out = model(**inputs).last_hidden_state * inputs.get("attention_mask", torch.tensor(1))[..., None]
    grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
    return out.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()


@pytest.fixture
def stores_no_mask(monkeypatch):
    monkeypatch.setattr(masks, "eager_mask", lambda **_: pytest.fail("a dense mask was made"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_padded_batches(name, device, stores_no_mask):
    (ours, eager), inputs = build(name, device), batch(device)
    assert errors(step(ours, **inputs), step(eager, **inputs)).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_in_bfloat16(name, stores_no_mask):
    (ours, eager), inputs = build(name, "cuda"), batch("cuda", 500)
    truth = step(eager.bfloat16().float(), **inputs)
    assert (errors(step(ours.bfloat16(), **inputs), truth) <= 2 * errors(step(eager.bfloat16(), **inputs), truth)).all()


@pytest.mark.parametrize("given", ["positions", "starts"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences(name, given, stores_no_mask):
    (ours, eager), tokens = build(name), torch.randint(3, 100, (1, 30))
    packing = {"position_ids": torch.cat([torch.arange(count) for count in (13, 1, 16)])[None], "use_cache": False}
    if given == "starts":  # with a cache, transformers makes nothing of the positions
        packing |= {"cu_seq_lens_q": torch.tensor([0, 13, 14, 30], dtype=torch.int32), "use_cache": True}
    alone = torch.cat([eager(each).last_hidden_state for each in tokens.split([13, 1, 16], 1)], 1)
    assert_close(ours(tokens, **packing).last_hidden_state, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("gemma2", "dynamic"), ("gpt_oss", "dynamic")])
def test_generate(name, cache, device):
    models, inputs = build(name, device, transformers.AutoModelForCausalLM), batch(device, 7, pads_right=False)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, eager = (x.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True) for x in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits, atol=1e-3, rtol=1e-3)


def test_layers_share_a_tile_map():
    (ours, _), inputs = build("llama"), batch()
    with torch.profiler.profile() as profile:
        ours(**inputs)
    names = [event.name for event in profile.events() if event.name.startswith("compiled_attn::")]
    assert (names.count("compiled_attn::tile_map"), names.count("compiled_attn::attention_forward")) == (1, 2)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant checkpoint", "compile", "compile a layer"])
def test_beside_other_tools(how):
    (ours, eager), inputs = build("llama"), batch() | {"use_cache": False}
    torch.compiler.reset()
    if "checkpoint" in how:
        ours.train().gradient_checkpointing_enable({"use_reentrant": "reentrant" in how})
    else:
        (ours if how == "compile" else ours.layers[0]).compile(backend="aot_eager", fullgraph=how == "compile")
    for model in (ours, eager):
        (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sin().sum().backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (ours, eager)), atol=1e-3, rtol=1e-3)


TABLE = torch.arange(24).view(2, 12) * 7 % 5


@pytest.mark.parametrize(
    ("function", "is_lazy"),
    [
        (lambda b, h, i, j: (TABLE[b, j - 1] != TABLE[1, i]) | (j % 3 == 0), True),
        (lambda b, h, i, j: ~(7 - j > i) | (j < TABLE[0, 1]) | (abs(2 * i - j) // 4 == 1), True),
        (masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.blockwise_overlay(TABLE)), True),
        (lambda b, h, i, j: j / 2 <= i, False),
        (lambda b, h, i, j: torch.minimum(i, j) != 2, False),
    ],
)
def test_any_mask_function(function, is_lazy):
    given = {"batch_size": 2, "q_length": 5, "kv_length": 9, "q_offset": 4, "mask_function": function}
    mask, stored = masks.make_mask(**given), masking_utils.eager_mask(**given)
    q, k = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 9, 8)
    out, _ = transformers.AttentionInterface()["compiled_attn"](None, q, k, k, mask)
    assert_close(out.transpose(1, 2), compiled_attn.flash(q, k, k, stored))
    assert isinstance(mask, masks.LazyMask) == is_lazy and torch.equal(mask + 0, stored)


def test_a_model_may_change_its_mask():
    mask, x = masks.make_mask(batch_size=1, q_length=4, kv_length=4), torch.randn(1, 1, 4, 8)
    mask[..., 0, :] = 0
    out, _ = transformers.AttentionInterface()["compiled_attn"](None, x, x, x, mask)
    assert_close(out[:, 0], compiled_attn.flash(x, x, x)[:, :, 0])


def test_sparse_attention_is_refused():
    x = torch.ones(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="cannot take Identity's `indices`"):
        transformers.AttentionInterface()["compiled_attn"](torch.nn.Identity(), x, x, x, None, indices=x)
