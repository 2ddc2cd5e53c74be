"""Collectives that compilers can trace."""

import torch

collective_ops = torch.ops._c10d_functional

if torch.distributed.is_available():
    from torch.distributed import _functional_collectives as collectives

    # Later versions have the first name, and warn about the second.
    all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
