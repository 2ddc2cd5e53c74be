"""`python -m compiled_attn --benchmark`: checks each GPU kernel on this card, and times it beside torch's."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import compiled_attn
from compiled_attn.diagnostics.accuracy import Attention, errors_of
from compiled_attn.diagnostics.bug_report import describe_machine, plain_problem
from compiled_attn.diagnostics.timing import milliseconds
from compiled_attn.kernels.backend import GpuBackend
from compiled_attn.kernels.plan import BACKENDS, plan

_DTYPE = torch.float16  # which every GPU has
_BATCH, _FEATURES, _LENGTH, _CHECKED_LENGTH = 2, 2048, 4096, 400


class Case(NamedTuple):
    name: str
    dim: int
    is_causal: bool = True
    documents: int = 1  # in each sequence; several make it a dense mask

    def visibility(self, length: int, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """It reads tensors only, so that FlexAttention compiles once for each head dim."""
        position = torch.arange(length, device=device)
        document = position * self.documents // length
        last_key = position if self.is_causal else torch.full_like(position, length)
        return lambda i, j: (document[i] == document[j]) & (j <= last_key[i])

    def mask(self, length: int, device: torch.device) -> Tensor:
        position = torch.arange(length, device=device)
        return self.visibility(length, device)(position[:, None], position)

    def options(self, length: int, device: torch.device) -> dict[str, Any]:
        return {"attn_mask": self.mask(length, device)} if self.documents > 1 else {"is_causal": self.is_causal}


CASES = Case("causal", 64), Case("full", 128, False), Case("causal", 128), Case("5 documents", 128, documents=5)


def benchmark() -> int:
    """Gives the exit status."""
    if not torch.cuda.is_available():
        print("compiled_attn: --benchmark needs a GPU, and torch finds none", file=sys.stderr)
        return 2
    return print_table(torch.device("cuda", torch.cuda.current_device()))


def print_table(device: torch.device) -> int:
    problem = plain_problem(_DTYPE, device)
    kernels = [name for name, each in BACKENDS.items() if isinstance(each, GpuBackend) and not each.refusal(problem)]
    print(describe_machine(device))
    print(f"Milliseconds for {_BATCH} sequences of {_LENGTH} tokens and {_FEATURES} features, in {_DTYPE}.")
    print(f"Without a choice, such calls run on {plan(problem).name}. Training is a forward and a backward.\n")
    names = [*kernels, "SDPA", "FlexAttention"]
    _print_row(["Mask", "Head dim", "Step", *names])
    _print_row(["---"] * (3 + len(names)))
    failures: dict[str, str] = {}
    for case in CASES:
        for step, times in _race(case, kernels, device, failures).items():
            _print_row([case.name, case.dim, step, *(f"{times[x]:.3f}" if x in times else "failed" for x in names)])
    print()
    for what, reason in failures.items():
        print(f"{what}: {reason}")
    if has_failed := any(what.split(",")[0] in kernels for what in failures):
        print("A kernel of compiled_attn's has failed. Please report this output.")
    elif kernels:
        print(f"The outputs and gradients of {' and '.join(kernels)} are as accurate as eager's.")
    return int(has_failed)


def _race(
    case: Case, kernels: list[str], device: torch.device, failures: dict[str, str]
) -> dict[str, dict[str, float]]:
    """By step and contender. One that raises or is wrong is not timed."""
    shape = 3, _BATCH, _LENGTH, _FEATURES // case.dim, case.dim
    inputs = [x.transpose(1, 2).requires_grad_() for x in torch.randn(shape, dtype=_DTYPE, device=device)]
    builders = {kernel: functools.partial(_checked, kernel) for kernel in kernels}
    forwards: dict[str, Callable[[], Tensor]] = {}
    for name, build in (builders | {"SDPA": _sdpa, "FlexAttention": _flex}).items():
        with _noting(failures, f"{name}, {case.name}, head dim {case.dim}"), compiled_attn.disable():
            forward = functools.partial(build(case, device), *inputs)
            _train(forward, inputs)
            forwards[name] = forward
    steps = {name: functools.partial(_train, forward, inputs) for name, forward in forwards.items()}
    with compiled_attn.disable():
        return {"forward": milliseconds(forwards, rounds=5), "training": milliseconds(steps, rounds=5)}


def _checked(kernel: Any, case: Case, device: torch.device) -> Attention:
    def attend(options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with compiled_attn.use_kernel(kernel):
            return compiled_attn.flash(query, key, value, **options)

    short, timed = (functools.partial(attend, case.options(length, device)) for length in (_CHECKED_LENGTH, _LENGTH))
    if not (errors := errors_of(short, case.mask(_CHECKED_LENGTH, device), case.dim, _DTYPE)).are_allowed:
        raise AssertionError(errors)
    return timed


def _sdpa(case: Case, device: torch.device) -> Attention:
    return functools.partial(F.scaled_dot_product_attention, **case.options(_LENGTH, device))


def _flex(case: Case, device: torch.device) -> Attention:
    is_visible = case.visibility(_LENGTH, device)
    blocks = create_block_mask(lambda b, h, i, j: is_visible(i, j), None, None, _LENGTH, _LENGTH, device)
    attend: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(attend, block_mask=blocks)


def _train(forward: Callable[[], Tensor], inputs: list[Tensor]) -> None:
    out = forward()
    torch.autograd.grad(out, inputs, out.detach())


@contextlib.contextmanager
def _noting(failures: dict[str, str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # on a card that nobody has tried, any contender may fail in any way
        failures[what] = f"{type(error).__name__}: {error}".splitlines()[0]


def _print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(f"{cell!s:13}" for cell in cells), "|", flush=True)
