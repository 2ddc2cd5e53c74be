"""A program that asks transformers for flash-attn. Its argument is the device. It does not import compiled_attn."""

import contextlib
import copy
import sys
from unittest import mock

import torch
import transformers
import transformers.modeling_flash_attention_utils
from torch.testing import assert_close

DEVICE = sys.argv[1]
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 100}
OTHERS = {"num_hidden_layers": 2, "intermediate_size": 32, "pad_token_id": 0, "eos_token_id": None}
PROMPTS = [list(range(5, 24)), [7], list(range(40, 51))]


def build(name, implementation, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES, **OTHERS, **options)
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in eager.parameters():
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.1)
    flash = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=implementation)
    flash.load_state_dict(eager.state_dict())
    return flash.to(DEVICE), eager.to(DEVICE)


@contextlib.contextmanager
def on_our_functions(*names):
    ours = sys.modules["compiled_attn.flash_attn"]
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(ours, x, wraps=getattr(ours, x))) for x in names]
        yield
    assert all(spy.called for spy in spies), names


def step(model, inputs, kept=...):
    logits = torch.cat([model(**each, use_cache=False).logits[kept] for each in inputs], -2).float()
    grads = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
    return logits.detach(), torch.cat([grad.flatten() for grad in grads]).float()


def padded():
    tokens = torch.tensor([[0] * (len(PROMPTS[0]) - len(x)) + x for x in PROMPTS], device=DEVICE)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def packed(**options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": x} for x in PROMPTS])
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}


def train(flash, eager):
    """In 16 bits, the error against float32 may be twice eager's."""
    alone = [{"input_ids": torch.tensor([x], device=DEVICE)} for x in PROMPTS]
    for inputs, eager_inputs, kept, function in (
        (alone[:1], alone[:1], ..., "flash"),
        ([padded()], [padded()], padded()["attention_mask"].bool(), "flash_varlen"),
        ([packed()], alone, ..., "flash_varlen"),
        ([packed(return_flash_attn_kwargs=True)], alone, ..., "flash_varlen"),
    ):
        truth = step(copy.deepcopy(eager).float(), eager_inputs, kept)
        with on_our_functions(function):
            got = step(flash, inputs, kept)
        for ours, theirs, exact in zip(got, step(eager, eager_inputs, kept), truth, strict=True):
            assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 1e-5 * exact.norm()


def assert_greedy(eager, prompt, new_tokens):
    """Each token is eager's choice, or one that rounding cannot tell from it."""
    assert len(new_tokens) == 6
    tokens = torch.tensor([prompt + new_tokens], device=DEVICE)
    logits = eager(tokens[:, :-1]).logits[0, len(prompt) - 1 :].float()
    chosen, rounding = logits.gather(1, tokens[0, len(prompt) :, None])[:, 0], torch.finfo(eager.dtype).eps
    assert_close(chosen, logits.amax(1), atol=16 * rounding, rtol=0)


def generate(flash, eager):
    with on_our_functions("flash_varlen"):
        texts = flash.generate(**padded(), max_new_tokens=6, do_sample=False)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        assert_greedy(eager, prompt, text[-6:].tolist())


def starting_after_the_requests():
    """generate_batch adds its requests while its thread already runs, so timing would decide which share a step."""
    manager = transformers.ContinuousBatchingManager
    start, add_requests = manager.start, manager.add_requests

    def add_and_start(self, *args, **options):
        ids = add_requests(self, *args, **options)
        start(self)
        return ids

    return mock.patch.multiple(manager, start=lambda _: None, add_requests=add_and_start)


def generate_batch(flash, eager):
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=16, max_blocks_per_request=2, max_requests_per_batch=4
    )
    with on_our_functions("flash_varlen", "flash_kvcache"), starting_after_the_requests():
        results = flash.generate_batch(PROMPTS, generation, batching, progress_bar=False)
    assert len(results) == len(PROMPTS)
    for result in results.values():
        assert result.error is None, result.error  # which generate_batch does not raise
        assert_greedy(eager, list(result.prompt_ids), list(result.generated_tokens))


if DEVICE == "cpu":  # transformers' own checks for a GPU, and for its memory
    from transformers.generation.continuous_batching import cache, initialization, model_runner

    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    for needs in transformers.modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX.values():
        needs["supported_devices"] = ((lambda: True, "cpu"),)
    initialization.ensure_block_table_is_available = lambda *_, **__: None
    initialization.ensure_decode_fast_path_is_available = lambda *_, **__: None  # its name in transformers 5.17
    cache.get_device_and_memory_breakdown = lambda *_: (torch.device("cpu"), 2**30, 0, 0)
    model_runner.ModelRunner.pad_inputs = property(lambda _: True, lambda *_: None)  # as for CUDA graphs
torch.manual_seed(0)
dtype = torch.float32 if DEVICE == "cpu" else torch.float16
for version in (2, 3):
    models = [x.to(dtype) for x in build("gemma2", f"flash_attention_{version}", sliding_window=9)]
    train(*(x.train() for x in models))
    generate(*(x.eval() for x in models))
    generate_batch(*(x.to(dtype).eval() for x in build("llama", f"flash_attention_{version}")))
    print("passed", version)
