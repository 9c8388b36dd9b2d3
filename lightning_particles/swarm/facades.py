"""The stand-ins for optimizers and schedulers that the swarm's `configure_optimizers` gives Lightning."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer

from lightning_particles.steps.group import Group
from lightning_particles.swarm.rates import FollowedGroup


def facades(groups: Sequence[Group], automatic: bool) -> tuple[list[Any], list[dict[str, Any]]]:
    """With one optimizer for all species, Lightning keeps its own accumulation, clipping checks and step count."""
    optimizers = [optimizer for group in groups for optimizer in group.shown.optimizers]
    if len(groups) > 1:
        for group in groups:
            group.optimizer_sync.name_groups(group.name)
    shown = {id(param_group): _shown(each, param_group) for each in groups for param_group in each.shown.groups}
    if automatic:
        joint = _facade_for(optimizers, shown)
        facade_of = {id(optimizer): joint for optimizer in optimizers}
    else:
        facade_of = {id(optimizer): _facade_for([optimizer], shown) for optimizer in optimizers}
    schedulers = []
    for group in groups:
        for position, config in enumerate(group.shown.schedulers):
            keys = [field.name for field in fields(config)] if automatic else ["name"]
            facade = SchedulerFacade(facade_of[id(config.scheduler.optimizer)], group.name, position)
            schedulers.append({key: getattr(config, key) for key in keys} | {"scheduler": facade})
    return [joint] if automatic else list(facade_of.values()), schedulers


def _shown(group: Group, param_group: dict[str, Any]) -> Any:
    return FollowedGroup(group, param_group) if group.space.settings or group.space.fixed else param_group


class _Stateless:
    """The state that a facade stands for is saved with the particles."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class OptimizerFacade(_Stateless, Optimizer):
    """Shows Lightning and its callbacks real parameter groups. The particles step inside the closure."""

    def __init__(self, param_groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        self._groups, self.defaults, self.state = param_groups, defaults, defaultdict(dict)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Without those of a pruned architecture."""
        return [each for each in self._groups if not isinstance(each, FollowedGroup) or each.group.shard.total]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError(
            "A callback cannot add a parameter group to a swarm, because each particle has its own optimizer; "
            "add it in a hook of the model, through self.optimizers()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerFacade, ([], {})


def _facade_for(optimizers: Sequence[Optimizer], shown: Mapping[int, Any]) -> OptimizerFacade:
    """One facade over these optimizers, under their class name, which `LearningRateMonitor` logs."""
    name = "+".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers)) or "NoOptimizer"
    param_groups = [shown[id(param_group)] for optimizer in optimizers for param_group in optimizer.param_groups]
    return type(name, (OptimizerFacade,), {})(
        param_groups, dict(optimizers[0].defaults) if len(set(map(type, optimizers))) == 1 else {}
    )


@dataclass(eq=False)
class SchedulerFacade(_Stateless):
    """Stands for one scheduler of one species."""

    optimizer: Optimizer
    species: str
    position: int
