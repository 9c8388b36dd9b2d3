"""`demo`: fit the digits config, and test its best model."""

import shlex
import sys
from importlib.resources import files
from pathlib import Path

from lightning_particles.cli.training import SwarmCLI


def run(command: str, args: list[str]) -> None:
    cli = SwarmCLI(command, ["--config", str(files("lightning_particles.demos") / "digits.yaml"), *args])
    cli.launch()
    (metrics,) = cli.trainer.test(cli.model, datamodule=cli.datamodule, verbose=False)
    if cli.trainer.is_global_zero:
        if "test/acc" in metrics:
            print(f"Test accuracy of the best model: {metrics['test/acc']:.2%}")
        print(f"See the run with: {tensorboard_command(cli.trainer.default_root_dir)}")


def tensorboard_command(folder: str | Path) -> str:
    # `make demo` leaves its environment unactivated, so name the program that lies beside this Python.
    program = Path(sys.executable).with_name("tensorboard")
    if program.is_relative_to(Path.cwd()):
        program = program.relative_to(Path.cwd())
    name = str(program) if program.exists() else "tensorboard"
    return shlex.join([name, "--logdir", str(folder), "--host", "127.0.0.1", "--load_fast=false"])
