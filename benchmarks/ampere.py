"""The `ampere` kernel beside torch's kernels that use the same instructions: forward plus backward in milliseconds.

On Hopper it runs with the tiles for each size of shared memory in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import contest
import report
import torch
from contest import OURS
from torch.nn.attention import SDPBackend

from compiled_attn.kernels.cuda.ampere import tuning
from compiled_attn.problem.device import describe_device
from compiled_attn.runtime.launcher import Launchers

BATCH, LENGTH = 4, 4096


def workloads() -> Iterator[tuple[str, int, SDPBackend, dict[str, Any]]]:
    """Each with its head dim, its peer and its options."""
    for dim, is_causal in itertools.product((64, 128, 256), (False, True)):
        yield "causal" if is_causal else "plain", dim, SDPBackend.FLASH_ATTENTION, {"is_causal": is_causal}
    j = torch.arange(LENGTH, device="cuda")
    i, lengths = j[:, None], torch.tensor([LENGTH, 3000, 2000, 1000], device="cuda").view(BATCH, 1, 1, 1)
    for name, keep in {"padding": j < lengths, "window": i - j < 1024, "documents": i // 700 == j // 700}.items():
        yield name, 128, SDPBackend.EFFICIENT_ATTENTION, {"attn_mask": keep & (j <= i)}


def measure(room: int, name: str, dim: int, peer: SDPBackend, options: dict[str, Any]) -> dict[str, Any]:
    inputs = contest.random_inputs(BATCH, LENGTH, *[(2048 // dim, dim)] * 3, dtype=torch.bfloat16)
    with mock.patch.object(tuning, "shared_memory_of", lambda _: room):
        Launchers.forget()
        forward, backward = contest.run(
            {OURS: contest.ours("ampere", **options), "peer": contest.sdpa(peer, **options)}, inputs
        )
    both = {contender: forward[contender] + backward[contender] for contender in forward}
    gains = {"forward gain": forward["peer"] / forward[OURS], "gain": both["peer"] / both[OURS]}
    return {"KiB": room, "workload": name, "head dim": dim} | both | gains


if __name__ == "__main__":
    out = report.parser_for("ampere", __doc__).parse_args().out
    rooms = {tuning.SMALL, tuning.shared_memory_of(describe_device(torch.device("cuda", 0)))}
    report.write([measure(room, *each) for room in sorted(rooms, reverse=True) for each in workloads()], out)
