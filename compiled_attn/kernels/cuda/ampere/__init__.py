"""The kernels for GPUs that have mma.sync and cp.async, but neither wgmma nor TMA."""
