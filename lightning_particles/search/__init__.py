"""Hyperparameters that each particle carries."""
