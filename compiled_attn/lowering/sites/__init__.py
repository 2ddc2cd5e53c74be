"""Finds each way to ask for attention in a graph, and describes it as a `Site`."""
