"""The start of new particles."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_particles.fit.island import rows_within
from lightning_particles.fit.settings import Settings
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import rest_untrained, unconfigured
from lightning_particles.population.shard import Shard
from lightning_particles.population.start import scatter
from lightning_particles.replica.attributes import same
from lightning_particles.runtime.patches import alone
from lightning_particles.steps.group import Group

# Other starts for the weights of a main model, by key.
Draws = Mapping[str, Callable[[int], dict[str, Tensor]]]


def prepare(group: Group, gradient: bool) -> None:
    """Once the particles have run `on_fit_start`. The main model runs it too, for what cannot be copied to it."""
    main = group.particles.main
    proxy = main.module.trainer
    with alone(proxy.real), proxy.silenced(), proxy.isolated_call("on_fit_start"):
        main.module.on_fit_start()
    main.mark({})
    group.particles.note_frozen()
    if gradient:
        rest_untrained(main.table, main.optimization.trained_names(main.module))


@torch.no_grad()
def set_apart(group: Group, islands: Sequence[Shard], draw: Callable[[int], dict[str, Tensor]]) -> None:
    """Give each island but the first new weights, unless a hook has set some by now."""
    particles, before = group.particles, group.particles.main.baseline.tensors
    with group.as_particles():
        particles.storage.collect()
        stacked = particles.storage.stacked
        own = [name for name in particles.main.table.names if name in stacked]
        if group.world.maximum(len(particles) > 0 and not all(same(stacked[name][0], before[name]) for name in own)):
            return
        for shard in (each for each in islands[1:] if each.rows):
            for name, tensor in draw(derive(particles.seed, "island", shard.first_index)).items():
                if name in stacked:
                    stacked[name][rows_within(shard, particles)] = tensor.to(stacked[name])


class Start:
    """Scatters the particles, and remembers enough to take that back for weights which turn out not to train."""

    def __init__(self, groups: Sequence[Group], settings: Settings) -> None:
        self._groups, self._noisy = groups, settings.gradient and settings.init in ("perturb", "uniform", "reset")
        # Except after a reset, the first particle keeps the user's weights.
        self._before = [each.fetch(0) if self._noisy and settings.init == "reset" else None for each in groups]
        for group in groups:
            particles, main = group.particles, group.particles.main
            trained, first_index = main.optimization.trained_names(main.module), group.shard.first_index
            with group.as_particles():
                scatter(
                    particles.storage,
                    main.table,
                    settings.init,
                    particles.indices,
                    first_index,
                    trained,
                    particles.seed,
                )

    def take_back_noise(self) -> list[dict[str, Tensor]]:
        """After the first step, for weights that were frozen by then or got no gradient. Returns those, by species."""
        return [self._take_back(*each) if self._noisy else {} for each in zip(self._groups, self._before, strict=True)]

    @staticmethod
    def _take_back(group: Group, before: dict[str, Tensor] | None) -> dict[str, Tensor]:
        particles, table = group.particles, group.particles.main.table
        reached = set().union(*group.world.gather_objects(group.reached_names()))
        configs = zip(table.names, table.configs, strict=True)
        idle = [name for name, config in configs if name not in reached and config.operational and unconfigured(config)]
        if not reached or not idle:
            return {}
        first, last = group.fetch(0), group.fetch(group.shard.total - 1)
        # If they agree, a hook has set them since.
        values = {name: (before or first)[name] for name in idle if not torch.equal(first[name], last[name])}
        for name, value in values.items():
            particles.storage.stacked[name].copy_(value)
        return values
