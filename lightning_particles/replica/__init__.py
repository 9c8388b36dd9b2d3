"""One copy of the user's module: its seat in the Trainer, and its state."""
