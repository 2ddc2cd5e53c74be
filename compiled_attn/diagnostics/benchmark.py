"""`python -m compiled_attn --benchmark`: checks each GPU kernel on this card, and times it beside torch's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import compiled_attn
from compiled_attn.diagnostics.accuracy import Attention, check_accuracy
from compiled_attn.diagnostics.machine import defaults_first, device_name, installed_version, plain_problem
from compiled_attn.diagnostics.timing import milliseconds
from compiled_attn.kernels.backend import GpuBackend
from compiled_attn.kernels.plan import plan

_DTYPE = torch.float16  # which every GPU has
_BATCH, _FEATURES, _LENGTH = 2, 2048, 4096


class Case(NamedTuple):
    name: str
    dim: int
    is_causal: bool = True
    documents: int = 1  # in each sequence; several make it a dense mask

    def visibility(self, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """It reads tensors only, so that FlexAttention compiles once for each head dim."""
        position = torch.arange(_LENGTH, device=device)
        document = position * self.documents // _LENGTH
        last_key = position if self.is_causal else torch.full_like(position, _LENGTH)
        return lambda i, j: (document[i] == document[j]) & (j <= last_key[i])

    def mask(self, device: torch.device) -> Tensor:
        position = torch.arange(_LENGTH, device=device)
        return self.visibility(device)(position[:, None], position)

    def options(self, device: torch.device) -> dict[str, Any]:
        return {"attn_mask": self.mask(device)} if self.documents > 1 else {"is_causal": self.is_causal}


CASES = Case("causal", 64), Case("full", 128, False), Case("causal", 128), Case("5 documents", 128, documents=5)


def benchmark() -> int:
    """Gives the exit status."""
    if not torch.cuda.is_available():
        print("compiled_attn: --benchmark needs a GPU, and torch finds none", file=sys.stderr)
        return 2
    return print_table(torch.device("cuda", torch.cuda.current_device()))


def print_table(device: torch.device) -> int:
    problem = plain_problem(_DTYPE, device)
    backends = defaults_first(device).values()
    kernels = [each.name for each in backends if isinstance(each, GpuBackend) and not each.refusal(problem)]
    versions = (f"{package} {installed_version(package)}" for package in ("compiled-attn", "torch", "triton"))
    print(device_name(device), *versions, sep=", ")
    print(f"Milliseconds for {_BATCH} sequences of {_LENGTH} tokens and {_FEATURES} features, in {_DTYPE}.")
    print(f"Without a choice, such calls run on {plan(problem).name}. Training is a forward and a backward.\n")
    names = [*kernels, "SDPA", "FlexAttention"]
    _print_row(["Mask", "Head dim", "Step", *names])
    _print_row(["---"] * (3 + len(names)))
    has_failed = False
    with compiled_attn.disable():  # or FlexAttention would run on our kernels
        for case in CASES:
            for step, times in _race(case, kernels, device).items():
                _print_row([case.name, case.dim, step, *(f"{times[x]:.3f}" if x in times else "failed" for x in names)])
                has_failed |= not times.keys() >= set(kernels)
    if has_failed:
        print("\nA kernel of compiled_attn's has failed. Please report this output.")
    elif kernels:
        print(f"\nThe outputs and gradients of {' and '.join(kernels)} are as accurate as eager's.")
    return int(has_failed)


def _race(case: Case, kernels: list[str], device: torch.device) -> dict[str, dict[str, float]]:
    """By step and contender. One that raises or is wrong is not timed."""
    shape = 3, _BATCH, _LENGTH, _FEATURES // case.dim, case.dim
    inputs = [x.transpose(1, 2).requires_grad_() for x in torch.randn(shape, dtype=_DTYPE, device=device)]
    builders = {kernel: functools.partial(_ours, kernel) for kernel in kernels}
    forwards: dict[str, Callable[[], Tensor]] = {}
    for name, build in (builders | {"SDPA": _sdpa, "FlexAttention": _flex}).items():
        try:
            attend = build(case, device)
            forward = functools.partial(attend, *inputs)
            _train(forward, inputs)[0].sum().item()  # waits, so that a crash is not blamed on the next
            if name in kernels:
                check_accuracy(attend, inputs, case.mask(device), heads=(-1, -1))
            forwards[name] = forward
        except Exception as error:  # on a card that nobody has tried, any contender may fail in any way
            print(f"{name}, {case.name}, head dim {case.dim}: {error!r:.300}", file=sys.stderr, flush=True)
    steps = {name: functools.partial(_train, forward, inputs) for name, forward in forwards.items()}
    return {"forward": milliseconds(forwards, rounds=5), "training": milliseconds(steps, rounds=5)}


def _ours(kernel: Any, case: Case, device: torch.device) -> Attention:
    return compiled_attn.use_kernel(kernel)(functools.partial(compiled_attn.flash, **case.options(device)))


def _sdpa(case: Case, device: torch.device) -> Attention:
    return functools.partial(F.scaled_dot_product_attention, **case.options(device))


def _flex(case: Case, device: torch.device) -> Attention:
    is_visible = case.visibility(device)
    blocks = create_block_mask(lambda b, h, i, j: is_visible(i, j), None, None, _LENGTH, _LENGTH, device)
    attend: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(attend, block_mask=blocks)


def _train(forward: Callable[[], Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    out = forward()
    return torch.autograd.grad(out, inputs, out.detach())


def _print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(f"{cell!s:13}" for cell in cells), "|", flush=True)
