"""Towers and packed text make one call of `flash_varlen` a layer."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import compiled_attn
from tests.interfaces.test_transformers import DECODER, DEVICES, SIZES, build
from tests.interfaces.test_transformers_models import CLOSE
from tests.interfaces.test_transformers_packing import alone, flattened
from tests.lowering.test_models import errors

pytestmark = pytest.mark.usefixtures("default_settings")

TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 64, "intermediate_size": 32, "patch_size": 2, "out_hidden_size": 64}
TOWERS = {
    "qwen2_vl": {"embed_dim": 64},
    "qwen2_5_vl": {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    "glm4v": {"image_size": 8},
}
TOKENS = {"image_token_id": 99, "video_token_id": 98, "vision_start_token_id": 97, "vision_end_token_id": 96}
FLASH_VARLEN = "compiled_attn.transformers.varlen.flash_varlen"


@pytest.fixture
def varlen():
    with mock.patch(FLASH_VARLEN, wraps=compiled_attn.flash_varlen) as spy:
        yield spy


def with_a_tower(name, device="cpu"):
    """Ours, and eager."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    parts = {"text_config": SIZES | DECODER | {"rope_parameters": rope}, "vision_config": TOWER | TOWERS[name]}
    config = transformers.AutoConfig.for_model(name, **parts, **TOKENS)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for weight in eager.parameters():
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.2)
    ours = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="compiled_attn")
    ours.load_state_dict(eager.state_dict())
    return ours.eval().to(device), eager.eval().to(device)


def images(device="cpu"):
    grids = torch.tensor([[1, 6, 10], [1, 4, 2]], device=device)
    return torch.randn(68, 24, device=device), grids


def step(model, function):
    out = function(model)
    grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
    return out.detach().double(), torch.cat([grad.flatten() for grad in grads]).double()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TOWERS)
def test_a_tower(name, device, varlen):
    inputs = images(device)
    results = [step(model.visual, lambda x: x(*inputs).last_hidden_state) for model in with_a_tower(name, device)]
    assert errors(*results).max() < 1e-4 and varlen.call_count == 2


def test_a_tower_that_would_mask_its_images_apart():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
    config = transformers.PixtralVisionConfig(**sizes, image_size=8, patch_size=2, initializer_range=0.3)
    model, pixels = transformers.AutoModel.from_config(config, attn_implementation="eager"), torch.randn(2, 3, 8, 8)
    expected = model(pixels, image_sizes=[(8, 6), (2, 4)])[0]
    model.set_attn_implementation("compiled_attn")
    assert_close(model(pixels, image_sizes=[(8, 6), (2, 4)])[0], expected, **CLOSE)


def test_a_tower_that_is_switched_or_compiled(varlen):
    (_, model), inputs = with_a_tower("qwen2_5_vl"), images()
    expected = model.visual(*inputs).last_hidden_state
    model.set_attn_implementation("compiled_attn")
    assert_close(model.visual(*inputs).last_hidden_state, expected, **CLOSE)
    model.set_attn_implementation("eager")
    assert torch.equal(model.visual(*inputs).last_hidden_state, expected) and varlen.call_count == 2
    model.set_attn_implementation("compiled_attn")
    for block in model.visual.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    with mock.patch(FLASH_VARLEN, compiled_attn.flash_varlen):
        assert_close(model.visual(*inputs).last_hidden_state, expected, **CLOSE)


def test_the_layers_of_a_tower_read_no_value(varlen):
    """A tensor on the meta device has none."""
    block = with_a_tower("qwen2_5_vl")[0].visual.blocks[0].to("meta")
    x, angles, starts = (torch.empty(shape, device="meta") for shape in ((68, 64), (68, 32), (4,)))
    assert block(x, cu_seqlens=starts.int(), position_embeddings=(angles, angles)).shape == x.shape
    assert varlen.call_count == 1


@pytest.mark.parametrize("is_packed", [False, True])
def test_text_beside_a_tower(is_packed, varlen):
    (ours, eager), (pixels, grids) = with_a_tower("qwen2_5_vl"), images()
    tokens = torch.tensor([[5, 97, *[99] * 15, 96, 6, 7, 97, 99, 99, 96, 8]])
    positions = torch.cat([torch.arange(19), torch.arange(6)]) if is_packed else torch.arange(25)
    inputs = {"pixel_values": pixels, "image_grid_thw": grids, "position_ids": positions.expand(3, 1, -1)}
    documents = (positions == 0).cumsum(0)
    visible = (documents[:, None] == documents).tril()[None, None]
    expected = eager(tokens, attention_mask=torch.where(visible, 0, -torch.inf), **inputs)[0]
    if is_packed:
        starts = torch.tensor([0, 19, 25], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 19, "max_length_k": 19}
    assert_close(ours(tokens, **inputs)[0], expected, **CLOSE)
    assert varlen.call_count == (4 if is_packed else 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "options", "more"),
    [
        ("llama", {}, {"attention_mask": torch.ones(1, 24)}),
        ("gemma2", {}, {"use_cache": False}),
        ("gpt_oss", {"return_flash_attn_kwargs": True}, {"use_cache": False}),
        ("modernbert", {}, {}),
        ("bert", {"return_flash_attn_kwargs": True}, {}),
    ],
)
def test_packed_text(name, options, more, device, varlen):
    ours, eager = build(name, device)
    more = {key: x.to(device) if torch.is_tensor(x) else x for key, x in more.items()}
    got = step(ours, lambda x: x(**flattened(device=device, **options), **more)[0])
    assert errors(got, step(eager, alone)).max() < 1e-4 and varlen.call_count == 2


@pytest.mark.parametrize(
    ("given", "documents", "calls"),
    [
        ({"cu_seq_lens_q": [0, 2, 9, 12]}, ["001111", "000111"], 2),
        ({"seq_idx": [[0, 0, 1, 1, 1, 2]]}, ["001112", "001112"], 2),
        ({"seq_idx": [[0, 0, 1, 1, 1, 2], [3, 4, 4, 4, 4, 4]]}, ["001112", "011111"], 2),
        ({"seq_idx": [[0, 0, 1, 1, 0, 0]]}, ["001100", "001100"], 0),
        ({"cu_seq_lens_q": [0, 2, 6, 12], "position_ids": [[0, 1, 2, 3, 0, 1]]}, ["001122", "000011"], 0),
        ({"cu_seq_lens_q": [0, 2, 6, 12], "attention_mask": [[1, 1, 1, 0, 1, 1]] * 2}, ["001211", "000100"], 0),
    ],
    ids=["across rows", "one row for all", "a row each", "in pieces", "the mask parts more", "padding"],
)
def test_which_documents_are_sequences(given, documents, calls, varlen):
    (ours, eager), tokens = build("llama"), torch.randint(3, 100, (2, 6))
    given = {name: torch.tensor(x) for name, x in given.items()}
    labels = torch.tensor([[*map(int, row)] for row in documents])
    mask = torch.where((labels[:, None, :, None] == labels[:, None, None]).tril(), 0, -torch.inf)
    expected, is_kept = eager(tokens, mask, given.get("position_ids"))[0], given.get("attention_mask", tokens) > 0
    assert_close(ours(tokens, **given, use_cache=False)[0][is_kept], expected[is_kept], **CLOSE)
    assert varlen.call_count == calls
