"""Packed documents in transformers' models are kept apart, or the call is refused."""

import copy
import io

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.interfaces.test_transformers import DECODER, SIZES, build, stores_no_mask  # noqa: F401
from tests.interfaces.test_transformers_models import CLOSE, as_keyword

pytestmark = pytest.mark.usefixtures("default_settings")

DOCUMENTS = [{"input_ids": list(range(start, end))} for start, end in ((5, 17), (20, 21), (30, 41))]


def flattened(documents=DOCUMENTS, device="cpu", **options):
    batch = transformers.DataCollatorWithFlattening(**options)(documents)
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}


def alone(model, **options):
    return torch.cat([model(**flattened([each], model.device, **options))[0] for each in DOCUMENTS], 1)


def small(name, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | DECODER | options)
    return transformers.AutoModel.from_config(config, attn_implementation="compiled_attn").eval()


@pytest.mark.usefixtures("stores_no_mask")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("use_cache", [None, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"return_flash_attn_kwargs": True}, {"return_seq_idx": True, "return_position_ids": False}],
    ids=["positions", "starts", "seq_idx"],
)
def test_the_flattening_collator(options, use_cache, device):
    ours, eager = build("gemma2", device, transformers.AutoModelForCausalLM)
    assert_close(ours(**flattened(device=device, **options), use_cache=use_cache).logits, alone(eager), **CLOSE)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("name", ["llama", "bert", "modernbert"])
def test_positions_that_start_again(name, first):
    (ours, eager), inputs = build(name), flattened()
    inputs["position_ids"] += first
    parts = zip(*(x.split([12, 1, 11], 1) for x in (inputs["input_ids"], inputs["position_ids"])), strict=True)
    expected = torch.cat([eager(tokens, position_ids=positions)[0] for tokens, positions in parts], 1)
    assert_close(ours(**inputs)[0], expected, **CLOSE)
    assert_close(ours(**inputs, attention_mask=torch.ones(1, 24))[0], expected, **CLOSE)


def test_each_row_has_documents_of_its_own():
    (ours, eager), tokens = build("llama"), torch.randint(3, 100, (2, 6))
    positions = torch.tensor([[0, 1, 0, 1, 2, 3], [4, 5, 6, 7, 8, 9]])
    assert_close(ours(tokens, None, positions)[0], eager(tokens, None, positions, use_cache=False)[0], **CLOSE)


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        ([0, 1, 2, 7, 8, 9], None),
        ([0, 1, 2, 2, 3, 3], None),
        ([0, 0, 0, 0, 0, 0], None),
        ([0, 1, 2, 3, 0, 0], torch.tensor([[1, 1, 1, 1, 0, 0]])),
        ([0, 1, 2, 0, 1, 2], torch.zeros(1, 1, 6, 6)),
    ],
    ids=["a gap", "ties", "no order", "padding", "a mask of one's own"],
)
def test_other_positions_are_no_documents(positions, mask):
    tokens = torch.randint(3, 100, (1, 6))
    assert_close(*(model(tokens, mask, torch.tensor([positions]))[0] for model in build("llama")), **CLOSE)


@pytest.mark.parametrize(
    "how", ["switched", "saved", "checkpoint", "compile", "compile a layer", "compile checkpoints"]
)
def test_beside_other_tools(how, monkeypatch):
    monkeypatch.setattr("compiled_attn.transformers.packing_hooks._MODELS_THAT_HAND_DOWN", set())
    torch.compiler.reset()
    ours, eager = build("bert" if "checkpoint" in how else "llama")  # Llama's own side effects keep it from compiling
    if how == "switched":
        (ours := copy.deepcopy(eager)).set_attn_implementation("compiled_attn")
    if how == "saved":
        torch.save(ours, file := io.BytesIO())
        ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    if "checkpoint" in how:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        ours.disable_input_require_grads()
        for layer in ours.encoder.layer:
            layer.training = True  # and not its dropout
    if "compile" in how:
        for module in ours.layers if "layer" in how else [ours]:
            module.compile(backend="aot_eager", fullgraph="layer" not in how)
    inputs = flattened() | {"attention_mask": torch.ones(1, 24), "use_cache": "checkpoint" not in how}
    outs = ours(**inputs)[0], alone(eager)
    grads = [
        torch.autograd.grad(out.sin().sum(), [*x.parameters()], materialize_grads=True)
        for out, x in zip(outs, (ours, eager), strict=True)
    ]
    assert_close(*outs, **CLOSE)
    assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_a_model_that_is_switched_back_is_left_alone():
    ours, eager = build("llama")
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(**flattened())[0], eager(**flattened())[0])


def drop_keywords(model):
    for layer in model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, given: (
                args,
                {x: given[x] for x in ("hidden_states", "position_embeddings", "attention_mask")},
            ),
            with_kwargs=True,
        )


