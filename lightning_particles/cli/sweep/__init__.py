"""The `sweep` command: one fit for each trial of an Optuna study. It has no Python API."""
