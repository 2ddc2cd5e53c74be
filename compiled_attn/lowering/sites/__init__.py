"""Finds each way to ask for attention in a graph, and describes it as a `Site`.

`written_out/`, `sdpa.py`, `flex.py` and `varlen.py` each find one way. The other modules serve several of them.
"""
