"""Running the user's unmodified steps and hooks for many particles: in a loop, or vectorized."""
