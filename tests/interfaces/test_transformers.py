"""`attn_implementation="compiled_attn"`, beside the same model's eager attention."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import masking_utils

import compiled_attn.transformers
from compiled_attn.transformers import lazy_mask
from tests.lowering.test_models import errors
from tests.support import assert_matches, eager_attention

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 100, "pad_token_id": 0}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt_oss": DECODER | {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": DECODER | {"attention_chunk_size": 8, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 10},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "t5": {"d_kv": 4, "d_ff": 32, "num_decoder_layers": 1},
}
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
INDEXER = {"index_topk": 5, "index_n_heads": 8, "index_head_dim": 16}
OTHERS = {
    "deepseek_v32": EXPERTS | LATENT | INDEXER | {"intermediate_size": 32, "num_key_value_heads": 4},
    "bert": {"intermediate_size": 32},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build(name, device="cpu", maker=transformers.AutoModel):
    """Ours, and eager."""
    config = transformers.AutoConfig.for_model(name, **SIZES, **(MODELS | OTHERS)[name])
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


def attend(*args, module=None, **options):
    """As (batch, heads, length, head dim)."""
    out, _ = transformers.AttentionInterface()["compiled_attn"](module or torch.nn.Identity(), *args, **options)
    return out.transpose(1, 2)


def step(model, **inputs):
    """At the tokens that are not padding."""
    if model.config.model_type == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    out = model(**inputs).last_hidden_state * inputs.get("attention_mask", torch.tensor(1))[..., None]
    grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
    return out.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()


@pytest.fixture
def stores_no_mask(monkeypatch):
    monkeypatch.setattr(lazy_mask, "eager_mask", lambda **_: pytest.fail("a dense mask was made"))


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


def test_an_encoder_keeps_documents_apart(stores_no_mask):
    (ours, eager), tokens = build("bert"), torch.randint(3, 100, (1, 30))
    positions, starts = torch.cat([torch.arange(13), torch.arange(17)])[None], torch.tensor([0, 13, 30])
    alone = torch.cat([eager(each).last_hidden_state for each in tokens.split([13, 17], 1)], 1)
    packed = ours(tokens, position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts).last_hidden_state
    assert_close(packed, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 1, 1, 1)], ids=["lazy", "dense"])
@pytest.mark.parametrize(
    ("key_count", "query_starts", "key_starts"),
    [(6, [0, 2, 9], [0, 2, 9]), (6, [0, 2, 4], [0, 2, 4]), (6, [0, 2, 6], [0, 3, 6]), (8, [0, 2, 6], [0, 2, 6])],
    ids=["a smaller tower", "a larger tower", "cross-attention", "cached keys"],
)
def test_starts_of_other_tokens_are_refused(key_count, query_starts, key_starts, mask):
    q, k = torch.ones(1, 1, 6, 8), torch.ones(1, 1, key_count, 8)
    with pytest.raises(ValueError, match="pack by position_ids"):
        attend(q, k, k, mask, cu_seq_lens_q=torch.tensor(query_starts), cu_seq_lens_k=torch.tensor(key_starts))


def test_starts_are_refused_beside_chunks():
    with pytest.raises(NotImplementedError, match="no regard to cu_seq_lens_q"):
        build("llama4_text")[0](torch.randint(3, 100, (1, 30)), cu_seq_lens_q=torch.tensor([0, 13, 30]))


def test_sparse_attention():
    (ours, eager), inputs = build("deepseek_v32"), batch()
    assert errors(step(ours, **inputs), step(eager, **inputs)).max() < 1e-4


def test_indices_choose_the_keys():
    x, indices = torch.randn(1, 2, 3, 8), torch.tensor([[[0, -1], [2, 3], [0, 1]]])
    visible = torch.tensor([[1, 0, 0], [0, 0, 1], [1, 1, 0]]).bool()
    assert_close(attend(x, x, x, None, indices=indices), compiled_attn.flash(x, x, x, visible))


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_sink_for_each_query(is_lazy):
    x, sinks = torch.randn(2, 2, 5, 8, requires_grad=True), torch.randn(2, 2, 5, 1, requires_grad=True)
    padding = torch.arange(5) >= torch.tensor([[0], [2]])
    given = {"batch_size": 2, "q_length": 5, "kv_length": 5, "attention_mask": padding}
    stored = masking_utils.eager_mask(**given)
    ours = attend(x, x, x, lazy_mask.make_mask(**given) if is_lazy else stored, scaling=0.5, sinks=sinks)
    eager = torch.cat([x @ x.mT * 0.5 + stored, sinks], -1).softmax(-1)[..., :-1] @ x
    assert_close(*((out, *torch.autograd.grad(out.sin().sum(), (x, sinks))) for out in (ours, eager)))


def test_no_dropout_outside_training():
    x = torch.randn(1, 1, 4, 8)
    assert_close(attend(x, x, x, None, dropout=0.5, module=torch.nn.Identity().eval()), compiled_attn.flash(x, x, x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("gemma2", "dynamic"), ("gpt_oss", "dynamic")])
def test_generate(name, cache, device):
    models, inputs = build(name, device, transformers.AutoModelForCausalLM), batch(device, 7, pads_right=False)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, eager = (x.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True) for x in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits, atol=1e-3, rtol=1e-3)


@pytest.mark.interpreted_once
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_prompt_and_the_steps_after_it_on_each_kernel(backend, is_padded):
    """The last step has a key that its query may not see yet."""
    for queries, keys, first in ((40, 40, 0), (1, 41, 40), (1, 42, 41), (1, 44, 42)):
        inputs = [x.detach() for x in backend.qkv(queries, keys, (2, 4), (2, 2))]
        padding = torch.arange(keys, device=backend.device).expand(2, -1) % 7 != 3 if is_padded else None
        given = {"batch_size": 2, "q_length": queries, "kv_length": keys, "q_offset": first, "attention_mask": padding}
        given["device"] = inputs[0].device
        visible = masking_utils.sdpa_mask(**given, allow_is_causal_skip=False)
        with torch.no_grad():
            mask = lazy_mask.make_mask(**given)
            for _ in range(2):  # layers
                assert_matches(lambda *x: attend(*x, mask), lambda *x: eager_attention(*x, visible)[0], *inputs)  # noqa: B023


def test_steps_over_a_static_cache_get_plain_masks():
    """generate() makes them outside the step that it compiles."""
    (ours, _), types = build("gemma2", maker=transformers.AutoModelForCausalLM), []
    ours.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: types.append(type(kwargs["attention_mask"])), with_kwargs=True
    )
    ours.generate(**batch(length=7), min_new_tokens=3, max_new_tokens=3, cache_implementation="static")
    assert types == [lazy_mask.LazyMask, torch.Tensor, torch.Tensor]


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
    mask, stored = lazy_mask.make_mask(**given), masking_utils.eager_mask(**given)
    q, k = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 9, 8)
    assert_close(attend(q, k, k, mask), compiled_attn.flash(q, k, k, stored))
    assert isinstance(mask, lazy_mask.LazyMask) == is_lazy and torch.equal(mask + 0, stored)


def test_no_mask_where_eager_has_none():
    given = {"batch_size": 1, "q_length": 4, "kv_length": 4, "attention_mask": torch.ones(1, 4, dtype=torch.bool)}
    given |= {"mask_function": masking_utils.bidirectional_mask_function, "allow_is_bidirectional_skip": True}
    assert lazy_mask.make_mask(**given) is masking_utils.eager_mask(**given) is None


WRITES = {
    "to an element": lambda mask: mask.__setitem__((..., 3, 0), -9.0),
    "to all": lambda mask: mask.zero_(),
    "to some rows": lambda mask: mask[:, :, 1:][:, :, 1:].zero_(),
    "to its data": lambda mask: mask.data.zero_(),
    "to the data of some rows": lambda mask: mask[:, :, 2:].data.zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", WRITES)
def test_a_model_may_change_its_mask(how, mode):
    given, x = {"batch_size": 1, "q_length": 4, "kv_length": 4}, torch.randn(1, 1, 4, 8)
    with mode():
        mask, stored = lazy_mask.make_mask(**given), masking_utils.eager_mask(**given)
        last_rows = mask[:, :, 2:]
        WRITES[how](mask), WRITES[how](stored)
        expected = compiled_attn.flash(x, x, x, stored)
        assert_close(attend(x, x, x, mask), expected)
        assert_close(attend(x[:, :, 2:], x, x, last_rows), expected[:, :, 2:])


def test_some_rows_of_a_mask_stay_lazy(stores_no_mask):
    given, x = {"batch_size": 2, "q_length": 6, "kv_length": 9, "q_offset": 3}, torch.randn(2, 1, 9, 8)
    ours, stored = (make(**given)[:, :, -4:, :9][:, :, :3] for make in (lazy_mask.make_mask, masking_utils.eager_mask))
    assert_close(attend(x[:, :, :3], x, x, ours), compiled_attn.flash(x[:, :, :3], x, x, stored))


def test_a_checkpointed_layer_runs_again_after_its_mask_was_read():
    mask, x = lazy_mask.make_mask(batch_size=1, q_length=4, kv_length=4), torch.randn(1, 1, 4, 8, requires_grad=True)
    out = torch.utils.checkpoint.checkpoint(attend, x, x, x, mask, use_reentrant=False)
    mask[:, 0].sum()
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (out, compiled_attn.flash(x, x, x, is_causal=True))))


def test_a_model_that_reads_only_boolean_masks():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model("nemotron_asr_streaming_encoder", **sizes, subsampling_conv_channels=4)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
    inputs = torch.randn(2, 48, config.num_mel_bins), torch.arange(48) < torch.tensor([[48], [30]])
    expected = model(*inputs).last_hidden_state
    model.set_attn_implementation("compiled_attn")
    assert_close(model(*inputs).last_hidden_state, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_indices": TABLE}, "cannot take Identity's `block_indices`"),
        ({"indices": TABLE}, "`indices` must have shape"),
        ({"indices": TABLE[None], "cu_seq_lens_q": torch.tensor([0, 4])}, "no regard to cu_seq_lens_q"),
        ({"output_attentions": True}, "never forms the weights"),
    ],
)
def test_what_is_refused(options, message):
    x = torch.ones(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=message):
        attend(x, x, x, None, **options)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_boolean_mask_may_be_refilled_before_the_backward(is_checkpointed):
    inputs, grads = batch(length=8), []
    for model in build("modernbert"):
        if is_checkpointed:
            model.train().gradient_checkpointing_enable()
        mask = inputs["attention_mask"].bool()
        loss = model(inputs["input_ids"], mask).last_hidden_state.sin().mean()
        mask.fill_(True)
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*grads, atol=1e-5, rtol=1e-4)


def test_a_mask_keeps_the_table_that_it_was_made_from():
    x, table = torch.randn(1, 2, 4, 8), torch.tensor([True, False, True, False])
    mask = lazy_mask.make_mask(batch_size=1, q_length=4, kv_length=4, mask_function=lambda b, h, i, j: table[j])
    expected = compiled_attn.flash(x, x, x, table)
    table.fill_(True)
    assert_close(attend(x, x, x, mask), expected)
