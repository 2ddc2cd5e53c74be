"""Decoding in TB/s of cache read, and FP8 and packed sequences beside our own dense 16-bit speed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import contest
import report
import torch
from contest import OURS
from torch import Tensor
from torch.nn.attention import SDPBackend

import compiled_attn
from compiled_attn.diagnostics import timing

HEADS, KEY_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 16
MASKS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "documents of 700": lambda i, j: (i >= j) & (i // 700 == j // 700),
    "window of 1,024": lambda i, j: (i >= j) & (i - j < 1024),
}
LAYERS = 4  # each with its own cache, so that none stays in the L2 cache
FP8 = torch.float8_e4m3fn

Row = dict[str, Any]
Step = Callable[[int], Tensor]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def decoders(lengths: list[int]) -> dict[str, Step]:
    """Functions of the layer. Peers join in if all sequences fill their cache."""
    batch, longest = len(lengths), max(lengths)
    query, used = randn(batch, 1, HEADS, DIM).transpose(1, 2), torch.tensor(lengths, dtype=torch.int32, device="cuda")
    caches = randn(LAYERS, 2, batch, longest, KEY_HEADS, DIM)
    order = torch.randperm(batch * longest // PAGE_SIZE, device="cuda")
    pages = caches.view(LAYERS, 2, -1, PAGE_SIZE, KEY_HEADS, DIM)[:, :, order.argsort()]
    table, sixteenth = order.view(batch, -1).int(), torch.full((batch, KEY_HEADS), 1 / 16, device="cuda")

    def step(attend: Callable[..., Tensor], layers: Tensor) -> Step:
        return lambda layer: attend(query, *layers[layer].transpose(2, 3))

    ours = functools.partial(compiled_attn.flash_kvcache, cache_seqlens=used)
    in_eight_bits = functools.partial(ours, k_descale=sixteenth, v_descale=sixteenth)
    steps = {
        OURS: step(ours, caches),
        "paged": step(functools.partial(ours, page_table=table), pages),
        "FP8 cache": step(in_eight_bits, (caches * 16).to(FP8)),
        "int8 cache": step(in_eight_bits, (caches * 16).round_().to(torch.int8)),
    }
    if min(lengths) == longest:
        peers = {"cuDNN": contest.sdpa(SDPBackend.CUDNN_ATTENTION, enable_gqa=True)}
        peers |= contest.flash_attention_3(False, num_splits=0)
        steps |= {name: step(attend, caches) for name, attend in ({"flash": compiled_attn.flash} | peers).items()}
    return steps


def decoding(name: str, lengths: list[int]) -> Row:
    """Eight-bit caches count as if they had 16."""
    steps = decoders(lengths)
    errors = {x: relative_error(step(0), steps[OURS](0)) for x, step in steps.items()}
    assert all(error < (0.06 if "cache" in x else 0.01) for x, error in errors.items()), errors
    replays = {x: timing.captured(lambda step=step: list(map(step, range(LAYERS)))) for x, step in steps.items()}
    terabytes = LAYERS * 2 * sum(lengths) * KEY_HEADS * DIM * 2 / 1e12
    speeds = {x: terabytes / ms * 1e3 for x, ms in timing.milliseconds(replays).items()}
    return {"batch and length": name} | speeds | {f"error of {x}": errors[x] for x in errors if "cache" in x}


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got.float() - want).norm() / want.float().norm()).item()


def fp8_prefill(dim: int, is_causal: bool, length: int = 16384) -> Row:
    """In TFLOP/s. The error includes the rounding of the inputs.

    The two draw different power, and so settle at different clocks, but only in turns longer than the usual ones.
    """
    wide, starts = randn(3, length, 2048 // dim, dim), torch.tensor([0, length], dtype=torch.int32, device="cuda")
    narrow, descale = (wide * 64).to(FP8), torch.full((1, 2048 // dim), 1 / 64, device="cuda")
    descales = {f"{name}_descale": descale for name in "qkv"}
    calls = {
        "bfloat16": lambda: compiled_attn.flash(*wide.transpose(1, 2), is_causal=is_causal).transpose(0, 1),
        "FP8": lambda: compiled_attn.flash_varlen(*narrow, starts, starts, is_causal=is_causal, **descales),
    }
    replays = {name: timing.captured(call) for name, call in calls.items()}
    times, sustained = timing.milliseconds(replays), timing.milliseconds(replays, rounds=3, turn_ms=400)
    speeds = {name: 4 * length**2 * 2048 / (1 + is_causal) / ms / 1e9 for name, ms in times.items()}
    gains = {name: ms["bfloat16"] / ms["FP8"] for name, ms in (("gain", times), ("sustained gain", sustained))}
    error = relative_error(calls["FP8"](), calls["bfloat16"]())
    return {"head dim": dim, "causal": is_causal} | speeds | gains | {"error": error}


def packed(dim: int, length: int, is_causal: bool) -> Row:
    """The speed of equal packed sequences over that of the same batch."""
    batch = 16384 // length
    inputs = contest.random_inputs(batch, length, *[(2048 // dim, dim)] * 3, dtype=torch.bfloat16)
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length

    def as_packed(*tensors: Tensor) -> Tensor:
        flat = (x.transpose(1, 2).flatten(0, 1) for x in tensors)
        out = compiled_attn.flash_varlen(*flat, starts, starts, is_causal=is_causal)
        return out.unflatten(0, (batch, length)).transpose(1, 2)

    times = contest.run({OURS: as_packed, "dense": contest.ours(is_causal=is_causal)}, inputs)
    ratios = {name: ms["dense"] / ms[OURS] for name, ms in zip(("forward", "backward"), times, strict=True)}
    return {"head dim": dim, "length": length, "causal": is_causal} | ratios


def packed_under_mask(name: str, is_visible: Callable[[Tensor, Tensor], Tensor]) -> Row:
    """Milliseconds for four sequences of 4,096, as a batch and packed, under the same dense mask."""
    batch, length = 4, 4096
    inputs = contest.random_inputs(batch, length, *[(16, DIM)] * 3, dtype=torch.bfloat16)
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length
    position = torch.arange(length, device="cuda")
    mask = is_visible(position[:, None], position).repeat(batch, 1, 1, 1)

    def as_packed(*tensors: Tensor) -> Tensor:
        flat = (x.transpose(1, 2).flatten(0, 1) for x in tensors)
        out = compiled_attn.flash_varlen(*flat, starts, starts, attn_mask=mask)
        return out.unflatten(0, (batch, length)).transpose(1, 2)

    forward, backward = contest.run({OURS: as_packed, "dense": contest.ours(attn_mask=mask)}, inputs)
    times = {"packed forward": forward[OURS], "dense forward": forward["dense"]}
    return {"mask": name} | times | {"packed backward": backward[OURS], "dense backward": backward["dense"]}


def tables() -> Iterator[tuple[str, list[Row]]]:
    batches = {f"{batch} x {length:,}": [length] * batch for batch, length in ((1, 32768), (16, 8192), (128, 2048))}
    batches["32,768 and 15 x 2,048"] = [32768, *[2048] * 15]
    yield "decoding", [decoding(*batch) for batch in batches.items()]
    yield "fp8", [fp8_prefill(dim, is_causal) for dim in (128, 256) for is_causal in (False, True)]
    shapes = (64, 1024, True), (128, 1024, True), (128, 4096, False), (128, 4096, True), (256, 4096, True)
    yield "packed", [packed(*shape) for shape in shapes]
    yield "packed_masks", [packed_under_mask(*mask) for mask in MASKS.items()]


if __name__ == "__main__":
    options = report.parser_for("serving", __doc__).parse_args()
    for name, rows in tables():
        report.write(rows, Path(f"{options.out}_{name}"))
