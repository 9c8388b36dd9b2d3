"""Stacked storage, the shard and its collectives, and keyed randomness. This subpackage needs PyTorch only."""
