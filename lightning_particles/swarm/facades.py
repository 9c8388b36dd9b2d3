"""The stand-ins for optimizers and schedulers that the swarm's `configure_optimizers` gives Lightning."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_particles.fit.fit import Fit
from lightning_particles.runtime.lightning import LRSchedulerConfig
from lightning_particles.steps.group import Group
from lightning_particles.swarm.rates import FollowedGroup


class Facades:
    """With one optimizer for all species, Lightning keeps its own accumulation, clipping checks and step count.

    Of a species' architectures, they show the one that leads.
    """

    def __init__(self, fit: Fit, automatic: bool) -> None:
        self._fit, self._automatic = fit, automatic
        self._species = {each.group: each.species for each in fit.results}
        counts = {self._species[group.name]: len(group.shown.optimizers) for group in fit.groups}
        self._has_several_species = len(counts) > 1
        places = [(species, position) for species, count in counts.items() for position in range(count)]
        if automatic:
            self._optimizers = [self._facade_for(places)]
            self._facade_at = dict.fromkeys(places, self._optimizers[0])
        else:
            self._optimizers = [self._facade_for([place]) for place in places]
            self._facade_at = dict(zip(places, self._optimizers, strict=True))
        for group in fit.groups:
            group.optimizer_sync.on_restructure = self._renew_schedulers

    def configured(self) -> tuple[list[Any], list[dict[str, Any]]]:
        """What `configure_optimizers` returns."""
        keys = [each.name for each in fields(LRSchedulerConfig)] if self._automatic else ["scheduler", "name"]
        return self._optimizers, [{key: getattr(each, key) for key in keys} for each in self._schedulers()]

    def _renew_schedulers(self) -> None:
        self._fit.trainer.strategy.lr_scheduler_configs = self._schedulers()

    def _schedulers(self) -> list[LRSchedulerConfig]:
        """Architectures whose schedulers step at the same times have one facade for them."""
        found: dict[Any, Any] = {}
        for group in self._fit.groups:
            species, optimizers = self._species[group.name], group.shown.optimizers
            for position, config in enumerate(group.shown.schedulers):
                at = next((at for at, each in enumerate(optimizers) if each is config.scheduler.optimizer), 0)
                key = species, position, config.interval, config.frequency, config.monitor, config.reduce_on_plateau
                facade: Any = SchedulerFacade(self._facade_at.get((species, at), self._optimizers[0]), [], position)
                found.setdefault(key, replace(config, scheduler=facade)).scheduler.groups.append(group.name)
        return list(found.values())

    def _facade_for(self, places: Sequence[tuple[str, int]]) -> "OptimizerFacade":
        """One facade over these optimizers, under their class name, which `LearningRateMonitor` logs."""
        optimizers = [self._leading(species).shown.optimizers[position] for species, position in places]
        name = "+".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers)) or "NoOptimizer"
        defaults = dict(optimizers[0].defaults) if len(set(map(type, optimizers))) == 1 else {}
        return type(name, (OptimizerFacade,), {})(partial(self._param_groups, places), defaults)

    def _param_groups(self, places: Sequence[tuple[str, int]]) -> list[Any]:
        """`LearningRateMonitor` needs the names of all to differ."""
        found: list[Any] = []
        for species, position in places if self._fit.groups else ():
            group = self._leading(species)
            numbers = {id(each): number for number, each in enumerate(group.shown.groups, 1)}
            for optimizer in group.shown.optimizers[position : position + 1]:
                for own in optimizer.param_groups:
                    own_name = own.get("name", f"pg{numbers[id(own)]}")
                    name = f"{species}/{own_name}" if self._has_several_species else None
                    found.append(FollowedGroup(group, own, name) if name or group.space.settings else own)
        return found

    def _leading(self, species: str) -> Group:
        groups = [each for each in self._fit.groups if self._species[each.name] == species]
        if len(groups) == 1:
            return groups[0]
        leaders = [(each.result.bests.leader, each.group) for each in self._fit.islands if each.group in groups]
        costs = [(leader.cost, groups.index(group)) for leader, group in leaders if leader]
        return groups[min(costs)[1] if costs else 0]


class _Stateless:
    """The state that a facade stands for is saved with the particles."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class OptimizerFacade(_Stateless, Optimizer):
    """Shows Lightning and its callbacks real parameter groups. The particles step inside the closure."""

    def __init__(self, param_groups: Callable[[], list[Any]], defaults: dict[str, Any]) -> None:
        self._param_groups, self.defaults, self.state = param_groups, defaults, defaultdict(dict)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._param_groups()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError(
            "This optimizer only stands for those of the particles, so it cannot take a parameter group; use the "
            "trainer that a callback's hook is given, or self.optimizers() in a hook of the model."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerFacade, (list, {})


@dataclass(eq=False)
class SchedulerFacade(_Stateless):
    """Stands for the scheduler at one position in each of these groups."""

    optimizer: Optimizer
    groups: list[str]
    position: int
