"""The configurations that the Ampere kernels are compiled for, and the shared memory that those take."""

from __future__ import annotations

from typing import Literal, NamedTuple

from compiled_attn.kernels.arguments import ROW_VECTORS
from compiled_attn.problem.device import Device
from compiled_attn.problem.layout import round_up

WARP_ROWS = 16  # of one strip
_NARROWEST_SLAB = 32
_SMALL_MEMBER_BYTES = 128  # of the work item, or of an empty array, as a tile's alignment rounds them up


class AmpereTiles(NamedTuple):
    """The forward's."""

    queries: int
    keys: int
    warps: int
    stages: int = 1
    held_columns: int = 0  # of the queries, in registers

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        queries = _tile_bytes(self.queries, max(head_dim - self.held_columns, 0)) or _SMALL_MEMBER_BYTES
        return queries + self.stages * _tile_bytes(self.keys, head_dim, value_dim)


class AmperePass(NamedTuple):
    """One kernel of the backward. "qkv" does everything. The others use no atomics."""

    gradients: Literal["qkv", "kv", "q"]
    stationary_rows: int
    streamed_rows: int
    scored_rows: int  # of the streamed ones, by one warp at a time
    warps: int
    stages: int = 1
    shares_rows: bool = False  # whether two warps have the same rows, and half of the gradients' columns each
    held_columns: int = 0  # of the stationary values, or of the output's gradient, in registers

    @property
    def kv_stationary(self) -> bool:
        return self.gradients != "q"

    @property
    def sums_queries(self) -> bool:
        return self.gradients == "qkv"

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        stationary, streamed = self.stationary_rows, self.stages * self.streamed_rows
        statistics = (streamed if self.kv_stationary else stationary) * ROW_VECTORS * 4
        stores = (self.sums_queries or self.shares_rows) * self.stages + self.shares_rows
        scores = stores * _tile_bytes(stationary, self.streamed_rows)
        own = _tile_bytes(stationary, head_dim, max(value_dim - self.held_columns, 0))
        return own + _tile_bytes(streamed, head_dim, value_dim) + statistics + _SMALL_MEMBER_BYTES + scores


def architecture_of(device: Device) -> str:
    """As NVRTC names it."""
    return device.arch.replace("sm", "sm_")


def _tile_bytes(rows: int, *widths: int) -> int:
    return sum(rows * round_up(width, _NARROWEST_SLAB) * 2 for width in widths)
