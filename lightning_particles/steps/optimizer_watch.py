"""What a vectorized step may do to the optimizer that stands for all particles', and how that is undone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.slots import placed
from lightning_particles.runtime import pytorch
from lightning_particles.vmap.reasons import Refused


class OptimizerWatch:
    """A step may change settings. It may not use the state, which is stacked elsewhere, or change the parameters."""

    def __init__(self, optimization: Optimization) -> None:
        self._optimization, self._optimizer = optimization, optimization.optimizers[0]
        self._sizes = self._group_sizes()

    @contextmanager
    def watching(self) -> Iterator[None]:
        state = _HiddenState()
        with placed([((vars(self._optimizer), "state"), state)]):
            yield
        if state.refusal:
            raise state.refusal
        if pytorch.has_step_hooks(self._optimizer) or self._sizes != self._group_sizes():
            raise Refused("gives the optimizer a hook or other parameters", "do that in configure_optimizers")

    def save(self) -> Callable[[], None]:
        """Return a function that puts the optimizer and its schedulers back as they are now."""
        optimization, optimizer = self._optimization, self._optimizer
        tables = [*optimization.groups, *(vars(config.scheduler) for config in optimization.schedulers)]
        tables += pytorch.step_hooks(optimizer)
        copies = [dict(table) for table in tables]

        def restore() -> None:
            for table, saved in zip(tables, copies, strict=True):
                table.clear()
                table.update(saved)
            del optimizer.param_groups[len(self._sizes) :]
            for settings, count in zip(optimizer.param_groups, self._sizes, strict=True):
                del settings["params"][count:]

        return restore

    def _group_sizes(self) -> list[int]:
        return [len(settings["params"]) for settings in self._optimizer.param_groups]


class _HiddenState(dict[Any, Any]):
    refusal: Refused | None = None

    def _refuse(self, *args: Any) -> Any:
        self.refusal = Refused("uses the optimizer's state", "read it in a hook such as on_train_batch_end")
        raise self.refusal

    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = _refuse
    get = keys = values = items = clear = pop = setdefault = update = _refuse  # type: ignore[assignment]
