"""The kernels, the choice among them, and their launches."""
