"""What the fitness is, and how weights are scored."""
