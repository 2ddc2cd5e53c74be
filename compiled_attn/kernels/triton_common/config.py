"""The configurations that the Triton kernels are compiled for."""

from __future__ import annotations

from typing import NamedTuple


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
