"""Collectives that compilers can trace."""

import torch

collective_ops = torch.ops._c10d_functional

if torch.distributed.is_available():
    from torch.distributed import _functional_collectives as collectives  # noqa: F401
