"""The start of new particles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_particles.fit.island import Island
from lightning_particles.fit.islands import Islands
from lightning_particles.fit.settings import Settings
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import rest_untrained, unconfigured
from lightning_particles.population.start import scatter
from lightning_particles.population.teams import Teams
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.patches import alone
from lightning_particles.search.starts import with_starts
from lightning_particles.steps.group import Group

# Other starts for the weights of a main model, by key.
Draws = Mapping[str, Callable[[int], dict[str, Tensor]]]


def prepare(group: Group, gradient: bool) -> None:
    """Once the particles have run `on_fit_start`. The main model runs it too, for what cannot be copied to it."""
    main = group.main
    proxy = main.module.trainer
    with alone(proxy.real), proxy.silenced(), proxy.isolated_call("on_fit_start"):
        main.module.on_fit_start()
    main.mark({})
    group.particles.note_frozen()
    if gradient:
        rest_untrained(main.table, main.optimization.trained_names(main.module))


def refuse_swarm_only(group: Group) -> None:
    """For a cross-validation."""
    main = group.main
    trained = main.optimization.trained_names(main.module)
    for name, config in zip(main.table.names, main.table.configs, strict=True):
        if config.operational and name not in trained:
            raise ValueError(
                f"Only the swarm moves {name!r}, so under folds it would be fitted to the held-out rows; give it to "
                "the optimizer, set operational=False, or make it an argument that you search."
            )


@torch.no_grad()
def set_apart(group: Group, islands: Sequence[Teams], draw: Callable[[int], dict[str, Tensor]]) -> None:
    """Give each island but the first new weights, unless a hook has set some by now."""
    particles = group.particles
    with group.as_particles():
        particles.storage.collect()
        stacked = particles.storage.stacked
        if group.world.maximum(len(particles) > 0 and not group.main.has_baseline_weights(particles.modules[0])):
            return
        for shard in (each for each in islands[1:] if each.rows):
            for name, tensor in draw(derive(particles.seed, "island", shard.first_index)).items():
                if name in stacked:
                    stacked[name][shard.within(group.shard)] = tensor.to(stacked[name])


@torch.no_grad()
def place_starts(islands: Sequence[Island]) -> None:
    """Give the values of `start`, and the model's own, to some teams. The islands of a group take turns."""
    for group in dict.fromkeys(each.group for each in islands):
        space, own = group.space, [each for each in islands if each.group is group]
        if not space.search or not space.given:
            continue
        own = [each for each in own if not each.result.fold]  # the other folds take the first one's values
        places = [each for turn in range(len(space.given)) for each in own if turn < each.shard.total]
        if (asked := sum(each.is_explicit for each in space.given)) > len(places):
            raise ValueError(
                f"start has {asked} entries for {group.name!r}, which has {len(places)} teams; add particles."
            )
        for island in own:
            starts = [start for start, place in zip(space.given, places, strict=False) if place is island]
            if starts and island.is_here:
                stack = island.current_stacks()[SEARCH]
                positions = island.world.gather_rows(stack, island.shard).float()
                stack.copy_(with_starts(positions, space.search, starts, space.settings.get("lr"))[island.shard.span])


class Scattering:
    """Scatters the particles, and remembers enough to take that back for weights which turn out not to train."""

    def __init__(self, groups: Sequence[Group], settings: Settings) -> None:
        self._folds = settings.fold_count
        # The user's weights, for each group and fold with noise. Except after a reset, its first particle keeps them.
        self._before: dict[tuple[Group, int], dict[str, Tensor] | None] = {}
        if settings.gradient and settings.init in ("perturb", "uniform", "reset"):
            self._before = {
                (group, fold): group.fetch(rows.start) if settings.init == "reset" else None
                for group in groups
                for fold, rows in enumerate(_folds(group, self._folds))
            }
        for group in groups:
            particles, main = group.particles, group.main
            trained = main.optimization.trained_names(main.module)
            firsts = {group.shard.index(rows.start) for rows in _folds(group, self._folds)}
            with group.as_particles():
                indices = [team.index for team in particles.teams]
                scatter(particles.storage, main.table, settings.init, indices, firsts, trained, particles.seed)

    def take_back_noise(self, islands: Islands) -> None:
        """After the first step, for weights that were frozen by then or got no gradient."""
        restored = {
            (group, fold): self._take_back(group, _folds(group, self._folds)[fold], before)
            for (group, fold), before in self._before.items()
        }
        for island in islands:
            bests, tensors = island.result.bests, restored.get((island.group, island.result.fold or 0))
            if bests.winner:
                override = replace(bests.winner, tensors=bests.winner.tensors | tensors) if tensors else None
                island.result.bests = replace(bests, override=override)
        islands.publish(with_traffic=False)
        if any(restored.values()):
            islands.score_anew()
            islands.note_change()

    @staticmethod
    def _take_back(group: Group, rows: range, before: dict[str, Tensor] | None) -> dict[str, Tensor]:
        particles, table = group.particles, group.main.table
        reached = set().union(*group.world.gather_objects(group.reached_names()))
        configs = zip(table.names, table.configs, strict=True)
        idle = [name for name, config in configs if name not in reached and config.operational and unconfigured(config)]
        if not reached or not idle:
            return {}
        first, last, own = group.fetch(rows.start), group.fetch(rows[-1]), group.shard.rows.start
        # If they agree, a hook has set them since.
        values = {name: (before or first)[name] for name in idle if not torch.equal(first[name], last[name])}
        for name, value in values.items():
            particles.storage.stacked[name][max(0, rows.start - own) : max(0, rows.stop - own)] = value
        return values


def _folds(group: Group, count: int) -> list[range]:
    """The rows of each, or else all as one."""
    size = group.shard.total // count
    return [range(start, start + size) for start in range(0, group.shard.total, size)]
