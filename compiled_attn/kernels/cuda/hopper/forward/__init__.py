"""Hopper's forwards: for 16 bits, for FP8 and for latent attention, each of which can serve."""
