# Gradient steps alone: eight independent models from different starts, of which the best is kept.
seed_everything: 0
model:
  model: lightning_particles.demos.Classifier
  particles: 8
  rule: null
  init: reset
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  devices: 1
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/gradient_only
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
