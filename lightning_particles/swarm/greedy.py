"""Weights for an ensemble, by forward selection with replacement (Caruana et al., 2004)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torchmetrics import Metric

from lightning_particles.fit.settings import Settings, Unsaved
from lightning_particles.fitness.batches import validation_batches
from lightning_particles.fitness.sources import resolve
from lightning_particles.population.keys import kept_random_state, keyed
from lightning_particles.population.storage import stand_ins
from lightning_particles.replica.attributes import same
from lightning_particles.replica.trainer_proxy import TrainerProxy, plain_copy
from lightning_particles.runtime.namespaces import DATA_MODULES, as_new
from lightning_particles.runtime.patches import without_process_group
from lightning_particles.runtime.trees import fresh
from lightning_particles.swarm.ensemble import Combine, Ensemble, answered_by, combined
from lightning_particles.swarm.trainers import quiet_trainer

# No weight is finer than one in this many, or in twice the number of members.
_ROUNDS = 16
Counts = tuple[int, ...]


def greedy_counts(
    members: Sequence[Any], combine: Combine | None, settings: Settings, training: Mapping[str, Any], data: Any
) -> Counts:
    """How often each member counts. `data` gives the validation loaders; None leaves that to the model."""
    if isinstance(settings.fitness, Unsaved):
        raise ValueError(
            f"weights='greedy' needs your fitness ({settings.fitness.name}), which the checkpoint could not hold; "
            "pass fitness= to load_from_checkpoint again."
        )
    # A Trainer moves and casts what it runs, and calls `setup` again.
    copies = [plain_copy(each, stand_ins(each, {})) for each in members]
    weigher = _Weigher(copies, combine, settings, training.get("fitness_key", 0))
    trainer = quiet_trainer(members[0], training, limit_val_batches=training.get("limit_val_batches") or 1.0)
    given = {"datamodule": data} if isinstance(data, DATA_MODULES) else {"dataloaders": data}
    with kept_random_state(trainer.strategy.root_device), without_process_group():
        trainer.validate(weigher, verbose=False, **given)
    return weigher.found


def select(cost: Callable[[Counts], float], size: int) -> Counts:
    """Add the member that helps most, again and again, and keep the best mix met. Equal weights compete too."""
    counts, met = (0,) * size, []
    for _ in range(max(_ROUNDS, 2 * size)):
        counts = min((tuple(n + (place == added) for place, n in enumerate(counts)) for added in range(size)), key=cost)
        met.append(counts)
    best = min([*met, (1,) * size], key=cost)
    return tuple(count // math.gcd(*best) for count in best)


class _Weigher(Ensemble):
    """A validation that does nothing but weigh. Lightning sets up the data and the device for it."""

    def __init__(self, members: Sequence[Any], combine: Combine | None, settings: Settings, key: int) -> None:
        super().__init__(members, combine)
        self._settings, self._key, self.found = settings, key, self._counts
        # For each call of `forward` in a scoring: its arguments, and the output of every member.
        self._calls: dict[int, tuple[Any, list[Any]]] = {}
        self.__dict__["validation_step"] = self._skip

    def _skip(self, *args: Any, dataloader_idx: None = None) -> None:
        pass

    def _on_first(self, hook: str, *args: Any) -> None:
        pass

    def on_validation_start(self) -> None:
        with keyed(self._key, self.device):
            loaders = as_new(self.trainer.val_dataloaders)
            batches = validation_batches(self.trainer, loaders, self._settings.fitness_batches)
        fitness = self._run(partial(resolve, self._settings.fitness, batches, True), None)

        @cache
        def cost(counts: Counts) -> float:
            value = self._settings.sign * float(self._run(fitness, counts))
            return value if math.isfinite(value) else math.inf

        self.found = select(cost, len(self.members))

    def _run(self, evaluate: Callable[[Any, TrainerProxy], Any], counts: Counts | None) -> Any:
        """On a copy of the first member, whose `forward` is that mix of all."""
        module = plain_copy(self.members[0], stand_ins(self.members[0], {}))
        for part in module.modules():
            if isinstance(part, Metric):
                part.reset()
        proxy, places = TrainerProxy(self.trainer, module, False, trial=True), iter(range(2**62))

        def forward(*args: Any, **kwargs: Any) -> Any:
            outputs = self._outputs(next(places), args, kwargs)
            pairs = [(fresh(each), n) for each, n in zip(outputs, counts or self._counts, strict=True) if n]
            return combined([output for output, _ in pairs], [n for _, n in pairs], self.combine)

        caller = "The fitness" if counts else None
        with keyed(self._key, self.device), torch.no_grad(), answered_by(forward, module, caller):
            return evaluate(module, proxy)

    def _outputs(self, place: int, args: Any, kwargs: Any) -> list[Any]:
        """The members run again only if the arguments depend on the mix, as in a model that is fed its own output."""
        if place not in self._calls or not same(self._calls[place][0], (args, kwargs), depth=8):
            outputs = [member(*fresh(args), **fresh(kwargs)) for member in self.members]
            self._calls[place] = fresh((args, kwargs)), outputs
        return self._calls[place][1]
