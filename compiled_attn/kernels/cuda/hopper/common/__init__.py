"""What Hopper's forwards and backwards share."""
