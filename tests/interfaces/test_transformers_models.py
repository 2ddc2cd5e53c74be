"""Which models take `attn_implementation="compiled_attn"`, and what their layers do without a mask."""

import copy
import inspect

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaModel

import compiled_attn
from tests.interfaces.test_transformers import SIZES, attend, build

CLOSE = {"atol": 1e-4, "rtol": 1e-4}

pytestmark = pytest.mark.usefixtures("default_settings")


def first_layer(model, x, start=0, **options):
    """Without a mask."""
    positions = options.get("position_ids", start + torch.arange(x.shape[1])[None])
    return model.layers[0](x, attention_mask=None, position_embeddings=model.rotary_emb(x, positions), **options)


def first_layer_in_its_model(model, x, **options):
    outs = []
    with model.layers[0].register_forward_hook(lambda _, args, out: outs.append(out)):
        model(inputs_embeds=x, **options)
    return outs[0]


def as_keyword(cache):
    """Its name differs between versions."""
    return {"cache" if "cache" in inspect.signature(LlamaAttention.forward).parameters else "past_key_values": cache}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_decoder_layer_alone_keeps_to_its_past_and_its_window(name):
    (ours, eager), x = build(name), torch.randn(2, 20, 64)
    assert_close(first_layer(ours, x), first_layer_in_its_model(eager, x), **CLOSE)


def test_the_keyword_overrides_the_layer():
    (ours, eager), x = build("llama"), torch.randn(2, 6, 64)
    assert_close(first_layer(ours, x, is_causal=False), first_layer(eager, x), **CLOSE)
    q = torch.randn(1, 2, 6, 8)
    assert_close(attend(q, q, q, None, is_causal=True), compiled_attn.flash(q, q, q, is_causal=True))


@pytest.mark.parametrize(("window", "left", "right"), [(3, 2, 2), (1, 0, 0), ((1, 3), 1, 3), ((-1, 2), 9, 2)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_window_both_ways(window, left, right, is_packed):
    x, i = torch.randn(1, 2, 9, 8), torch.arange(9)
    visible = (
        (i >= i[:, None] - left) & (i <= i[:, None] + right) & ((i < 4) == (i[:, None] < 4) if is_packed else True)
    )
    starts = torch.tensor([0, 4, 9]) if is_packed else None
    assert_close(
        attend(x, x, x, None, sliding_window=window, cu_seq_lens_q=starts), compiled_attn.flash(x, x, x, visible)
    )


def test_a_layer_alone_continues_a_cache():
    (ours, eager), x, cache = build("llama"), torch.randn(2, 9, 64), as_keyword(transformers.DynamicCache())
    steps = [first_layer(ours, x[:, start:end], start, **cache) for start, end in ((0, 5), (5, 8), (8, 9))]
    assert_close(torch.cat(steps, 1), first_layer_in_its_model(eager, x), **CLOSE)


def test_a_layer_alone_cannot_tell_how_full_a_static_cache_is():
    ours, _ = build("llama")
    with pytest.raises(ValueError, match="needs an attention_mask beside a static cache"):
        first_layer(ours, torch.randn(1, 4, 64), **as_keyword(transformers.StaticCache(ours.config, max_cache_len=9)))


def test_a_layer_alone_keeps_documents_apart():
    (ours, eager), x, positions = build("llama"), torch.randn(1, 7, 64), torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    alone = torch.cat([first_layer_in_its_model(eager, each) for each in x.split([3, 4], 1)], 1)
    assert_close(first_layer(ours, x, position_ids=positions), alone, **CLOSE)


@pytest.mark.parametrize("name", ["bert", "modernbert", "bart", "t5"])
def test_encoders_and_cross_attention_see_everything_without_a_mask(name):
    (ours, eager), tokens = build(name), torch.randint(3, 100, (2, 12))
    inputs = {"decoder_input_ids": tokens.flip(1)} if ours.config.is_encoder_decoder else {}
    assert_close(*(model(tokens, **inputs).last_hidden_state for model in (ours, eager)), **CLOSE)


class BothWays(LlamaModel):
    def forward(self, x):
        mask = create_bidirectional_mask(config=self.config, inputs_embeds=x, attention_mask=None)
        angles = self.rotary_emb(x, torch.arange(x.shape[1])[None])
        return self.layers[0](x, attention_mask=mask, position_embeddings=angles)


def test_an_encoder_of_layers_that_call_themselves_causal():
    config, x = build("llama")[0].config, torch.randn(1, 6, 64)
    ours = BothWays(config)
    out = ours(x)
    config._attn_implementation = "eager"
    assert_close(out, ours(x), **CLOSE)


@pytest.mark.parametrize("name", ["bloom", "mpt", "deberta-v2", "xglm", "mamba"])
def test_a_model_that_would_ignore_the_name_is_refused(name, tmp_path):
    config = transformers.AutoConfig.for_model(name, **SIZES, intermediate_size=32)
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
    model.save_pretrained(tmp_path)
    for ask in (
        lambda: transformers.AutoModel.from_config(config, attn_implementation="compiled_attn"),
        lambda: transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="compiled_attn"),
        lambda: model.set_attn_implementation("compiled_attn"),
        lambda: model.set_attn_implementation({"": "compiled_attn"}),
    ):
        with pytest.raises(ValueError, match=f"{type(model).__name__} would ignore"):
            ask()
    assert model.config._attn_implementation == "eager"


def test_a_tower_may_keep_its_own_attention():
    tower = transformers.Swinv2Config(image_size=8, patch_size=2, embed_dim=8, depths=[1], num_heads=[2], window_size=2)
    text = transformers.BertConfig(**SIZES, intermediate_size=32)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tower, text)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="compiled_attn").eval()
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "decoder_input_ids": torch.randint(3, 100, (1, 5))}
    assert model.decoder.config._attn_implementation == "compiled_attn"
    out = model(**inputs).logits
    model.set_attn_implementation("eager")
    assert_close(out, model(**inputs).logits, **CLOSE)


