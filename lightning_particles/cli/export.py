"""`export`: a swarm's best model, as a checkpoint of the model's own class."""

import argparse
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from lightning_particles.cli.errors import PROGRAM, UsageError
from lightning_particles.replica.attributes import without_modes
from lightning_particles.swarm import checkpoint as files


def run(command: str, args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {command}",
        description="Write the best model for MyModel.load_from_checkpoint, which then needs no swarm.",
    )
    parser.add_argument("checkpoint", type=Path, help="a checkpoint of a swarm")
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--species", help="whose best to write (default: that of the overall best)")
    options = parser.parse_args(args)
    source, output = options.checkpoint, options.output
    if not source.is_file():
        raise UsageError(f"{str(source)!r} is not a file; pass a .ckpt that a fit wrote.")
    if output.is_dir() or (output.exists() and output.samefile(source)):
        raise UsageError(f"The output {str(output)!r} is a folder or the swarm's own checkpoint; name a new file.")
    try:
        checkpoint = files.read(source)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{str(source)!r} holds more than plain data. If you trust it, load it in Python with "
            "SwarmModule.load_from_checkpoint(..., weights_only=False), and save its best_module()."
        ) from error
    name, plain, notes = plain_checkpoint(checkpoint, options.species)
    files.SafeCheckpointIO().save_checkpoint(plain, output)
    print(f"Wrote the best of the species {name!r} to {output}.")
    for note in notes:
        print(note, file=sys.stderr)


def plain_checkpoint(checkpoint: Mapping[str, Any], species: str | None) -> tuple[str, dict[str, Any], list[str]]:
    """The species' name, its checkpoint, and a note for each thing that the checkpoint cannot hold."""
    name, weights, candidate = files.best_state(checkpoint, species)
    saved, notes = checkpoint[files.KEY], []
    plain = {key: checkpoint[key] for key in ("epoch", "global_step", "pytorch-lightning_version")}
    plain |= saved["faces"][name]["entries"] | {"state_dict": weights}
    arguments = saved["model_hyper_parameters"][name]
    searched = {key: value for key, value in candidate["hyperparameters"].items() if key in (arguments or ())}
    if arguments is None:
        notes.append("The model's arguments are not plain data; pass them to load_from_checkpoint.")
    elif arguments:
        plain[LightningModule.CHECKPOINT_HYPER_PARAMS_KEY] = arguments | searched
    lost = [path for path in without_modes(candidate["attributes"]) if path.removeprefix("hparams.") not in searched]
    if lost:
        notes.append(
            f"Training changed attributes that no state dict holds ({', '.join(lost[:5])}); "
            "lightning_particles.load_best restores those too."
        )
    return name, plain, notes
