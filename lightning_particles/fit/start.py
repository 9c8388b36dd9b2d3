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
from lightning_particles.runtime.process import alone
from lightning_particles.steps.group import Stepper

# Other starts for the weights of a face, by key.
Draws = Mapping[str, Callable[[int], dict[str, Tensor]]]


def prepare(stepper: Stepper, gradient: bool) -> None:
    """Once the particles have run `on_fit_start`. The face runs it too, unheard, for what cannot be copied to it."""
    face = stepper.group.face
    seat = face.module.trainer
    with alone(seat.real), seat.unheard(), seat.turn("on_fit_start"):
        face.module.on_fit_start()
    face.mark({})
    stepper.group.note_frozen()
    if gradient:
        rest_untrained(face.table, face.optimization.trained_names(face.module))


@torch.no_grad()
def set_apart(stepper: Stepper, islands: Sequence[Shard], draw: Callable[[int], dict[str, Tensor]]) -> None:
    """Give each island but the first new weights, unless a hook has set some by now."""
    group, before = stepper.group, stepper.group.face.baseline.tensors
    with stepper.as_particles():
        group.storage.collect()
        stacked = group.storage.stacked
        own = [name for name in group.face.table.names if name in stacked]
        if stepper.world.maximum(len(group) > 0 and not all(same(stacked[name][0], before[name]) for name in own)):
            return
        for shard in (each for each in islands[1:] if each.rows):
            for name, tensor in draw(derive(group.seed, "island", shard.first_index)).items():
                if name in stacked:
                    stacked[name][rows_within(shard, group)] = tensor.to(stacked[name])


class Start:
    """Scatters the particles, and remembers enough to take that back for weights which turn out not to train."""

    def __init__(self, steppers: Sequence[Stepper], settings: Settings) -> None:
        self._steppers, self._noisy = steppers, settings.gradient and settings.init in ("perturb", "uniform", "reset")
        # Except after a reset, the first particle keeps the user's weights.
        self._before = [each.fetch(0) if self._noisy and settings.init == "reset" else None for each in steppers]
        for stepper in steppers:
            group, face = stepper.group, stepper.group.face
            trained, first_index = face.optimization.trained_names(face.module), stepper.shard.first_index
            with stepper.as_particles():
                scatter(group.storage, face.table, settings.init, group.indices, first_index, trained, group.seed)

    def take_back_noise(self) -> list[dict[str, Tensor]]:
        """After the first step, for weights that were frozen by then or got no gradient. Returns those, by species."""
        return [
            self._take_back(*each) if self._noisy else {} for each in zip(self._steppers, self._before, strict=True)
        ]

    @staticmethod
    def _take_back(stepper: Stepper, before: dict[str, Tensor] | None) -> dict[str, Tensor]:
        group, table = stepper.group, stepper.group.face.table
        reached = set().union(*stepper.world.gather_objects(stepper.reached_names()))
        configs = zip(table.names, table.configs, strict=True)
        idle = [name for name, config in configs if name not in reached and config.operational and unconfigured(config)]
        if not reached or not idle:
            return {}
        first, last = stepper.fetch(0), stepper.fetch(stepper.shard.total - 1)
        # If they agree, a hook has set them since.
        values = {name: (before or first)[name] for name in idle if not torch.equal(first[name], last[name])}
        for name, value in values.items():
            group.storage.stacked[name].copy_(value)
        return values
