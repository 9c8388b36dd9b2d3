"""Searched names that are settings of the optimizer itself, whatever the model calls them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from lightning_particles.population.storage import stand_ins
from lightning_particles.replica.items import dotted, split, walk
from lightning_particles.replica.optimizers import Optimization, settings_of
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.runtime.patches import as_rank_zero
from lightning_particles.search.bindings import Binding
from lightning_particles.search.distributions import Distribution, is_number
from lightning_particles.search.factory import ModelFactory, attribute_values, set_values
from lightning_particles.search.values import Setting

Optimize = Callable[[Any], Optimization]


def source_of(name: str, module: Any, optimize: Optimize) -> str | None:
    """The model's own name for a setting of its optimizer, if searching that one would change the same groups."""
    binding, _, is_alike = _traced(name, module, {}, optimize)
    names = {dotted(path).removeprefix("hparams.") for path in binding.paths}
    return names.pop() if is_alike and len(names) == 1 else None


def moves_the_optimizer(module: Any, paths: Collection[str], values: Distribution) -> bool:
    """Whether the optimizer's settings change with these attributes of a module that has a Trainer proxy."""
    seen = []
    for value in values.samples()[:2]:
        copy = plain_copy(module, stand_ins(module, {}))
        set_values(copy, dict.fromkeys(paths, value))
        TrainerProxy(module.trainer.real, copy, False, trial=True)
        with suppress(Exception), as_rank_zero(False):  # it may have none
            seen.append(repr(Optimization.of(copy).settings()))
    return len(set(seen)) > 1


def written(name: str, optimization: Optimization) -> Any:
    """The value that the user gave a setting."""
    path = numeric_settings(optimization)[name]
    return _written_setting(next(Setting(path).reached(optimization.optimizers)), path)


def binding_of_setting(
    name: str, module: Any, others: Mapping[str, Binding], optimize: Optimize
) -> tuple[Binding, str | None]:
    """A setting of the optimizer with the attributes that it came from, and a warning if the model means another."""
    binding, named, is_alike = _traced(name, module, others, optimize)
    if name == "lr" and binding.settings and not binding.base > 0:
        raise ValueError("search['lr'] scales the optimizer's own rate, which is 0; give it any positive one.")
    if not named or (is_alike and set(named) <= set(binding.paths)):
        return binding, None
    return binding, (
        f"search[{name!r}] sets the optimizer's {name} in all its groups, which is not what "
        f"{type(module).__name__} does with its own {name}. To search that, use the name 'hparams.{name}'."
    )


def _traced(
    name: str, module: Any, others: Mapping[str, Binding], optimize: Optimize
) -> tuple[Binding, list[str], bool]:
    """The binding, the model's attributes of that name, and whether the binding's paths feed all that it reaches."""
    factory = ModelFactory(module, None, lambda module: None, 0)
    optimization = optimize(factory.light_copy())
    path = numeric_settings(optimization).get(name)
    if path is None:
        return Binding(), [], False
    setting = Setting(path)
    first = next(setting.reached(optimization.optimizers))
    if name == "lr":
        # The searched value stands for the rate that the user wrote, before a scheduler scaled it.
        claimed = [each for other in others.values() for each in _groups_at_its_rate(other, optimization)]
        setting = Setting(path, spared=frozenset(claimed))
        first = next(setting.reached(optimization.optimizers), first)
        base = _written_rate(first)
    else:
        base = _flat_settings(first)[path]
    # An attribute is the setting's source if it has the same value, and changing it changes the setting.
    values = {each: value for each, value in attribute_values(module).items() if is_number(value)}
    layers = {prefix for prefix, _ in module.named_modules() if prefix}
    named = [each for each in factory.attribute_paths(name) if each in values]
    equal = [each for each in values if values[each] == base and split(each)[0].rpartition(".")[0] not in layers]
    followers = {each: _followers(factory, optimize, each, values[each], path) for each in (*equal, *named)}
    keys = {_key_of(each) for each in equal if followers[each]}
    paths = [each for each in equal if _key_of(each) in keys] or [each for each in named if each in equal]
    following = frozenset().union(*(followers[each] for each in paths))
    if following and not base:
        # With a default of 0, only this tells the groups that use the setting from those that opt out.
        setting = Setting(path, following)
    reached = {id(group) for group in setting.reached(optimization.optimizers)}
    is_alike = reached == {id(optimization.optimizers[i].param_groups[j]) for i, j in following}
    return Binding(tuple(paths), (setting,), base=base, built=True), named, is_alike


def _key_of(path: str) -> str:
    """The word by which code reaches the path: `betas` for `hparams.betas[0]`."""
    return next((part for part in reversed(dotted(path).split(".")) if not part.isdecimal()), path)


def _followers(
    factory: ModelFactory, optimize: Optimize, path: str, value: float, setting: str
) -> set[tuple[int, int]]:
    """The parameter groups whose setting changes with this attribute."""
    seen = []
    for each in (value, value / 2 or 0.5):
        copy = factory.light_copy()
        set_values(copy, {path: each})
        try:
            optimizers = optimize(copy).optimizers
        except Exception:  # it is something else, such as a count
            return set()
        groups = {(i, j): group for i, own in enumerate(optimizers) for j, group in enumerate(own.param_groups)}
        seen.append({place: _written_setting(group, setting) for place, group in groups.items()})
    return {place for place, before in seen[0].items() if seen[1].get(place, before) != before}


def _flat_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {path: each for key, value in settings_of(group).items() for path, each, _ in walk(key, value)}


def numeric_settings(optimization: Optimization) -> dict[str, str]:
    """The paths of the optimizers' numeric settings, by the names that users write."""
    found = (item for group in optimization.groups for item in _flat_settings(group).items())
    return {dotted(path): path for path, value in found if is_number(value)}


def _written_setting(group: Mapping[str, Any], setting: str) -> Any:
    return _written_rate(group) if setting == "lr" else _flat_settings(group).get(setting)


def _written_rate(group: Mapping[str, Any]) -> float:
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def _groups_at_its_rate(binding: Binding, optimization: Optimization) -> list[tuple[int, int]]:
    places = (place for each in binding.settings if each.key == "lr" for place in each.groups or ())
    return [(i, j) for i, j in places if _written_rate(optimization.optimizers[i].param_groups[j]) == binding.base]
