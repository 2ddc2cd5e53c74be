"""Tile sizes, by device, element size and head dim."""

from __future__ import annotations

from typing import NamedTuple


class HopperTiles(NamedTuple):
    queries: int  # in the forward, 64 per warpgroup
    keys: int  # in the backward, likewise
    lazy_rescale: bool = False  # rescale the output only when a row's maximum has grown by 2^8
    stages: int = 2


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


# (head dim, workload). A "heavy" variant needs the registers that a third warpgroup would take.
HOPPER = {
    (64, "plain"): HopperTiles(192, 128, lazy_rescale=False),
    (64, "short rows"): HopperTiles(128, 128, lazy_rescale=False),
    (64, "heavy"): HopperTiles(128, 128, lazy_rescale=False),
    (128, "plain"): HopperTiles(128, 128, lazy_rescale=True),
    (128, "short rows"): HopperTiles(128, 128, lazy_rescale=True),
    (128, "heavy"): HopperTiles(128, 96, lazy_rescale=True),
    (256, "plain"): HopperTiles(128, 80, lazy_rescale=True),
    (256, "short rows"): HopperTiles(128, 80, lazy_rescale=True),
    (256, "heavy"): HopperTiles(128, 64, lazy_rescale=True),
}

# (head dim, whether the variant is at most a band). The gradients of a wider head do not fit in registers.
HOPPER_BACKWARD = {
    (64, True): HopperTiles(128, 128),
    (64, False): HopperTiles(64, 128),
    (128, True): HopperTiles(64, 128),
    (128, False): HopperTiles(64, 128),
}

_T = TritonTiles
# (bytes per element, head dim up to). Timed on Hopper.
TRITON_SM90 = {
    (2, 64): TritonConfig(_T(128, 64, 4, 3), _T(64, 64, 4, 3), _T(64, 64, 4, 3), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(128, 64, 8, 3), _T(128, 64, 8, 3), _T(64, 128, 8, 3), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(128, 64, 8, 2), _T(128, 32, 8, 2), _T(64, 64, 8, 2), _T(32, 32, 4, 1)),
    (4, 64): TritonConfig(_T(64, 32, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}

# Where a heavy variant is faster with other tiles.
TRITON_SM90_HEAVY = {
    (2, 64): TritonConfig(_T(64, 64, 4, 3), _T(64, 64, 4, 3), _T(32, 64, 4, 3), _T(64, 64, 4, 2)),
}

# Not timed: sized to fit the 64 KiB of shared memory that every supported GPU has.
TRITON_ELSEWHERE = {
    (2, 64): TritonConfig(_T(128, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 128): TritonConfig(_T(64, 64, 4, 2), _T(64, 32, 4, 2), _T(32, 64, 4, 2), _T(64, 64, 4, 2)),
    (2, 256): TritonConfig(_T(32, 32, 4, 2), _T(32, 16, 4, 1), _T(16, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 64): TritonConfig(_T(32, 32, 4, 2), _T(32, 32, 4, 1), _T(32, 32, 4, 1), _T(32, 32, 4, 1)),
    (4, 128): TritonConfig(_T(32, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
    (4, 256): TritonConfig(_T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1), _T(16, 16, 4, 1)),
}
