"""The fastest tiles on an NVIDIA H100 80GB HBM3. benchmarks/tune.py writes this file."""

from compiled_attn.kernels.triton_common.config import TritonConfig
from compiled_attn.kernels.triton_common.config import TritonTiles as Tiles

# fmt: off
# By bytes per element, head dim and workload.
CONFIGS: dict[tuple[int, int, str], TritonConfig] = {
    (2, 32, "plain"): TritonConfig(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2)),
    (2, 32, "heavy"): TritonConfig(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3), Tiles(64, 64, 4, 3)),
    (2, 64, "plain"): TritonConfig(Tiles(128, 64, 4, 3), Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2)),
    (2, 64, "heavy"): TritonConfig(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    (2, 128, "plain"): TritonConfig(Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 3), Tiles(64, 64, 4, 2)),
    (2, 128, "heavy"): TritonConfig(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 3), Tiles(128, 64, 8, 3)),
    (2, 256, "plain"): TritonConfig(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 2), Tiles(64, 64, 8, 2), Tiles(32, 32, 4, 1)),
    (2, 256, "heavy"): TritonConfig(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 2), Tiles(64, 64, 8, 2), Tiles(32, 32, 4, 1)),
    (2, 512, "plain"): TritonConfig(Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 4, 1)),
    (2, 512, "heavy"): TritonConfig(Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 4, 1)),
    (4, 32, "plain"): TritonConfig(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2), Tiles(32, 32, 4, 1)),
    (4, 32, "heavy"): TritonConfig(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2), Tiles(32, 32, 4, 1)),
    (4, 64, "plain"): TritonConfig(Tiles(128, 64, 8, 2), Tiles(128, 64, 8, 2), Tiles(64, 128, 8, 2), Tiles(32, 32, 4, 1)),
    (4, 64, "heavy"): TritonConfig(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2), Tiles(32, 32, 4, 1)),
    (4, 128, "plain"): TritonConfig(Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 1), Tiles(32, 32, 4, 1), Tiles(16, 16, 4, 1)),
    (4, 128, "heavy"): TritonConfig(Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 1), Tiles(32, 32, 4, 1), Tiles(16, 16, 4, 1)),
    (4, 256, "plain"): TritonConfig(Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
    (4, 256, "heavy"): TritonConfig(Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
}
