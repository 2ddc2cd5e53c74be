"""What all kernels in Triton's language share, whether they are steps or the Triton back end's."""
