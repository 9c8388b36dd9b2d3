# Two architectures in one fit, each with its own size and rule, on two CPU ranks. The better one is the result.
seed_everything: 0
model:
  model:
    wide:
      class_path: lightning_particles.demos.Classifier
      init_args: {width: 128, depth: 1}
    deep:
      class_path: lightning_particles.demos.Classifier
      init_args: {width: 48, depth: 3}
  particles: {wide: 6, deep: 10}
  rule:
    wide: PSO
    deep:
      class_path: PullToMean
      init_args: {strength: 0.5}
  every_n_steps: 32
  param_config:
    head.*: {operational: false} # each particle keeps its own last layer, which only gradients move
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  accelerator: cpu
  strategy: particle_ddp
  devices: 2
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/species
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