def test_a_decoder_looks_both_ways_without_telling_its_layers():
    (ours, eager), tokens = build("llama"), torch.randint(3, 100, (2, 6))
    drop_keywords(ours)
    assert_close(ours(tokens, is_causal=False)[0], eager(tokens, is_causal=False)[0], **CLOSE)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_that_drops_its_keywords(is_compiled, monkeypatch):
    monkeypatch.setattr("compiled_attn.transformers.packing_hooks._MODELS_THAT_HAND_DOWN", set())
    torch.compiler.reset()
    ours, eager = build("llama")
    drop_keywords(ours)
    if is_compiled:
        ours.compile(backend="eager", fullgraph=True)
    else:
        with pytest.raises(NotImplementedError, match="does not hand its keyword arguments down"):
            ours(**flattened(return_flash_attn_kwargs=True, return_position_ids=False), use_cache=False)
    with pytest.raises(RuntimeError, match="does not hand its keyword arguments down"):
        ours(**flattened())
    assert_close(ours(**flattened(), use_cache=False)[0], alone(eager), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"return_flash_attn_kwargs": True, "return_position_ids": False}], ids=str)
@pytest.mark.parametrize(
    ("name", "sizes", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "mixes tokens outside attention"),
        ("minimax", {"num_local_experts": 2}, "mixes tokens outside attention"),
        ("mobilebert", {"intra_bottleneck_size": 16}, "mixes tokens outside attention"),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4}, "counts positions from the start of the row"),
    ],
)
def test_a_model_that_cannot_keep_documents_apart(name, sizes, reason, options):
    model = small(name, **sizes)
    with pytest.raises(NotImplementedError, match=reason):
        model(**flattened(**options), use_cache=False)
    one = flattened(DOCUMENTS[:1])
    assert_close(model(**one, use_cache=False)[0], model(one["input_ids"], use_cache=False)[0])


@pytest.mark.parametrize("name", ["llama4_text", "deepseek_v32"])
def test_chunks_and_indexers_beside_a_cache(name):
    with pytest.raises(NotImplementedError, match="no regard to documents"):
        build(name)[0](**flattened())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("marks", ["return_seq_idx", "return_flash_attn_kwargs"])
@pytest.mark.parametrize(
    ("name", "reason"), [("llama", "does not hand its keyword arguments down"), ("llama4_text", "with no regard to")]
)
def test_documents_that_the_positions_do_not_show(name, reason, marks, is_compiled, monkeypatch):
    """transformers' masks read only the positions, so they cannot be trusted with these."""
    monkeypatch.setattr("compiled_attn.transformers.packing_hooks._MODELS_THAT_HAND_DOWN", set())
    torch.compiler.reset()
    (ours, eager), inputs = build(name), flattened(**{marks: True}) | {"use_cache": False}
    if name == "llama":
        drop_keywords(ours)
    if is_compiled:
        ours.compile(backend="eager")
    assert_close(ours(**inputs)[0], eager(**flattened(), use_cache=False)[0], **CLOSE)
    for positions in (torch.arange(24), torch.arange(24) % 12):
        with pytest.raises(RuntimeError, match=reason):
            ours(**inputs | {"position_ids": positions[None]})


def test_a_compiled_model_refuses_starts_beside_plain_positions():
    torch.compiler.reset()
    model = small("lfm2", layer_types=["conv", "full_attention"])
    model.compile(backend="eager")
    inputs = flattened(return_flash_attn_kwargs=True) | {"position_ids": torch.arange(24)[None]}
    with pytest.raises(RuntimeError, match="mixes tokens outside attention"):
        model(**inputs, use_cache=False)


def test_a_cache_with_other_slots():
    ours, _ = build("llama")
    with pytest.raises(NotImplementedError, match="cannot go into a static cache"):
        ours(**flattened(), **as_keyword(transformers.StaticCache(ours.config, max_cache_len=40)))


def test_cross_attention_sees_all_its_keys():
    model, states = small("bert", is_decoder=True, add_cross_attention=True), torch.randn(1, 24, 64)
    parts = [model(**flattened([each]), encoder_hidden_states=states)[0] for each in DOCUMENTS]
    assert_close(model(**flattened(), encoder_hidden_states=states)[0], torch.cat(parts, 1), **CLOSE)


def test_positions_that_the_host_cannot_read():
    (ours, eager), tokens = build("llama"), torch.randint(3, 100, (2, 5))
    positions = torch.tensor([[0, 1, 2, 3, 4], [0, 1, 0, 1, 2]])
    out = torch.vmap(lambda x, at: ours(x[None], position_ids=at[None])[0][0])(tokens, positions)
    assert_close(out, eager(tokens, position_ids=positions, use_cache=False)[0], **CLOSE)
    assert ours.to("meta")(tokens.to("meta"), position_ids=positions.to("meta"))[0].shape == out.shape
