# Four teams of four particles try four rates. The worse two join the better two, which PSO then moves.
seed_everything: 0
model:
  model: lightning_particles.demos.Classifier
  particles: 16
  team_size: 4
  rule:
    class_path: Halving
    init_args: {teams: 2}
  search:
    lr:
      class_path: LogUniform
      init_args: {low: 1e-3, high: 1e-1}
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  devices: 1
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/teams
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
