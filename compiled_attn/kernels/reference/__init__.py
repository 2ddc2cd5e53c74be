"""The reference kernel: plain PyTorch in blocks of queries, for any device and dtype."""
