"""The Hopper kernel: CUDA C++ with TMA, wgmma and warp specialisation, compiled at first use by NVRTC."""
