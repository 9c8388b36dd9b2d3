"""The arguments of `SwarmModule`: checked, and written to and read from checkpoints."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_particles import rules
from lightning_particles.data.folds import Folds, SavedFolds
from lightning_particles.fitness.sources import FitnessFunction
from lightning_particles.population.start import INITS, Init
from lightning_particles.population.teams import even_sizes
from lightning_particles.rules import Halving, SwarmRule
from lightning_particles.runtime.namespaces import MODULES
from lightning_particles.search.distributions import Choice, Distribution, IntUniform, LogUniform, Uniform
from lightning_particles.search.starts import checked_starts

DEFAULT_SPECIES = "model"
DEFAULT_INTERVAL = 50
AUTO = "auto"
# The classes that a checkpoint may name. Loading one never imports anything.
_KNOWN = {
    kind.__name__: kind
    for kind in (*(getattr(rules, name) for name in rules.__all__), Uniform, LogUniform, IntUniform, Choice, SavedFolds)
}


@dataclass(frozen=True)
class Unsaved:
    """Stands for a function or class of the user's, which a checkpoint does not hold."""

    name: str


@dataclass(frozen=True)
class Settings:
    particles: dict[str, int]
    rule: dict[str, Any]  # a SwarmRule, None or "auto"
    every_n_steps: int | None  # None leaves it to the rule
    fitness: str | FitnessFunction | None
    mode: str
    fitness_batches: int | None
    gradient: bool
    init: Init
    batches: str
    search: dict[str, Distribution]
    execution: str
    seed: int | None
    chunk_size: int | None = None
    islands: int = 1
    team_size: int | None = None
    start: list[dict[str, Any]] | None = None
    architectures: int | None = None
    folds: Folds | None = None

    def __post_init__(self) -> None:
        for count in self.particles.values():
            check_count("particles", count)
        check_count("islands", self.islands)
        if self.islands > (fewest := min(self.particles.values())):
            raise ValueError(f"islands={self.islands} is more than particles={fewest}; an island needs one at least.")
        for rule in self.rule.values():
            is_auto = isinstance(rule, str) and rule == AUTO
            if not (is_auto or isinstance(rule, SwarmRule | Unsaved | None)) or type(rule) is SwarmRule:
                raise TypeError(
                    f"rule must be an instance of a SwarmRule, such as PSO(), or 'auto' or None; got {rule!r}."
                )
        for name in ("every_n_steps", "fitness_batches", "chunk_size", "team_size", "architectures"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not (isinstance(self.fitness, str | Unsaved | None) or callable(self.fitness)) or self.fitness == "":
            raise TypeError(f"fitness must be a logged name, a function (module, batch) or None; got {self.fitness!r}.")
        _check_choice("mode", self.mode, ("min", "max"))
        if self.mode == "max" and self.fitness is None:
            raise ValueError(
                "mode='max' would maximise the default fitness, a loss; also pass fitness='<logged name>'."
            )
        if not isinstance(self.gradient, bool):
            raise TypeError(f"gradient must be True or False, got {self.gradient!r}.")
        if not callable(self.init) and not isinstance(self.init, Unsaved):
            _check_choice("init", self.init, INITS, " or a function (module, index)")
        _check_choice("batches", self.batches, ("own", "shared", "split"))
        _check_choice("execution", self.execution, ("auto", "compiled", "vectorized", "loop"))
        if not isinstance(self.search, Mapping):
            raise TypeError(f"search must be a dict such as {{'lr': LogUniform(1e-4, 1e-1)}}, got {self.search!r}.")
        for name, values in self.search.items():
            if not isinstance(name, str) or not isinstance(values, Distribution | Unsaved):
                raise TypeError(
                    f"search[{name!r}] must be Uniform, LogUniform, IntUniform, Choice or a list, got {values!r}."
                )
        object.__setattr__(self, "start", checked_starts(self.start, self.search))
        teams = min(self.particles.values()) // (self.team_size or 1)
        for name, wanted in (("architectures", self.architectures or 0), ("start", len(self.start or ()))):
            if wanted > max(teams, 1):
                raise ValueError(
                    f"{name} asks for {wanted} settings to be tried, but there are only {teams} teams; add particles."
                )
        if self.seed is not None and (isinstance(self.seed, bool) or not isinstance(self.seed, numbers.Integral)):
            raise TypeError(f"seed must be a whole number or None, got {self.seed!r}.")
        if not self.gradient and not any(self.rule.values()):
            raise ValueError("With gradient=False and rule=None nothing would move; pass a rule, such as PSO().")
        if not self.gradient and self.asks_for_teams:
            raise ValueError(
                "Teams pool gradients, and gradient=False has none; leave out team_size, and use a rule such as PSO()."
            )
        for species, count in self.particles.items():
            self.check_team_size(species, even_sizes(count, self.islands))
        if self.folds:
            self._check_folds()

    def _check_folds(self) -> None:
        if self.islands > 1:
            raise ValueError(f"islands={self.islands} clashes with folds, since each fold is an island; leave it out.")
        if not self.gradient:
            raise ValueError(
                "With gradient=False the fitness alone moves the weights, so under folds they would be fitted to the "
                "held-out rows; leave out one of the two."
            )
        for count in self.population.values():
            check_count("particles", count)

    @property
    def fold_count(self) -> int:
        return self.folds.count if self.folds else 1

    @property
    def population(self) -> dict[str, int]:
        """The particles of each species, over all folds."""
        return {species: count * self.fold_count for species, count in self.particles.items()}

    @property
    def asks_for_teams(self) -> bool:
        return (self.team_size or 1) > 1 or any(isinstance(rule, Halving) for rule in self.rule.values())

    def check_team_size(self, species: str, island_sizes: Sequence[int]) -> None:
        if self.team_size and any(size % self.team_size for size in island_sizes):
            sizes = " or ".join(map(str, sorted(set(island_sizes))))
            where = (
                f"each of the {len(island_sizes)} islands of {species!r}" if len(island_sizes) > 1 else repr(species)
            )
            raise ValueError(
                f"team_size={self.team_size} does not divide the {sizes} particles of {where}, and a team cannot "
                "span species, islands or architectures; change team_size or particles."
            )

    @property
    def sign(self) -> float:
        """Turns a fitness into a cost, of which lower is better, and back."""
        return 1.0 if self.mode == "min" else -1.0

    def encoded(self) -> dict[str, Any]:
        found = {field.name: encode(getattr(self, field.name)) for field in dataclasses.fields(self)}
        found["start"] = self.start and {"plain": self.start}
        return {name: each for name, each in found.items() if each or name not in ("start", "architectures")}

    def check_complete(self) -> None:
        for name in ("rule", "fitness", "init", "search"):
            value = getattr(self, name)
            for each in value.values() if isinstance(value, Mapping) else (value,):
                if isinstance(each, Unsaved):
                    raise ValueError(
                        f"The checkpoint could not hold your {name} ({each.name}); "
                        f"to train on, pass {name}= to load_from_checkpoint again."
                    )

    def hyperparameters(self) -> dict[str, Any]:
        """A flat view for loggers."""
        flat: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "every_n_steps" and value is None:
                value = AUTO
            if field.name == "folds":
                if value is None:
                    continue
                value = value.count
            if field.name in ("particles", "rule") and len(value) == 1:
                (value,) = value.values()
            for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
                shown = each if isinstance(each, int | float | str) else getattr(each, "__name__", None) or repr(each)
                flat[field.name if key is None else f"{field.name}/{key}"] = shown
        return flat


def default_interval(rules: Mapping[str, Any], gradient: bool) -> int | None:
    """None where it may depend on the length of the fit."""
    if not gradient:
        return 1
    return None if any(rule == AUTO or isinstance(rule, Halving) for rule in rules.values()) else DEFAULT_INTERVAL


def species_of(model: Any) -> dict[str, Any]:
    """Each is a module, or a class or function that gives one."""
    models = dict(model) if isinstance(model, Mapping) else {DEFAULT_SPECIES: model}
    if not models:
        raise ValueError("model is an empty dict; pass a LightningModule, or {species name: LightningModule}.")
    for name, each in models.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"The species name {name!r} in model must be a string without dots.")
        builds = (
            issubclass(each, MODULES) if isinstance(each, type) else callable(each) and not isinstance(each, nn.Module)
        )
        if not isinstance(each, MODULES) and not builds:
            kind = each if isinstance(each, type) else type(each)
            raise TypeError(f"model must be a LightningModule, got {kind.__name__}; {_remedy(each)}.")
    return models


