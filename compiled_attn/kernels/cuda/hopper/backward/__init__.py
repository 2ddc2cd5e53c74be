"""The passes of Hopper's backward."""
