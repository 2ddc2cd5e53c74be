"""Triangle attention, as in protein structure models: every row of the pair matrix attends under one shared bias."""

import torch
from torch import Tensor

import compiled_attn


def attention(q: Tensor, k: Tensor, v: Tensor, pair_bias: Tensor, mask: Tensor) -> Tensor:
    scores = torch.einsum("brihd,brjhd->brhij", q, k) / q.shape[-1] ** 0.5
    scores = scores + pair_bias[:, None] + 1e9 * (mask[:, :, None, None] - 1)
    return torch.einsum("brhij,brjhd->brihd", scores.softmax(-1), v)


def make_inputs(residues: int) -> list[Tensor]:
    q, k, v = (torch.randn(1, residues, residues, 4, 32) for _ in range(3))
    pair_bias = torch.randn(1, 4, residues, residues, requires_grad=True)
    return [q, k, v, pair_bias, (torch.rand(1, residues, residues) > 0.1).float()]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = make_inputs(256)
    print(compiled_attn.explain(attention, *inputs))
    torch.compile(attention)(*inputs).square().mean().backward()
    print("The bias's gradient has shape", tuple(inputs[3].grad.shape))
