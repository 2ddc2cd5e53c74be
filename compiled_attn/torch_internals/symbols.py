"""torch's additions to sympy, in which it writes symbolic sizes."""

from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["FloorDiv", "Max", "Min", "Mod", "ValueRanges", "bound_sympy", "int_oo"]
