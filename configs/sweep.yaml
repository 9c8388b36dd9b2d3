# For 'lightning-particles sweep': the config of a fit, and the keys of it to search.
sweep:
  dir: runs/sweep
  sampler: tpe
  trials: 12
  pruner: median
  space:
    model.particles: [4, 8, 16]
    model.every_n_steps: [16, 32, 64]
    model.rule.social: {low: 0.1, high: 1}
    model.param_config.head.*.operational: [true, false]
    model.model.lr: {low: 1e-3, high: 3e-2, log: true}

seed_everything: 0
model:
  model: lightning_particles.demos.Classifier
  rule: PSO
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  devices: 1
  max_epochs: 10
  log_every_n_steps: 8
