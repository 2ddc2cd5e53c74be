"""The Triton kernels, for any GPU that Triton supports."""
