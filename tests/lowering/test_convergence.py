"""A small GPT learns alike with and without fusion."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.lowering.graphs import Fused
from tests.support import count_fused

STEPS, TOKENS = 200, 32


def batches(size, length):
    """Each sequence repeats a few random tokens, which only attention can predict."""
    random = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        yield torch.randint(TOKENS, (size, 4), generator=random).repeat(1, length // 4)


def losses(model, run, size, length):
    optimiser, curve = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for tokens in batches(size, length):
        tokens = tokens.to(model.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            logits = run(tokens).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.detach())
    return torch.stack(curve)


def small_gpt(width):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": width, "n_positions": 256, "vocab_size": TOKENS}
    config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def test_in_float32():
    model = copy.deepcopy(unfused := small_gpt(32))
    fused = Fused(model)
    got, want = losses(model, fused, 16, 16), losses(unfused, unfused, 16, 16)
    assert fused.is_fused and want[-1] < 0.5 * want[0]
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


@pytest.mark.gpu
def test_in_bfloat16_on_the_gpu():
    model = copy.deepcopy(unfused := small_gpt(128).cuda())
    torch.compiler.reset()
    fused = torch.compile(model)
    got, want = losses(model, fused, 32, 256), losses(unfused, unfused, 32, 256)
    print(f"losses {got[[0, -1]].tolist()} and {want[[0, -1]].tolist()}, apart by {(got - want).abs().max():.4f}")
    with torch.autocast("cuda", torch.bfloat16):
        assert count_fused(lambda: fused(torch.zeros(32, 256, dtype=torch.long, device="cuda"))) == 2
    assert want[-1] < 0.5 * want[0]
    torch.testing.assert_close(got, want, atol=0.02 * want[0].item(), rtol=0)
