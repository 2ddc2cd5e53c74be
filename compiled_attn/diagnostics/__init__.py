"""What `python -m compiled_attn` prints about a machine, when it is given no program."""
