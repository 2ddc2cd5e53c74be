"""Lowers exported programs for runtimes that have no Python: AOTInductor and TensorRT."""
