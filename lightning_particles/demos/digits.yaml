# The default rule, on two CPU ranks: 16 particles pool their gradients in two teams, which PSO moves.
seed_everything: 0
model:
  model:
    class_path: lightning_particles.demos.Classifier
    init_args:
      width: 128
      dropout: 0.2
      lr: 1e-2
  particles: 16
  fitness: val/loss
data:
  class_path: lightning_particles.demos.DigitsDataModule
  init_args:
    batch_size: 64
trainer:
  accelerator: cpu
  strategy: particle_ddp
  devices: 2
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/digits
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