def test_a_subclass_of_a_layer_counts():
    class Doubled(LlamaAttention):
        def forward(self, *args, **options):
            out, weights = super().forward(*args, **options)
            return 2 * out, weights

    (_, model), tokens = build("llama"), torch.randint(3, 100, (1, 5))
    for layer in model.layers:
        layer.self_attn.__class__ = Doubled
    expected = model(tokens).last_hidden_state
    model.set_attn_implementation("compiled_attn")
    assert_close(model(tokens).last_hidden_state, expected, **CLOSE)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
TOWER |= {"image_size": 8, "patch_size": 4}


@pytest.mark.parametrize("is_in_config", [False, True])
@pytest.mark.parametrize("name", ["siglip_vision_model", "gpt2", "vit"])
def test_weights_are_refused_even_if_the_layers_never_hear_of_it(name, is_in_config):
    asked = {"output_attentions": True}
    sizes, x = (SIZES, torch.ones(1, 4).long()) if name == "gpt2" else (TOWER, torch.ones(1, 3, 8, 8))
    config = transformers.AutoConfig.for_model(name, **sizes, **asked if is_in_config else {})
    model, keywords = transformers.AutoModel.from_config(config), {} if is_in_config else asked
    model.set_attn_implementation("compiled_attn")
    with pytest.raises(NotImplementedError, match="never forms the weights"):
        model(x, **keywords)
    assert model(x, output_attentions=False).attentions is None
    model.set_attn_implementation("eager")
    assert len(model(x, **keywords).attentions) == config.num_hidden_layers


def test_a_part_that_is_eager_gives_its_weights():
    config = transformers.SiglipConfig(text_config=SIZES | {"intermediate_size": 16}, vision_config=TOWER)
    model = transformers.AutoModel.from_config(config, attn_implementation="compiled_attn")
    model.set_attn_implementation({"vision_config": "eager"})
    assert len(model.get_image_features(torch.ones(1, 3, 8, 8), output_attentions=True).attentions) == 1
