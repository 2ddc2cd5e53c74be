"""Several documents packed into one sequence. Tiles between documents are skipped, and the mask is never stored."""

import torch
from torch import Tensor

import compiled_attn


def attention(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    visible = (positions <= positions[:, None]) & (document[:, None, :, None] == document[:, None, None, :])
    return torch.where(visible, q @ k.mT / q.shape[-1] ** 0.5, float("-inf")).softmax(-1) @ v


def make_inputs(length: int) -> list[Tensor]:
    starts = torch.rand(2, length) < 8 / length
    return [*(torch.randn(2, 4, length, 64) for _ in range(3)), starts.cumsum(-1)]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = make_inputs(2048)
    print(compiled_attn.explain(attention, *inputs))
    print("Difference from eager:", (torch.compile(attention)(*inputs) - attention(*inputs)).abs().max().item())
