"""A search as an Optuna study."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning_particles.fit.lineage import Node
from lightning_particles.search import labels
from lightning_particles.search.distributions import Choice, Distribution, IntUniform, LogUniform, is_number

if TYPE_CHECKING:
    import optuna


def study_of(generations: Sequence[list[Node]], search: Mapping[str, Distribution], mode: str) -> "optuna.Study":
    try:
        import optuna
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_optuna needs Optuna: pip install 'lightning-particles[sweep]'") from error
    compared = _compared(generations)
    params = [{name: _as_param(value) for name, value in node.values.items()} for node in compared]
    if len({node.species for node in compared}) > 1 and "species" not in search:
        params = [own | {"species": node.species} for own, node in zip(params, compared, strict=True)]
    ranges = {name: _distribution(search.get(name), [own[name] for own in params]) for name in params[0]}
    study = optuna.create_study(direction="minimize" if mode == "min" else "maximize")
    study.set_user_attr("step", compared[0].step)
    for node, own in zip(compared, params, strict=True):
        is_alive = math.isfinite(node.fitness)
        about = {"step": node.step, "particle": node.particle, "species": node.species, "island": node.island}
        trial = optuna.trial.create_trial(
            state=optuna.trial.TrialState.COMPLETE if is_alive else optuna.trial.TrialState.FAIL,
            value=node.fitness if is_alive else None,
            params=own,
            distributions=ranges,
            intermediate_values=_curve(node, mode),
            user_attrs=node.logged | about,
        )
        study.add_trial(trial)
    return study


def _compared(generations: Sequence[list[Node]]) -> list[Node]:
    """The last scoring up to which every team has trained by itself, with the values that it had from the start.

    After that the weights and values of the better ones spread, and a score no longer belongs to one setting.
    """
    compared, *later = generations[1:] or generations
    for nodes in later:
        pairs = zip(compared, nodes, strict=False)
        if len(nodes) != len(compared) or any(new.parent is not old or new.values != old.values for old, new in pairs):
            break
        compared = nodes
    return compared


def _curve(node: Node, mode: str) -> dict[int, float]:
    """The fitness of its ancestors, and then that of its best descendant for as long as it has any."""
    nodes, generation = list(node.ancestry()), node.children
    while generation:
        nodes += generation
        generation = [child for each in generation for child in each.children]
    alive = sorted((each for each in nodes if math.isfinite(each.fitness)), key=lambda each: each.fitness)
    return dict(sorted({each.step: each.fitness for each in (alive if mode == "max" else reversed(alive))}.items()))


def _as_param(value: Any) -> Any:
    return labels.short(value) if isinstance(value, bool | int | float | str | None) else repr(value)


def _distribution(given: Distribution | None, values: list[Any]) -> "optuna.distributions.BaseDistribution":
    """It holds the values that were tried, also those from before a resume changed the range."""
    from optuna import distributions

    distinct = list(dict.fromkeys(values))
    # Over a range, Optuna's importances would give a constant some of the noise.
    varies = len(distinct) > 1 and all(map(is_number, values))
    if not isinstance(given, Distribution) or isinstance(given, Choice) or not varies:
        return distributions.CategoricalDistribution(distinct)
    low, high = min(given.at(0), *values), max(given.at(1), *values)
    if isinstance(given, IntUniform) and all(type(each) is int for each in values):
        return distributions.IntDistribution(low, high, log=given.log and low > 0)
    return distributions.FloatDistribution(low, high, log=isinstance(given, LogUniform) and low > 0)
