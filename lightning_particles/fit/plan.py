"""Builds the parts of a fit on this rank."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from lightning_particles.fit import layout
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.footprint import Budget
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.fitness.sources import resolve
from lightning_particles.population.candidate import Deferred
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import Role, assign_roles
from lightning_particles.population.start import check_init
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.state import State
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import console
from lightning_particles.search.direct import moves_the_optimizer
from lightning_particles.search.history import History
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Group
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.trial import updates_once


@paused_collector()
def groups(
    mains: Mapping[str, MainModel],
    spaces: Mapping[str, SearchSpace],
    results: Sequence[IslandResult],
    settings: Settings,
    feed: Feed,
    log: TrainingLog,
    budget: Budget,
) -> list[Group]:
    """Nothing is allocated before all are known to fit in memory."""
    world, roles = feed.world, {}
    shards = layout.group_shards(results, feed.shards)
    for name, main in mains.items():
        module = main.module
        _equalise(main, world)
        roles[name] = assign_roles(main.table, module)
        if settings.folds:
            _check_folded(main, roles[name])
        check_init(settings.init, main.table, module)
        main.start()
        State(attributes=spaces[name].at_base()).write(module)
        module.trainer.optimization = Optimization.of(module) if settings.gradient else Optimization()
    if problem := budget.shortage(mains, roles, results):
        raise MemoryError(problem)
    result = []
    for name, main in mains.items():
        main.enter_fit()
        space, shard = spaces[name], shards[name]
        particles = new_particles(main, roles[name], shard, space, feed, settings.fold_count)
        if space.search:
            species = next(each.species for each in results if each.group == name)
            own = [each for each in results if each.species == species and each.count and not each.fold]
            teams = [len(each.team_sizes) for each in own]
            starts = space.starts(teams, derive(feed.seed, "rule", feed.shards[species].first_index))
            before = sum(teams[: [each.group for each in own].index(name)])
            in_one_fold = starts[before:][: shard.total // settings.fold_count]
            particles.storage.stacked[SEARCH].copy_(in_one_fold.repeat(settings.fold_count, 1)[shard.span])
        result.append(Group(particles, shard, space, world, log, settings.execution, settings.chunk_size))
        result[-1].folds = settings.fold_count
        main.table.roles = roles[name]
    return result


def new_particles(
    main: MainModel, roles: Mapping[str, Role], shard: Teams, space: SearchSpace, feed: Feed, folds: int = 1
) -> Particles:
    teams = shard.local(feed.world)
    particles = Particles(main, roles, shard.indices, teams, shard.is_pooled, feed.seed, shard.first_index)
    for index, proxy in zip(shard.indices, particles.proxies, strict=True):
        proxy.fold = (index - shard.first_index) * folds // shard.members.total
    if shard.is_pooled and main.optimization.optimizers and feed.world.maximum(not updates_once(particles)):
        raise ValueError(
            f"The optimizer of {main.name!r} needs more than one gradient for a step, which a team cannot pool; leave "
            "out team_size."
        )
    if size := len(space.search):
        particles.storage.stacked[SEARCH] = torch.zeros(len(teams), size, dtype=torch.float32, device=particles.device)
        particles.history = History(len(teams), size)
    return particles


def scorer(group: Group, settings: Settings, batches: list[FitnessBatch], origin: str, species: str | None) -> Scorer:
    """Rows are scored together only where they step together, since looped particles may differ in anything.

    `species` is given for its first group, which announces the fitness.
    """
    particles, space, is_rank_zero = group.particles, group.space, group.world.rank == 0

    def on_refusal(reason: str) -> None:
        if not settings.gradient:
            group.execution.loop(reason, quietly=not is_rank_zero)
        elif is_rank_zero:
            console.info(f"Scoring the particles of {group.main.title} one by one, because {reason}.")

    first_fold = [batch for batch in batches if not batch.fold]
    is_validated = origin in ("validation", "held-out")
    module, find = particles.main.module, partial(resolve, settings.fitness, first_fold, is_validated)
    # A lasting view would keep the main model from sharing its memory with the best.
    tensors = Deferred({name: each.detach for name, each in named_tensors(module) if name not in particles.frozen})
    middle = {name: [space.search[name].samples()[0]] for name in space.read}
    low = space.values_for(middle)
    high = space.values_for({name: [space.search[name].samples()[1]] for name in space.read})
    result = Scorer(
        particles.trainer, derive(particles.seed, "fitness"), find, module, tensors, list(low.attributes), on_refusal
    )
    fitness = result.fitness
    if fitness.usual_mode not in (None, settings.mode):
        rank_zero_warn(
            f"With mode={settings.mode!r} the swarm will {settings.mode}imise {fitness.describe()}, for which the "
            f"other way is usually better. Unless you mean that, pass mode={fitness.usual_mode!r}."
        )
    for name in space.read:
        other = space.values_for(middle | {name: [space.search[name].samples()[1]]})
        changes_fitness = result.depends_on(low.in_module(0), other.in_module(0))
        _check_searched(name, changes_fitness, group, fitness.describe(), settings.gradient)
    result.chunk_size = settings.chunk_size
    if group.together:
        result.try_together(low.attributes_of(0), high.attributes_of(0), group.execution.room)
    if is_rank_zero and species:
        count, goal = len(fitness.batches), "lower" if settings.mode == "min" else "higher"
        on = f" on {count} {origin} {'batch' if count == 1 else 'batches'}" if origin else ""
        console.info(f"The fitness of {species!r} is {fitness.describe()}{on}; {goal} is better.")
    return result


def _check_folded(main: MainModel, roles: Mapping[str, Role]) -> None:
    if shared := [name for name, role in roles.items() if role is Role.SHARED]:
        raise ValueError(
            f"{shared[0]!r} is trained once for all particles (clone=False), so under folds it would learn from every "
            "fold's held-out rows; set clone=True for it, or freeze it."
        )


def _check_searched(name: str, changes_fitness: bool, group: Group, fitness: str, gradient: bool) -> None:
    """With gradients a searched attribute should act through training, and without them on the fitness itself."""
    if gradient and changes_fitness:
        rank_zero_warn(
            f"The fitness, {fitness}, depends directly on the searched {name!r}. If that is a weight or smoothing of "
            "the loss, the search will favour whichever value makes the number small; use a fitness that does not "
            "read it."
        )
    elif not gradient and not changes_fitness:
        if moves_the_optimizer(group.main.module, group.space.bindings[name].paths, group.space.search[name]):
            raise ValueError(
                f"search has {name!r}, which only the optimizer reads, and gradient=False has none; remove it."
            )
        rank_zero_warn(f"The searched {name!r} made no difference to the fitness of the model as it starts.")


@torch.no_grad()
def _equalise(main: MainModel, world: World) -> None:
    """An unseeded script builds another model on each rank. Only the tensors that differ travel."""
    if world.size == 1:
        return
    tensors = dict(named_tensors(main.module))
    sums = world.gather_objects(checksums(main.module, list(tensors)).tolist())
    if len({len(each) for each in sums}) > 1:
        raise RuntimeError(f"The ranks built different models for {main.name!r}; build the same one on every rank.")
    for tensor, column in zip(tensors.values(), zip(*sums, strict=True), strict=True):
        if len(set(column)) > 1:
            dense = tensor.detach().contiguous()
            world.share([dense], 0)
            tensor.copy_(dense)
