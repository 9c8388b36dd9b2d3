"""A species' table of parameter configs in a swarm, and the models that fit it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles import ParamConfig, Species
from lightning_particles.particles.species import describe, difference
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.world import as_real
from lightning_particles.replica import attributes
from lightning_particles.runtime.lightning import LightningModule, overrides


class SwarmSpecies(Species):
    """A species' table, as `swarm.species[name]` gives it. While a fit runs, it refuses changes to the storage."""

    roles: dict[str, Role] | None = None
    # The main model and the user's own model, whose parameters `get_param_id` knows.
    modules: tuple[weakref.ref[nn.Module], ...] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # What was set outside a fit, by parameter name, as opposed to what callbacks and the fit itself set.
        self.given = {name: dict(vars(config)) for name, config in zip(self.names, self.configs, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "modules"}

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        self.apply_param_config(setting(operational, clone, **tags), name)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        given = dict(self.given)

        def checked(param_id: int, config: ParamConfig) -> None:
            before = dict(vars(config))
            fn(param_id, config)
            if self.roles is not None:
                check_roles(self, self.roles)
            else:
                edits = {key: each for key, each in vars(config).items() if before.get(key, fn) is not each}
                given[self.names[param_id]] = given.get(self.names[param_id], {}) | edits

        super().apply_param_config(checked if callable(fn) else fn, name)
        self.given = given

    def get_param_id(self, parameter: nn.Parameter | str) -> int:
        """The id of a parameter, given by its name, or as an object of the swarm's or of the model that was passed."""
        if isinstance(parameter, str):
            found = self.select(parameter)
        else:
            modules = filter(None, (reference() for reference in self.modules))
            found = [i for each in modules for i, own in enumerate(each.parameters()) if own is parameter][:1]
        if len(found) != 1:
            raise ValueError("parameter must be one parameter of this species' model, or the full name of one.")
        return found[0]

    def summary(self) -> dict[str, Any]:
        return {
            "parameters": {name: list(shape) for name, shape in zip(self.names, self.shapes, strict=True)},
            "configs": [config.to_dict() for config in self.configs],
            "given": [ParamConfig(**self.given.get(name, {})).to_dict() for name in self.names],
        }

    def load_summary(self, summary: Mapping[str, Any], keep_given: bool) -> None:
        """With `keep_given`, what was given for this run, and not so for the saved one, overrides the saved configs."""
        # Format 1 did not tell what was given from what the fit set.
        rows = zip(self.names, self.configs, summary["configs"], summary.get("given", summary["configs"]), strict=True)
        for name, config, saved, given_then in rows:
            earlier = ParamConfig()
            earlier.load_dict(given_then)
            now = self.given.get(name, {}) if keep_given else {}
            new = {key: each for key, each in now.items() if not attributes.same(each, vars(earlier).get(key, ...))}
            config.load_dict(saved)
            vars(config).update(new)
            self.given[name] = vars(earlier) | new

    def originals(self) -> list[nn.Module]:
        """The models that never train, of which the main model is a copy or another architecture, while they live."""
        modules = [reference() for reference in self.modules[1:]]
        return [module for module in modules if module is not None]

    def clamp(self, tensors: dict[str, Tensor], in_place: bool = True) -> None:
        """Bring these parameters within their bounds."""
        for name, config in zip(self.names, self.configs, strict=True):
            if config.bounds and name in tensors:
                if not in_place:
                    tensors[name] = tensors[name].clone()
                as_real(tensors[name]).clamp_(*config.bounds)


def setting(*switches: Any, **tags: Any) -> Callable[[int, ParamConfig], None]:
    """`set_param_config` as a function for `apply_param_config`, which checks an edit and can undo it."""
    changes = vars(ParamConfig(*switches, **tags))
    return lambda _, config: vars(config).update(changes)


def check_structure(module: nn.Module, saved: Mapping[str, list[int]], species: str) -> None:
    here = describe(module)
    there = Species(list(saved), [torch.Size(shape) for shape in saved.values()], [])
    here.aliases = {}
    if problem := difference(there, here, "the checkpoint", type(module).__name__):
        raise ValueError(
            f"The checkpoint's species {species!r} is another model: {problem}; pass the one it was made for."
        )


def build_layers(module: LightningModule, saved: Mapping[str, list[int]]) -> None:
    """Outside a Trainer nobody has called the hooks in which a model may build its layers."""
    for hook, arguments in (("configure_model", ()), ("setup", ("fit",)), ("configure_model", ())):
        if saved.keys() - dict(module.named_parameters()).keys() and overrides(module, hook):
            try:
                getattr(module, hook)(*arguments)
            except Exception as error:
                error.add_note(f"Raised by {hook}, which was called to build the layers that the checkpoint holds.")
                if hook == "setup" or not overrides(module, "setup"):
                    raise
