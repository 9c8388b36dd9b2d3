"""`export`: a swarm's best model, as a checkpoint of the model's own class."""

import argparse
import pickle
import sys
from pathlib import Path

from lightning_particles.checkpoint import files
from lightning_particles.checkpoint.best import stored_bests
from lightning_particles.cli.errors import PROGRAM, UsageError


def run(command: str, args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {command}",
        description="Write the best model for MyModel.load_from_checkpoint, which then needs no swarm.",
    )
    parser.add_argument("checkpoint", type=Path, help="a checkpoint of a swarm")
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--species", help="whose best to write (default: that of the overall best)")
    parser.add_argument("--ensemble", action="store_true", help="write every island's best, the fittest as OUTPUT-0")
    parser.add_argument(
        "--weights_only",
        type=str.lower,
        choices=("true", "false"),
        default="true",
        help="false also reads objects, which can run any code; use it only for a file that you trust",
    )
    options = parser.parse_args(args)
    source, output = options.checkpoint.expanduser(), options.output.expanduser()
    if not source.is_file() and not files.is_distributed(source):
        raise UsageError(f"{str(source)!r} is not a file; pass a .ckpt that a fit wrote.")
    if output.is_dir():
        raise UsageError(f"The output {str(output)!r} is a folder; name a new file.")
    trusted = options.weights_only == "false"
    try:
        bests = stored_bests(files.read(source, not trusted), options.species, trusted)
    except pickle.UnpicklingError as error:
        remedy = "It is no checkpoint." if trusted else "If you trust it, pass --weights_only false."
        raise UsageError(f"{str(source)!r} holds more than plain data. {remedy}") from error
    if options.ensemble:
        members = {output.with_stem(f"{output.stem}-{place}"): best for place, best in enumerate(bests)}
    else:
        members = {output: bests[0]}
    own_file = source / files.COMMON if source.is_dir() else source
    if any(path.is_dir() or (path.exists() and path.samefile(own_file)) for path in members):
        raise UsageError(f"The output {str(output)!r} is a folder or the swarm's own checkpoint; name a new file.")
    notes = []
    for path, best in members.items():
        plain, own_notes = best.export()
        files.SafeCheckpointIO().save_checkpoint(plain, path)
        island = f"island {best.island} of " if options.ensemble else ""
        print(f"Wrote the best of {island}the species {best.name!r} to {path}.")
        notes += own_notes
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    if lost := sorted({name for best in members.values() for name in best.arguments.lost}):
        raise UsageError(f"By itself, the file does not load as the model that was trained, since it lacks {lost}.")
