"""The back ends that are written in CUDA. `common/` has the headers that do not depend on a chip."""
