"""One call without its data: its layouts, its addressing, and the checks that it must pass."""
