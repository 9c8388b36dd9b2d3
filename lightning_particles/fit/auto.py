"""What `rule="auto"` picks, and how often swarm steps come when nobody says."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_particles.fit.feed import Feed
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import AUTO, DEFAULT_INTERVAL, Settings
from lightning_particles.population.roles import Role
from lightning_particles.rules import PSO, Halving, SwarmRule
from lightning_particles.rules.view import Pace
from lightning_particles.runtime.lightning import Trainer, callbacks, sized_len
from lightning_particles.runtime.namespaces import both
from lightning_particles.runtime.process import console
from lightning_particles.steps.group import Group
from lightning_particles.steps.trial import updates_once

# Swarm steps in a fit. Sixteen teams are then one after a sixth of it.
_SWARM_STEPS = 24
_SHORTEST_INTERVAL = 5
_FEW_TEAMS = 4
# Lightning's `max_epochs` when it is given no limit.
_UNLIMITED_EPOCHS = 1000
# The teams that are left to compare values which early scores cannot judge, such as a dropout probability.
_TEAMS_FOR_OTHER_VALUES = 2


def choose_rules(groups: Mapping[str, Sequence[Group]], settings: Settings, feed: Feed) -> dict[str, SwarmRule | None]:
    """For each species, given its groups. This is collective."""
    rules: dict[str, Any] = dict(settings.rule)
    for species, own in groups.items():
        if rules[species] == AUTO:
            rules[species], why = _choose(own, settings, feed)
            if feed.world.rank == 0:
                shown = "PSO()" if isinstance(rules[species], PSO) else rules[species]
                console.info(f"rule='auto' is {shown} for {species!r}: {why}.")
        elif isinstance(rules[species], Halving) and not _can_pool(own):
            raise ValueError(
                f"The optimizer of {species!r} needs more than one gradient for a step, which Halving's teams cannot "
                "pool; use rule=PSO()."
            )
    return rules


def first_teams(rule: SwarmRule | None, group: Group, settings: Settings, species: str) -> int | None:
    """The most teams with which an island starts, if the rule has a say. With no values, there is none to drop."""
    has_a_say = settings.rule[species] == AUTO and settings.team_size is None
    return rule.teams if has_a_say and isinstance(rule, Halving) and not group.space.search else None


def choose_pace(
    rules: Mapping[str, SwarmRule | None],
    groups: Sequence[Group],
    results: Sequence[IslandResult],
    settings: Settings,
    feed: Feed,
) -> Pace:
    trainer = feed.trainer
    if not any(isinstance(rule, Halving) for rule in rules.values()):
        return Pace(settings.every_n_steps or DEFAULT_INTERVAL)
    steps = trainer.estimated_stepping_batches
    if steps < 0 or math.isinf(steps):
        period = DEFAULT_INTERVAL
    else:
        period = max(int(steps) // _SWARM_STEPS, min(_SHORTEST_INTERVAL, int(steps) // 8), 1)
        if _may_end_early(trainer):
            period = min(period, DEFAULT_INTERVAL)
    # During a warm-up the highest rate always leads. So few teams are compared later, and no model is warmed up twice.
    has_few = all(rules[each.species] == Halving() and len(each.team_sizes) <= _FEW_TEAMS for each in results)
    interval = 2 * period if has_few else period
    if any(rule is not None and not isinstance(rule, Halving) for rule in rules.values()):
        interval = DEFAULT_INTERVAL
    batches = (sized_len(feed.loader) or 0) * (feed.split.total if feed.split else 1)
    return Pace(
        interval=settings.every_n_steps or interval,
        warm_up=1 if any(map(_warms_up, groups)) else 2 * period,
        horizon=period / 4,
        epoch=batches / trainer.accumulate_grad_batches if batches else None,
    )


def _warms_up(group: Group) -> bool:
    """Whether the model's scheduler starts a searched rate below the one that it was given."""
    below_peak = (each["lr"] < each.get("max_lr", each.get("initial_lr", 0)) for each in group.shown.groups)
    return "lr" in group.space.settings and any(below_peak)


def _can_pool(groups: Sequence[Group]) -> bool:
    """This is collective."""
    return not groups[0].world.maximum(not all(updates_once(group.particles) for group in groups))


def _may_end_early(trainer: Trainer) -> bool:
    stoppers = (*both(callbacks.EarlyStopping), *both(callbacks.Timer))
    is_unlimited = trainer.max_steps == -1 and (trainer.max_epochs or 0) >= _UNLIMITED_EPOCHS
    return is_unlimited or any(isinstance(each, stoppers) for each in trainer.callbacks)  # type: ignore[attr-defined]


def _choose(groups: Sequence[Group], settings: Settings, feed: Feed) -> tuple[SwarmRule, str]:
    reason = next(filter(None, (_against_halving(group, settings, feed) for group in groups)), None)
    if reason:
        return PSO(), reason
    if not _can_pool(groups):
        return PSO(), "the optimizer needs more than one gradient for a step"
    space = groups[0].space
    if not any(group.space.search for group in groups):
        return Halving(teams=2), "two teams pool their particles' gradients, and PSO moves them"
    if "lr" in space.settings and set(space.search) <= set(space.settings.values()):
        return Halving(), "the teams with worse settings join the better ones, until one is left"
    if len(groups) > 1:
        return PSO(), "each architecture has too few particles to halve them and still compare other values"
    why = f"the worse teams join the better ones, and the last {_TEAMS_FOR_OTHER_VALUES} go on comparing values"
    return Halving(teams=_TEAMS_FOR_OTHER_VALUES), why


def _against_halving(group: Group, settings: Settings, feed: Feed) -> str | None:
    main, table = group.main, group.main.table
    if not settings.gradient:
        return "there are no gradients to pool"
    if group.shard.total == settings.fold_count and not group.space.fixed:
        return "there is a single team"
    if not main.module.automatic_optimization:
        return "gradients cannot be pooled under manual optimization"
    if settings.init not in ("perturb", "copy"):
        return "init sets the particles apart"
    if feed.loader is None or not feed.loader.has_own_batches():
        return "all particles get the same batches, so pooling their gradients would gain nothing"
    trained, roles = main.optimization.trained_names(main.module), group.particles.storage.roles
    for name, config in zip(table.names, table.configs, strict=True):
        if config.operational and name not in trained:
            return f"only the swarm moves {name!r}, which takes many particles"
        if not config.operational and name in trained and roles[name] is Role.OWN:
            return f"each particle keeps its own {name!r}"
    if not any(config.operational for config in table.configs):
        return "the swarm may move no parameter"
    return None
