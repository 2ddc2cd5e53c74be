"""Finds attention that is written out as two products and a softmax.

`match.py` starts from the softmax. It goes forward through `weights.py` and `average.py` to the product with the
values, and back through `chain.py` to that of the queries and the keys.
"""
