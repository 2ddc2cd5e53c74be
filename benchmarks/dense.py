"""Dense attention in bfloat16, in TFLOP/s, beside cuDNN and FlashAttention-2 and -3.

Every case has 16,384 tokens and a model width of 2,048.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import contest
import report
import torch
from contest import OURS
from torch.nn.attention import SDPBackend

TOKENS, WIDTH = 16384, 2048


def measure(head_dim: int, is_causal: bool, length: int) -> Iterator[dict[str, Any]]:
    contenders = {
        OURS: contest.ours(is_causal=is_causal),
        **contest.flash_attention_3(is_causal),
        "cuDNN": contest.sdpa(SDPBackend.CUDNN_ATTENTION, is_causal=is_causal),
        "FA2": contest.sdpa(SDPBackend.FLASH_ATTENTION, is_causal=is_causal),
    }
    inputs = contest.random_inputs(TOKENS // length, length, *[(WIDTH // head_dim, head_dim)] * 3, dtype=torch.bfloat16)
    flops = 4 * TOKENS * length * WIDTH / (2 if is_causal else 1)
    forward, backward = contest.run(contenders, inputs)
    for direction, times, work in (("forward", forward, flops), ("backward", backward, 2.5 * flops)):
        rates = {name: work / time / 1e9 for name, time in times.items()}
        best_peer = max(rate for name, rate in rates.items() if name != OURS)
        case = {"pass": direction, "head dim": head_dim, "causal": is_causal, "length": length}
        yield case | rates | {"over the best peer": rates[OURS] / best_peer}


if __name__ == "__main__":
    parser = report.parser_for("dense", __doc__)
    parser.add_argument("--head-dims", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 16384])
    options = parser.parse_args()
    cases = itertools.product(options.head_dims, (False, True), options.lengths)
    rows = [row for case in cases for row in measure(*case)]
    report.write(sorted(rows, key=lambda row: row["pass"] != "forward"), options.out)