def per_species(argument: str, value: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    if set(value) != set(names):
        raise ValueError(f"{argument} has the keys {list(value)}, but the species are {names}; give one for each.")
    return {name: value[name] for name in names}


def encode(value: Any) -> Any:
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Sequence):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {"items": {key: encode(item) for key, item in value.items()}}
    if type(value) is Choice:
        return {"class": "Choice", "fields": {"values": {"plain": value.plain}}}
    if isinstance(value, Folds):
        return encode(value.for_checkpoint())
    if _KNOWN.get(type(value).__name__) is type(value):
        return {"class": type(value).__name__, "fields": {key: encode(item) for key, item in vars(value).items()}}
    return {"unsaved": value.name if isinstance(value, Unsaved) else getattr(value, "__name__", type(value).__name__)}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "plain" in value:
        return value["plain"]
    if "unsaved" in value:
        return Unsaved(value["unsaved"])
    items = {key: decode(item) for key, item in value["fields" if "class" in value else "items"].items()}
    return _KNOWN[value["class"]](**items) if "class" in value else items


def _remedy(model: Any) -> str:
    if hasattr(model, "_orig_mod"):
        return "compile its submodules in place of the whole"
    return "wrap it in one that defines training_step and configure_optimizers"


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < 1:
        raise ValueError(f"{name}={value} is too few; use {name}>=1.")
    # Each particle has state in Python too, which the check of free memory does not see.
    if int(value) > (most := {"particles": 1_000_000}.get(name, 2**63 - 1)):
        raise ValueError(f"{name}={value} is above the limit; use {name}<={most}.")


def _check_choice(name: str, value: Any, choices: tuple[str, ...], more: str = "") -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}{more}; got {value!r}.")
