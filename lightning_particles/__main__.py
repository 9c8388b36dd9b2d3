"""`python -m lightning_particles` is the `lightning-particles` command."""

from lightning_particles.cli import main

if __name__ == "__main__":
    main()
