"""The ops that users call, from their Python functions down to a call of the core ops."""
