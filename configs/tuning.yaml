# Train and tune in one fit: each particle carries its own learning rate, weight decay, dropout and width.
seed_everything: 0
model:
  model: lightning_particles.demos.Classifier
  particles: 16
  rule: PBT
  every_n_steps: 64
  search:
    lr:
      class_path: LogUniform
      init_args: {low: 1e-4, high: 1e-1}
    weight_decay:
      class_path: LogUniform
      init_args: {low: 1e-4, high: 1}
    dropout:
      class_path: Uniform
      init_args: {low: 0, high: 0.5}
    width: [32, 128]
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  devices: 1
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/tuning
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
