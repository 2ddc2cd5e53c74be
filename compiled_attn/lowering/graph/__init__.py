"""Reads an FX graph as values, and adds nodes to it. Nothing here knows what attention is."""
