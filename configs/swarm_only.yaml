# Swarm steps alone, with no gradient and no data: textbook PSO on a function with many local minima. Its minimum is 0.
seed_everything: 0
model:
  model:
    class_path: lightning_particles.demos.Rastrigin
    init_args:
      dimensions: 5
  particles: 64
  gradient: false
  init: uniform
  param_config:
    x: {bounds: [-5.12, 5.12]}
  rule:
    class_path: PSO
    init_args:
      textbook: true
      inertia: {start: 0.9, end: 0.4, steps: 400} # a Schedule: explore first, settle later
      cognitive: 1.49
      social: 1.49
trainer:
  accelerator: cpu
  devices: 1
  max_steps: 500
  default_root_dir: runs/swarm_only
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
      init_args:
        every_n_swarm_steps: 10
    - class_path: lightning_particles.SpeciesConfigLogger
