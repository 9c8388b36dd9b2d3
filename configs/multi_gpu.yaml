# 64 particles, split over all GPUs of one machine. For several machines, set trainer.num_nodes.
# A team that spans GPUs sends gradients in every step, as DDP does. With 'rule: PSO' only swarm steps send weights.
seed_everything: 0
model:
  model:
    class_path: lightning_particles.demos.Classifier
    init_args:
      width: 256
  particles: 64
data:
  class_path: lightning_particles.demos.DigitsDataModule
trainer:
  accelerator: gpu
  strategy: particle_ddp
  devices: -1
  max_epochs: 20
  log_every_n_steps: 8
  default_root_dir: runs/multi_gpu
  callbacks:
    - class_path: lightning_particles.SwarmMonitor
    - class_path: lightning_particles.SpeciesConfigLogger
