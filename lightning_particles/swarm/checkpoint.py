"""The checkpoint file: its format, its safe writing and reading, and the best model in it.

Format 1 is a Lightning checkpoint of plain data with two additions:

- `state_dict` holds each species' best weights under `<species>.<key>`, and a summary under `_extra_state`.
- `swarm` holds the settings and, unless only weights were saved, the population by global particle index.
"""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from typing_extensions import override

from lightning_particles.replica.state import State
from lightning_particles.replica.table import build_layers, check_structure
from lightning_particles.runtime.lightning import LightningModule, TorchCheckpointIO

FORMAT = 1
KEY = "swarm"
SUMMARY = "_extra_state"
ModuleT = TypeVar("ModuleT", bound=LightningModule)


def check_format(checkpoint: Mapping[str, Any]) -> None:
    if not isinstance(checkpoint, Mapping) or KEY not in checkpoint:
        raise ValueError(
            "The checkpoint was not written by a SwarmModule; load it into the plain model, and wrap that model."
        )
    if checkpoint[KEY]["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {checkpoint[KEY]['format']}, but this version reads formats up to {FORMAT}; "
            "upgrade lightning-particles."
        )


class SafeCheckpointIO(TorchCheckpointIO):
    """Replaces a local file in one step, so that a kill leaves the old one whole, and explains a damaged one."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @override
    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path) or not Path(path).is_file():
            return super().load_checkpoint(path, map_location, weights_only)
        try:
            # Mapped, so that a rank reads only its own particles. Windows could not replace a mapped file.
            return torch.load(path, map_location=map_location, weights_only=weights_only, mmap=os.name != "nt")
        except PermissionError:
            raise
        except (RuntimeError, OSError, EOFError) as error:
            raise ValueError(f"The checkpoint {str(path)!r} is truncated or damaged; use an earlier one.") from error
        except pickle.UnpicklingError as error:
            error.add_note(f"{str(path)!r} holds objects that the model's or a callback's own hooks put there.")
            raise


def read(path: str | os.PathLike[str], weights_only: bool | None = True) -> dict[str, Any]:
    checkpoint = SafeCheckpointIO().load_checkpoint(path, weights_only=weights_only is not False)
    check_format(checkpoint)
    return checkpoint


def best_state(checkpoint: Mapping[str, Any], species: str | None = None) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """A species' name, the state dict of its best model, and that candidate. The default is the overall best."""
    summary = checkpoint["state_dict"][SUMMARY]
    name = summary["best_species"] if species is None else species
    if name is not None and name not in summary["species"]:
        raise ValueError(f"species={name!r} is not in the checkpoint; use one of {list(summary['species'])}.")
    candidates = [summary["species"][name][key] for key in ("best", "leader")] if name else []
    if not any(candidates):
        raise ValueError("The checkpoint was saved before any particle was scored; use one from a fit.")
    prefix = f"{name}."
    weights = {
        key.removeprefix(prefix): value for key, value in checkpoint["state_dict"].items() if key.startswith(prefix)
    }
    return name, weights, min(filter(None, candidates), key=lambda candidate: candidate["cost"])


def load_best(path: str | os.PathLike[str], model: ModuleT, species: str | None = None) -> ModuleT:
    """Fill a plain model with the best weights of a checkpoint, and return it.

    Args:
        path: A checkpoint that a `SwarmModule` wrote. It is read with `weights_only=True`.
        model: An instance of the class that was trained. It also gets the attributes that training or the search
            changed. Its train or eval mode stays as it is.
        species: Whose best to load. The default is the species of the overall best.
    """
    if not isinstance(model, LightningModule):
        raise TypeError(f"model must be an instance of the LightningModule that was trained, got {model!r}.")
    checkpoint = read(path)
    name, weights, candidate = best_state(checkpoint, species)
    parameters = checkpoint["state_dict"][SUMMARY]["species"][name]["parameters"]
    build_layers(model, parameters)
    check_structure(model, parameters, name)
    model.load_state_dict(weights)
    unsaved = {key: tensor for key, tensor in candidate["tensors"].items() if key not in weights}  # not persistent
    State(unsaved, module=checkpoint[KEY]["faces"][name] | {"extra_state": {}}).write(model)
    State(attributes=candidate["attributes"]).write(model)
    return model
