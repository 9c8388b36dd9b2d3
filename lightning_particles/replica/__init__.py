"""One copy of the user's module: its Trainer proxy in the Trainer, and its state."""
