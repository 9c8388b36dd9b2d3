"""What the user and Lightning see: the module, the strategy and the checkpoint."""
