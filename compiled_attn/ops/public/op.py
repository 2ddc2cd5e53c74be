"""The public attention ops, as their Python functions call them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.ops.public.arguments import FLOAT_OPTIONS
from compiled_attn.ops.public.checks import as_float
from compiled_attn.ops.public.direct import DirectPath
from compiled_attn.ops.public.request import Request
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.torch_internals import eager

# The Python types that the dispatcher would hand on as they are, for each type of a schema.
_PLAIN_TYPES = {
    "Tensor": (Tensor, torch.nn.Parameter),
    "float": (float, int),
    "int": (int,),
    "bool": (bool,),
    "str": (str,),
}


class PublicOp(CompositeOp):
    """`read` groups the op's arguments, and `attend` gives (out, row_max, log_sum) for them."""

    def __init__(
        self,
        name: str,
        arguments: str,
        read: Callable[..., Request],
        attend: Callable[..., Sequence[Tensor]],
        with_lse: bool,
    ) -> None:
        def function(*args: Any, append_op: Any = None, **keywords: Any) -> Any:
            request = read(*args, **keywords)
            out, row_max, log_sum = attend(request) if append_op is None else attend(request, append_op)
            return (out, row_max + log_sum) if with_lse else out

        results = "(Tensor, Tensor)" if with_lse else "Tensor"
        super().__init__(name + "_with_lse" * with_lse, f"({arguments}) -> {results}", function)
        declared = eager.schema_of(self.op).arguments
        self._keywords = tuple(argument.name for argument in declared if argument.kwarg_only)
        self._positional = len(declared) - len(self._keywords)
        self._floats = {place: x.name for place, x in enumerate(declared) if x.name in FLOAT_OPTIONS}
        self._are_plain = functools.lru_cache(maxsize=256)(functools.partial(_are_plain, declared))
        has_tables = any(argument.name == "cu_seqlens_q" for argument in declared)
        self._direct_path = DirectPath(read, self._admits, with_lse, has_tables)

    def __call__(self, *args: Any, out: Tensor | None = None) -> Any:
        """It takes every argument by its position. The first result may be `out`, and otherwise the caller copies."""
        if not (torch.compiler.is_compiling() or eager.is_torch_function_mode_enabled()):
            if (results := self._direct_path(args, out)) is not None:
                return results
            if self._admits(args):
                return self.function(*args)
        args = tuple(as_float(self._floats[at], x) if at in self._floats else x for at, x in enumerate(args))
        keywords = dict(zip(self._keywords, args[self._positional :], strict=True))
        return self.op(*args[: self._positional], **keywords)

    def _admits(self, args: Sequence[Any]) -> bool:
        """False if the dispatcher must check or convert an argument."""
        return self._are_plain(*map(type, args))


def _are_plain(declared: Sequence[Any], *types: type) -> bool:
    def is_plain(kind: Any, given: type) -> bool:
        if isinstance(kind, torch.OptionalType):
            return given is type(None) or is_plain(kind.getElementType(), given)
        return given in _PLAIN_TYPES.get(str(kind), ())

    return all(is_plain(argument.type, given) for argument, given in zip(declared, types, strict=True))
