"""Searched names that are settings of the optimizer itself, whatever the model calls them."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_particles.replica import attributes
from lightning_particles.replica.items import dotted, walk
from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.search import readers
from lightning_particles.search.blueprint import Blueprint, attribute_values
from lightning_particles.search.distributions import is_number
from lightning_particles.search.effects import Effect
from lightning_particles.search.tuning import Setting

Optimize = Callable[[Any], Optimization]


def effect_of_setting(name: str, module: Any, others: Mapping[str, Effect], optimize: Optimize) -> Effect:
    """A setting of the optimizer, with the attributes that it came from."""
    blueprint = Blueprint(module, None, lambda module: None, 0)
    optimization = optimize(blueprint.light_copy())
    if (path := numeric_settings(optimization).get(name)) is None:
        return Effect()
    setting = Setting(path)
    first = next(setting.reached(optimization.optimizers))
    if name == "lr":
        # The searched value stands for the rate that the user wrote, before a scheduler scaled it.
        claimed = [each for other in others.values() for each in _groups_at_its_rate(other, optimization)]
        setting = Setting(path, spared=frozenset(claimed))
        first = next(setting.reached(optimization.optimizers), first)
        if not (base := _written_rate(first)) > 0:
            raise ValueError("search['lr'] scales the optimizer's own rate, which is 0; give it any positive one.")
    else:
        base = _flat_settings(first)[path]
    values = {path: value for path, value in attribute_values(module).items() if is_number(value)}
    named = [path for path in blueprint.attribute_paths(name) if path in values]
    paths = _sources(blueprint, optimize, [path for path in values if values[path] == base], path, base)
    paths = paths or [path for path in named if values[path] == base]
    if named and not paths and name not in ("lr", "weight_decay"):
        rank_zero_warn(
            f"search[{name!r}] sets the optimizer's {name}, not that of {type(module).__name__}. For the model's "
            f"own, search 'hparams.{name}'."
        )
    return Effect(tuple(paths), (setting,), base=base, built=True)


def _sources(blueprint: Blueprint, optimize: Optimize, candidates: list[str], setting: str, base: float) -> list[str]:
    """Those of the attributes with the setting's value from which the optimizer takes it, and their twins."""
    keys = set()
    for path in filter(readers.is_on_root, candidates):
        copy = blueprint.light_copy()
        attributes.assign(copy, {path: (other := base / 2 or 0.5)}, copy.device)
        try:
            groups = optimize(copy).groups
        except Exception:  # it is something else, such as a count
            continue
        if other in (_written_rate(each) if setting == "lr" else _flat_settings(each).get(setting) for each in groups):
            keys.add(readers.key_of(path))
    return [path for path in candidates if readers.key_of(path) in keys and readers.is_on_root(path)]


def _flat_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {path: each for key, value in settings_of(group).items() for path, each, _ in walk(key, value)}


def numeric_settings(optimization: Optimization) -> dict[str, str]:
    """Their paths, by the names that users write."""
    found = (item for group in optimization.groups for item in _flat_settings(group).items())
    return {dotted(path): path for path, value in found if is_number(value)}


def _written_rate(group: Mapping[str, Any]) -> float:
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def _groups_at_its_rate(effect: Effect, optimization: Optimization) -> list[tuple[int, int]]:
    places = (place for each in effect.settings if each.key == "lr" for place in each.groups or ())
    return [(i, j) for i, j in places if _written_rate(optimization.optimizers[i].param_groups[j]) == effect.base]
