"""The configurations that kernels are compiled for."""

from __future__ import annotations

from typing import Literal, NamedTuple


class HopperTiles(NamedTuple):
    """The forward's."""

    queries: int  # 64 per warpgroup
    keys: int
    holds_queries: bool = False  # in registers


class HopperPass(NamedTuple):
    """One kernel of the backward. "qkv" does everything; the others each score anew, and use no atomics."""

    gradients: Literal["qkv", "kv", "k", "v", "q"]
    visit_rows: int
    stages: int = 2
    own_rows: int = 128

    @property
    def owns_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def results(self) -> tuple[str, ...]:
        """The inputs whose gradients it keeps in registers."""
        return {"q": ("query",), "k": ("key",), "v": ("value",)}.get(self.gradients, ("key", "value"))

    @property
    def sums_queries(self) -> bool:
        return self.gradients == "qkv"


class DecodeTiles(NamedTuple):
    """A row is one query of one head, and a tile's rows share their key head."""

    rows: int
    keys: int  # of a step, which in the Hopper kernel each warp takes by itself
    warps: int
    residents: int  # blocks that share a multiprocessor
    stages: int = 1


class TritonTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class TritonConfig(NamedTuple):
    forward: TritonTiles
    query_gradient: TritonTiles
    key_gradient: TritonTiles
    tensor_gradient: TritonTiles
