"""The public attention ops, and the direct path from their Python functions to the kernels.

For a call that no mode, subclass, transform, tracer or gradient concerns, one printed launcher does all that the op
would: it checks the arguments, and launches the append, the tile map and the forward.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_attn.kernels import choice, dispatch, table_values
from compiled_attn.kernels.steps import run
from compiled_attn.ops import appending, core
from compiled_attn.ops.arguments import autocast_dtype, draw_seed
from compiled_attn.ops.registration import CompositeOp
from compiled_attn.ops.request import Request, numbers_of
from compiled_attn.ops.transforms import is_differentiated
from compiled_attn.problem.call import map_tensors
from compiled_attn.problem.layout import RANK, Layout
from compiled_attn.problem.pose import allows_tf32, has_tile_map, masks_of
from compiled_attn.runtime import faults
from compiled_attn.runtime.launch import BoundProgram, HostCall
from compiled_attn.runtime.launcher import Launchers
from compiled_attn.torch_internals import eager
from compiled_attn.torch_internals.compiler import hidden_from_dynamo

# The Python types that the dispatcher would hand on as they are, for each type of a schema.
_PLAIN_TYPES = {
    "Tensor": (Tensor, torch.nn.Parameter),
    "float": (float, int),
    "int": (int,),
    "bool": (bool,),
    "str": (str,),
}
# What a launcher gives for a call that it must leave to the op's function.
_DECLINED = ()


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
        self._read, self._with_lse, self._launchers = read, with_lse, Launchers(self._describe)
        self._keywords = tuple(argument.name for argument in declared if argument.kwarg_only)
        self._positional = len(declared) - len(self._keywords)
        self._has_tables = any(argument.name == "cu_seqlens_q" for argument in declared)
        self._tensor_getter = functools.lru_cache(maxsize=256)(functools.partial(_tensor_getter, declared))

    def __call__(self, *args: Any, out: Tensor | None = None) -> Any:
        """It takes every argument by its position. The first result may be `out`, and otherwise the caller copies."""
        is_watched = torch.compiler.is_compiling() or eager.is_torch_function_mode_enabled()
        if not is_watched and (results := self._directly(args, out)) is not None:
            return results
        keywords = dict(zip(self._keywords, args[self._positional :], strict=True))
        return self.op(*args[: self._positional], **keywords)

    @hidden_from_dynamo
    def _directly(self, args: tuple[Any, ...], out: Tensor | None) -> Any:
        """None if the dispatcher must check or convert an argument."""
        if (get_tensors := self._tensor_getter(*map(type, args))) is None:
            return None
        tensors, query = get_tensors(args) if out is None else (*get_tensors(args), out), args[0]
        needs_autograd = is_differentiated(tensors) or (self._has_tables and appending.are_gradients_awaited())
        if needs_autograd or not eager.are_ordinary(tensors):
            return self.function(*args)
        faults.raise_reported(device := query.device)
        is_checked = self._has_tables and table_values.are_checked(device)
        settings = autocast_dtype(query), choice.forced_kernel(), allows_tf32(query.dtype), is_checked
        results = self._launchers(out, *settings, *args)
        return self.function(*args) if results is _DECLINED else results

    def _describe(
        self, out: Layout | None, cast_to: Any, kernel: str | None, allow_tf32: bool, is_checked: bool, *args: Any
    ) -> BoundProgram | tuple[()]:
        request = self._read(*args)
        needs_cast = cast_to is not None and any(layout.dtype != cast_to for layout in request[:3])
        if needs_cast or request.query.ndim > RANK or not (numbers := numbers_of(request)):
            return _DECLINED
        call, append, device = request.call(numbers), request.append, request.query.device
        calls = [HostCall(dispatch.check_values, (call, append))] if is_checked else []

        buffers: list[Layout] = []

        def results_of(program: BoundProgram) -> Any:
            buffers.extend(program.buffers)
            calls.extend(program.calls)
            return map_tensors(lambda layout: layout._replace(device=device), program.results)

        if call.dropout_p:
            call = call._replace(seed=Layout(torch.int64, (), (), device=device, variable="seed"))
            calls.append(HostCall(draw_seed, (device,), call.seed))
        if append is not None:
            if not (program := run.append_program(append, kernel)).has_kernels:
                return _DECLINED
            call = call.after(append, *results_of(program))
            calls.append(HostCall(torch.autograd.graph.increment_version, (append[:2],)))
        if has_tile_map(call):
            if not (program := run.tile_map_program(masks_of(call), kernel)).has_kernels:
                return _DECLINED
            call = call._replace(tile_map=results_of(program))
        if out is not None:
            calls.append(HostCall(torch.autograd.graph.increment_version, (out,)))
        target = out.transpose(0, 1).unsqueeze(0) if out and request.is_packed else out
        if not (program := dispatch.describe_forward(call, kernel, allow_tf32, target)).has_kernels:
            return _DECLINED
        result, row_max, log_sum = request.with_public_axes(results_of(program))
        result = out if program.results[0] is target else result
        results = (result, HostCall(operator.add, (row_max, log_sum))) if self._with_lse else result
        return BoundProgram(program.device, buffers, calls, results, core.attention_forward.name)


def _tensor_getter(declared: Sequence[Any], *types: type) -> Callable[[Sequence[Any]], Any] | None:
    """What picks the tensors from arguments of these types, if they are all plain."""

    def is_plain(kind: Any, given: type) -> bool:
        if isinstance(kind, torch.OptionalType):
            return given is type(None) or is_plain(kind.getElementType(), given)
        return given in _PLAIN_TYPES.get(str(kind), ())

    if not all(is_plain(argument.type, given) for argument, given in zip(declared, types, strict=True)):
        return None
    return operator.itemgetter(*(place for place, given in enumerate(types) if issubclass(given, Tensor)))
