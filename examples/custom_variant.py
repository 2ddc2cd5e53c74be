"""An attention that no library has: a causal window, a learned temperature, and a learned ripple by distance."""

import torch
from torch import Tensor

import compiled_attn


def attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, ripple: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    distance = positions[:, None] - positions
    scores = q @ k.mT * temperature + ripple * torch.cos(distance / 8).to(q.dtype)
    return scores.masked_fill((distance < 0) | (distance > 256), float("-inf")).softmax(-1) @ v


def make_inputs(length: int) -> list[Tensor]:
    per_head = [torch.full((8, 1, 1), value, requires_grad=True) for value in (0.125, 0.5)]
    return [*(torch.randn(1, 8, length, 64) for _ in range(3)), *per_head]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = make_inputs(1024)
    print(compiled_attn.explain(attention, *inputs))
    torch.compile(attention)(*inputs).square().mean().backward()
    print("The ripple's gradient:", inputs[-1].grad.flatten())
