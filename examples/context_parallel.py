"""Trains a small language model with FSDP2, while each sequence is shared out among the ranks.

    torchrun --standalone --nproc-per-node 4 examples/context_parallel.py

It runs on a CPU too. With more than two ranks, pairs of them share sequences, and the pairs get different ones.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from compiled_attn.distributed import ring_attention, shard_sequence

TOKENS, WIDTH, HEADS, LENGTH, STEPS = 32, 64, 2, 64, 60


class Block(nn.Module):
    def __init__(self, context: DeviceMesh) -> None:
        super().__init__()
        self.context = context
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        slopes = 4.0 ** -torch.arange(1, HEADS + 1, device=x.device)  # ALiBi, over the whole sequence's positions
        attended = ring_attention(query, key, value, self.context, is_causal=True, alibi_slopes=slopes)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    sharers = 2 if ranks % 2 == 0 else 1
    mesh = init_device_mesh(device, (ranks // sharers, sharers), mesh_dim_names=("data", "context"))

    torch.manual_seed(0)
    blocks = [Block(mesh["context"]) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))
    # Every rank has other tokens, so parameters are sharded, and gradients averaged, over all of them.
    everyone = init_device_mesh(device, (ranks,))
    precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mesh=everyone, mp_policy=precision)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)

    torch.manual_seed(mesh["data"].get_local_rank())  # the ranks that share sequences must draw the same ones
    for step in range(STEPS):
        text = torch.randint(TOKENS, (4, 3)).repeat(1, LENGTH)[:, : LENGTH + 1].to(device)
        tokens, labels = (shard_sequence(x, mesh["context"], dim=1) for x in (text[:, :-1], text[:, 1:]))
        loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        dist.all_reduce(loss := loss.detach() / ranks)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    if device == "cpu":  # gloo's threads live on, and abort the process if one frees a tensor while Python shuts down
        os._exit(0)


if __name__ == "__main__":
    main()
