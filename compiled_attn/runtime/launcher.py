"""Launchers: straight-line Python that is printed once for a family of calls, and then runs them with no planning.

A family is the calls that differ only in their numbers, such as lengths, strides, windows and scales. Its first
launcher holds those as constants. A number that turns out to vary is read at run time from then on.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from compiled_attn.problem.layout import ALIGNMENT, Layout
from compiled_attn.runtime.faults import FAULT_WORD, fault_word
from compiled_attn.runtime.launch import BoundProgram, HostCall, Pointer
from compiled_attn.runtime.tracing import Line, Trace, Traced
from compiled_attn.torch_internals import eager

# Gives None if its guards fail.
Launcher = Callable[..., Any]

_MOST_FAMILIES, _MOST_IN_A_FAMILY = 512, 64
# So many are tried before a call's family is looked up, which takes as long as running one.
_RECENT = 4
_SEQUENCES = tuple, list


@dataclass
class _Family:
    first_numbers: Sequence[float]
    varying: frozenset[int] = frozenset()  # places among the numbers
    # One for each way in which planning's comparisons have fallen.
    launchers: collections.deque[Launcher] = field(default_factory=lambda: collections.deque(maxlen=_MOST_IN_A_FAMILY))


class Launchers:
    """Calls of this run what `describe` gives for their arguments, which are tensors, numbers and records of them.

    `describe` gets a `Layout` for each tensor, and must depend on nothing but its arguments. It gives a
    `BoundProgram`, or else a record of numbers and constants, which is then the call's result.
    """

    _all: ClassVar[list[Launchers]] = []

    def __init__(self, describe: Callable[..., Any]) -> None:
        self._describe = describe
        self._families: collections.OrderedDict[Hashable, _Family] = collections.OrderedDict()
        self._recent: Sequence[Launcher] = ()
        self._all.append(self)

    def __call__(self, *args: Any) -> Any:
        for launcher in self._recent:
            if (results := launcher(*args)) is not None:
                return results
        numbers: list[float] = []
        key = _family_of(args, numbers)
        family = self._families.pop(key, None) or _Family(numbers)
        self._families[key] = family
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        for launcher in self._candidates(family, args, numbers):
            if (results := launcher(*args)) is not None:
                self._recent = (launcher, *self._recent[: _RECENT - 1])
                return results
        raise AssertionError("a launcher refused the call that it was printed for")

    def _candidates(self, family: _Family, args: Sequence[Any], numbers: Sequence[float]) -> Iterator[Launcher]:
        yield from tuple(family.launchers)
        changed = (place for place, first in enumerate(family.first_numbers) if numbers[place] != first)
        varying = family.varying.union(changed)
        launcher = _Printer(varying).launcher(self._describe, args)
        if varying != family.varying:
            family.varying = varying
            family.launchers.clear()
        family.launchers.appendleft(launcher)
        yield launcher

    @classmethod
    def forget(cls) -> None:
        """For whoever changes the tuning tables."""
        for each in cls._all:
            each._families.clear()
            each._recent = ()


def _family_of(value: Any, numbers: list[float]) -> Any:
    """All of `value` but its numbers, which are added to `numbers` in the order that `_Printer` reads them."""
    if isinstance(value, Tensor):
        numbers += (*value.shape, *value.stride())
        return value.dtype, value.device, value.ndim, value.data_ptr() % ALIGNMENT == 0
    if isinstance(value, tuple | list):
        return _record_type(value), *[_family_of(each, numbers) for each in value]
    if type(value) in (int, float):
        numbers.append(value)
        return type(value)
    return value


def _record_type(value: Sequence[Any]) -> Any:
    return type(value) if hasattr(value, "_fields") else None


class _Printer:
    def __init__(self, varying: Collection[int]) -> None:
        self._varying, self._numbers_read = varying, 0
        self._trace = Trace()
        # Tensors are read last, since a call of another family mostly fails a cheaper guard.
        self._reading_records: list[Line] = []
        self._reading_tensors: list[Line] = []
        self._addresses: set[str] = set()

    def launcher(self, describe: Callable[..., Any], args: Sequence[Any]) -> Launcher:
        parameters = [f"arg{index}" for index in range(len(args))]
        described = describe(*map(self._read, parameters, args))
        body = self._run(described, parameters) if isinstance(described, BoundProgram) else self._give(described, [])
        lines = _needed([*self._reading_records, *self._reading_tensors, *self._trace.lines], body)
        statements = [f"{x.variable} = {x.code}" if x.variable else f"if not ({x.code}): return None" for x in lines]
        source = "\n    ".join([f"def launcher({', '.join(parameters)}):", *statements, *body])
        exec(compile(source, "<compiled_attn launcher>", "exec"), self._trace.scope)
        launcher = self._trace.scope["launcher"]
        launcher.source = source
        return launcher

    def _read(self, variable: str, value: Any) -> Any:
        """A stand-in for `value`, and the guards that a later call's is of its kind."""
        lines, spell = self._reading_records, self._trace.spell
        if isinstance(value, Tensor):
            lines.append(Line("", f"isinstance({variable}, {spell(Tensor)})"))
            return self._read_tensor(variable, value)
        if isinstance(value, tuple | list):
            record = _record_type(value)
            fields = [f"{variable}_{name}" for name in (record._fields if record else range(len(value)))]
            is_as_long = f"isinstance({variable}, {spell(_SEQUENCES)}) and len({variable}) == {len(value)}"
            is_alike = f"type({variable}) is {spell(record)}" if record else is_as_long
            lines += [Line("", is_alike), Line(f"[{', '.join(fields)}]", variable)]
            return (record._make if record else tuple)(map(self._read, fields, value))
        if type(value) in (int, float):
            lines.append(Line("", f"type({variable}) is {type(value).__name__}"))
            return self._read_number(variable, value, lines)
        lines.append(Line("", f"{variable} {'is' if value is None or type(value) is bool else '=='} {spell(value)}"))
        return value

    def _read_tensor(self, variable: str, tensor: Tensor) -> Layout:
        lines, spell, is_aligned = self._reading_tensors, self._trace.spell, tensor.data_ptr() % ALIGNMENT == 0
        self._addresses.add(variable)
        lines += [
            Line("", f"{variable}.dtype is {spell(tensor.dtype)} and {variable}.device == {spell(tensor.device)}"),
            Line(f"{variable}_address", f"{variable}.data_ptr()"),
            Line("", f"{variable}_address % {ALIGNMENT} {'==' if is_aligned else '!='} 0"),
        ]
        shape = self._read_numbers(f"{variable}_size", f"{variable}.shape", tensor.shape)
        strides = self._read_numbers(f"{variable}_stride", f"{variable}.stride()", tensor.stride())
        return Layout(tensor.dtype, shape, strides, is_aligned, tensor.device, variable)

    def _read_numbers(self, variable: str, code: str, values: Sequence[int]) -> tuple[int, ...]:
        lines, first = self._reading_tensors, self._numbers_read
        if not any(place in self._varying for place in range(first, first + len(values))):
            self._numbers_read += len(values)
            lines.append(Line("", f"{code} == {tuple(values)}"))
            return tuple(values)
        names = [f"{variable}{dim}" for dim in range(len(values))]
        lines += [Line(variable, code), Line("", f"len({variable}) == {len(values)}")]
        lines.append(Line(f"[{', '.join(names)}]", variable))
        return tuple(self._read_number(name, value, lines) for name, value in zip(names, values, strict=True))

    def _read_number(self, variable: str, value: float, lines: list[Line]) -> Any:
        self._numbers_read += 1
        if self._numbers_read - 1 in self._varying or value != value:  # no guard would hold for NaN
            return self._trace.number(variable, value)
        lines.append(Line("", f"{variable} == {self._trace.spell(value)}"))
        return value

    def _run(self, program: BoundProgram, parameters: Sequence[str]) -> list[str]:
        body, spell = [], self._trace.spell
        self._trace.scope[FAULT_WORD.variable] = fault_word(program.device.type)
        if program.device.type == "cuda":
            body += [
                f"if {spell(eager.current_gpu)}() != {program.device.ordinal}:",
                f"    with {spell(torch.cuda.device)}({program.device.ordinal}):",
                f"        return launcher({', '.join(parameters)})",
            ]
        for call in program.calls:
            code = self._spell(call, body)
            body.append(f"{call.result.variable} = {code}" if call.result else code)
        return self._give(program.results, body)

    def _give(self, results: Any, body: list[str]) -> list[str]:
        code = self._spell(results, body)
        return [*body, f"return {code}"]

    def _spell(self, value: Any, body: list[str]) -> str:
        """A `Layout` stands for its tensor, and a `Pointer` for that one's address, which `body` may have to read."""
        spell = self._trace.spell
        if isinstance(value, Layout):
            return value.variable
        if isinstance(value, Pointer):
            assert value.tensor is not None
            if (variable := value.tensor.variable) not in self._addresses:
                self._addresses.add(variable)
                body.append(f"{variable}_address = {variable}.data_ptr()")
            return f"{variable}_address"
        if isinstance(value, HostCall):
            return f"{spell(value.function)}({', '.join(self._spell(arg, body) for arg in value.args)})"
        if not isinstance(value, tuple | list) or _is_constant(value):
            return spell(tuple(value) if type(value) is list else value)
        items = "".join(f"{self._spell(item, body)}, " for item in value)
        return f"{spell(record)}({items})" if (record := _record_type(value)) else f"({items})"


def _is_constant(value: Any) -> bool:
    if isinstance(value, Layout | Pointer | HostCall | Traced):
        return False
    return not isinstance(value, tuple | list) or all(map(_is_constant, value))


def _needed(lines: Sequence[Line], body: Sequence[str]) -> list[Line]:
    """Without the assignments that nothing reads."""
    names = re.compile(r"\w+").findall
    read, kept = set(names(" ".join(body))), []
    for line in reversed(lines):
        if not line.variable or read.intersection(names(line.variable)):
            read.update(names(line.code))
            kept.append(line)
    return kept[::-1]
