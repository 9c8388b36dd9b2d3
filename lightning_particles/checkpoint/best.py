"""The best model of a checkpoint: how it is stored, and the ways back to a plain model."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from lightning_particles.checkpoint import files
from lightning_particles.checkpoint.arguments import SavedArguments, as_bytes, as_tensor, describe, from_bytes
from lightning_particles.fit.result import Bests
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.storage import named_tensors, stand_ins
from lightning_particles.replica import attributes
from lightning_particles.replica.hooks import HYPERPARAMETERS, as_edited, own_checkpoint
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.packing import Packed
from lightning_particles.replica.state import State
from lightning_particles.replica.table import build_layers, check_structure
from lightning_particles.replica.trainer_proxy import TrainerProxy, detach_proxy, plain_copy
from lightning_particles.runtime import lightning
from lightning_particles.runtime.collector import collected
from lightning_particles.runtime.lightning import TRAINER, LightningModule, Trainer, overrides
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.factory import Constructor, built_by

ModuleT = TypeVar("ModuleT", bound=LightningModule)


@collected()
def stored_best(main: MainModel, best: Candidate | None, trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the model's hooks save for the best, and its arguments that are plain data.

    Its other arguments and attributes go in as bytes, which only a reader who trusts the file unpickles.
    """
    module = main.module
    if best is not None:
        # Only a hook could edit them, or need them on the device.
        has_hook, device = overrides(module, "on_save_checkpoint"), module.device
        tensors = {name: each.to(device, copy=True) if has_hook else each for name, each in best.tensors.items()}
        module = plain_copy(module, stand_ins(module, tensors))
        State(attributes=main.attributes_for(best.attributes)).write(module)
        TrainerProxy(trainer, module, trainer.is_global_zero, trial=True)
    with alone(trainer):
        own = own_checkpoint(module, main.optimization if vars(main.module)[TRAINER] else None)
    if best is not None:
        detach_proxy(module)
    given, arguments, objects = lightning.checkpoint_of(module, None), {}, {}
    for key, value in module.hparams.items():
        try:
            arguments[key] = attributes.plain(value)
        except TypeError:
            objects[key] = as_bytes(value)
    names = {id(tensor): name for name, tensor in named_tensors(module)}
    packed = {path: each for path, each in (best.attributes if best else {}).items() if isinstance(each, Packed)}
    own |= {
        "hparams_name": given.get(module.CHECKPOINT_HYPER_PARAMS_NAME),
        "hparams_type": as_bytes(given[key]) if (key := module.CHECKPOINT_HYPER_PARAMS_TYPE) in given else None,
        "argument_objects": objects,
        "constructor": describe(module, main.start(), objects),
        "attribute_objects": {path: (as_tensor(each.data), each.kind) for path, each in packed.items() if each.data},
        "names": {key: names[id(each)] for key, each in module.state_dict(keep_vars=True).items() if id(each) in names},
        "from_arguments": main.from_arguments,
        "mirrored": [
            key
            for key in arguments
            if type(arguments[key]) is float and main.start().get(key) == main.start().get(f"hparams.{key}")
        ],
    }
    return on_cpu(own), arguments


class StoredBest:
    """One island's best in a checkpoint.

    Attributes:
        weights: Its state dict.
        arguments: Those of its constructor.
    """

    def __init__(
        self, checkpoint: Mapping[str, Any], island: Mapping[str, Any], best: Candidate, trusted: bool
    ) -> None:
        self.name, self.island, self._main = island["species"], island["number"], island["face"]
        self._checkpoint, self._trusted, self._candidate = checkpoint, trusted, best
        saved = checkpoint["state_dict"][files.SUMMARY]["species"][self._main]
        stored = checkpoint[files.KEY]
        self._parameters = saved["parameters"]
        others = stored.get("other_islands", {})
        own = stored["faces"][self._main], stored["model_hyper_parameters"][self._main]
        self._own, self._hyperparameters = others.get(island["name"], own)
        self.arguments = SavedArguments(self._own, self._hyperparameters, best.hyperparameters, trusted)
        self._arguments = saved["variant"]["recipe"]["arguments"] if "variant" in saved else {}
        state, prefix = checkpoint["state_dict"], f"{self._main}."
        self.weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        # The state dict has the best of all the islands of that architecture.
        if island["name"] in others:
            for key, name in self._own["names"].items():
                self.weights[key] = best.tensors.get(name, self.weights[key])
        self.weights |= self._own["extra_state"]

    def shaped(self, model: Any) -> Any:
        """A model of the best's architecture, from an instance, a class or a function."""
        if isinstance(model, MODULES):
            if self._arguments:
                training = model.training
                Constructor.of(model)(self._arguments, into=model).train(training)
            return model
        return built_by(Constructor(self.arguments.bound_to(model), {}), self._candidate.hyperparameters)

    def fill(self, model: LightningModule) -> None:
        build_layers(model, self._parameters)
        check_structure(model, self._parameters, self.name)
        if overrides(model, "on_load_checkpoint"):
            model.on_load_checkpoint(on_cpu(self._as_plain(dict(model.hparams)), copy=True))
        model.load_state_dict(self.weights)
        unsaved = {key: each for key, each in self._candidate.tensors.items() if key not in self.weights}
        objects = self._own.get("attribute_objects", {})
        changes = {
            path: Packed(data.numpy().tobytes(), kind) for path, (data, kind) in objects.items() if self._trusted
        }
        State(unsaved, self._candidate.attributes | changes).write(model)
        lightning.note_hyperparameters(model)
        if objects and not self._trusted and not overrides(model, "on_load_checkpoint"):
            warnings.warn(
                f"Training changed {', '.join(f'self.{path}' for path in list(objects)[:3])}, which is not plain data "
                "and was not loaded. If you trust the file, pass weights_only=False.",
                stacklevel=3,
            )

    def export(self) -> tuple[dict[str, Any], list[str]]:
        """A checkpoint of the model's own class, and a note for each thing that it does not hold."""
        saved, notes = self.arguments, []
        if self._hyperparameters is None:  # format 1 kept all of them or none
            notes.append("The model's arguments are not plain data; pass them to load_from_checkpoint.")
        elif saved.left_out:
            remedy = "" if self._trusted else "export with --weights_only false, or "
            notes.append(
                f"The arguments {saved.left_out} are not plain data; {remedy}pass them to load_from_checkpoint."
            )
        # The searched ones count even if the model does not save them, or the default architecture would be built.
        searched = {key: value for key, value in self._arguments.items() if key in saved.names}
        changes, arguments = attributes.without_modes(self._candidate.attributes), searched | saved.values
        if needed := [name for name in saved.required if name not in arguments]:
            notes.append(f"The model does not save its arguments {needed}; pass them to load_from_checkpoint.")
        # An attribute that began as a copy of an argument comes back through the constructor.
        values = {key: changes[key] for key in self._own.get("mirrored", ()) if key in changes}
        values |= {key: value for key, value in self._candidate.hyperparameters.items() if key in arguments}
        lost = [path for path in (*changes, *self._own.get("attribute_objects", ())) if not path.startswith("hparams.")]
        restored = {*values, *self._own["entries"], *self._own.get("from_arguments", ())}
        lost = [path for path in lost if not path.endswith(attributes.PLACES) and path not in restored]
        if lost:
            notes.append(
                f"Training changed attributes that only the model's own checkpoint hooks could restore "
                f"({', '.join(lost[:5])}); lightning_particles.load_best restores those too."
            )
        plain = self._as_plain(arguments | values)
        if self._trusted and self._own.get("hparams_type") is not None:
            plain[LightningModule.CHECKPOINT_HYPER_PARAMS_TYPE] = from_bytes(self._own["hparams_type"])
        return plain, notes

    def _as_plain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """All but what belongs to the swarm's own training."""
        ours = (
            files.KEY,
            HYPERPARAMETERS,
            "hparams",
            "loops",
            "optimizer_states",
            "lr_schedulers",
            *self._checkpoint[files.KEY].get("borrowed", ()),
        )
        plain = {key: value for key, value in self._checkpoint.items() if key not in ours}
        plain |= {"state_dict": self.weights} | ({HYPERPARAMETERS: arguments} if arguments else {})
        if self._own.get("hparams_name"):
            plain[LightningModule.CHECKPOINT_HYPER_PARAMS_NAME] = self._own["hparams_name"]
        return as_edited(plain, self._own)


def stored_bests(checkpoint: Mapping[str, Any], species: str | None, trusted: bool) -> list[StoredBest]:
    """That of each island, of one species or of all, the fittest first. Under folds, the winner's in each."""
    islands = [each for each in files.islands(checkpoint["state_dict"][files.SUMMARY], {}) if each["count"]]
    names = list(dict.fromkeys(each["species"] for each in islands))
    if species is not None and species not in names:
        raise ValueError(f"species={species!r} is not in the checkpoint; use one of {names}.")
    scored = []
    for island in islands:
        winner = Bests.from_state_dict(island["champion"], copy=False).winner
        if winner and species in (None, island["species"]):
            scored.append((island, winner))
    if not scored:
        raise ValueError("The checkpoint was saved before any particle was scored; use one from a fit.")
    scored.sort(key=lambda each: each[1].cost)
    members = [each for each in scored if each[0].get("fold") is None or each[0]["face"] == scored[0][0]["face"]]
    return [StoredBest(checkpoint, *each, trusted) for each in members]


def saved_arguments(checkpoint: Mapping[str, Any], trusted: bool) -> dict[str, tuple[str, SavedArguments]]:
    """For each species, the name of its first architecture, and the arguments of that one's best."""
    stored, found = checkpoint[files.KEY], {}
    searched = stored["settings"]["search"]["items"]
    for group, own in reversed(stored["faces"].items()):
        species = checkpoint["state_dict"][files.SUMMARY]["species"][group].get("variant", {}).get("species", group)
        found[species] = group, SavedArguments(own, stored["model_hyper_parameters"][group], searched, trusted)
    return found


def load_best(
    path: str | os.PathLike[str],
    model: ModuleT | Callable[..., ModuleT],
    species: str | None = None,
    *,
    weights_only: bool = True,
) -> ModuleT:
    """Fill a plain model with the best weights of a checkpoint, and return it.

    Args:
        path: A checkpoint that a `SwarmModule` wrote.
        model: An instance of the class that was trained. It also gets the attributes that training or the search
            changed, and is initialised again if the best has another architecture. Its train or eval mode stays.
            The class or function that the swarm was given will do too.
        species: Whose best to load. The default is the species of the overall best.
        weights_only: False also reads objects, which can run any code; use it only for a file that you trust.
    """
    if not isinstance(model, MODULES) and (isinstance(model, nn.Module) or not callable(model)):
        raise TypeError(f"model must be the LightningModule that was trained, or its class or function; got {model!r}.")
    best = stored_bests(files.read(path, weights_only), species, trusted=weights_only is False)[0]
    best.fill(module := best.shaped(model))
    best.arguments.check(module, model)
    return module
