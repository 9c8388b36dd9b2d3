"""`ScheduleReplay`: trains one plain model with the values that a search found."""

import numbers
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_particles.replica import attributes
from lightning_particles.replica.slots import placed
from lightning_particles.runtime.lightning import LightningModule, Trainer, callbacks
from lightning_particles.runtime.namespaces import EitherCallback, both
from lightning_particles.runtime.trees import as_python
from lightning_particles.search.blueprint import Blueprint
from lightning_particles.search.distributions import Choice, distinct, is_number
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.study import Shape, Study
from lightning_particles.search.tuning import Tuning
from lightning_particles.swarm import shaping
from lightning_particles.swarm.module import SwarmModule


class ScheduleReplay(EitherCallback):
    """Gives a plain model, at each optimizer step, the values that a swarm's `best_schedule` had then.

    Build the model with the values that shape it, as in `MyModel(**swarm.best_hyperparameters)`.

    Args:
        schedule: `(step, {name: value})` pairs in order. A value holds until the next one for its name.
    """

    def __init__(self, schedule: Sequence[Sequence[Any]]) -> None:
        self._steps: list[int] = []
        self._values: list[dict[str, Any]] = []
        for pair in as_python(schedule) if isinstance(schedule, Sequence) else [schedule]:
            step, values = pair if isinstance(pair, Sequence) and len(pair) == 2 else (None, None)
            in_order = isinstance(step, numbers.Integral) and int(step) >= max(self._steps, default=0)
            if not in_order or not isinstance(values, Mapping):
                raise ValueError(
                    f"schedule must be (step, {{name: value}}) pairs in order, as best_schedule is; got {pair!r}."
                )
            if self._values and (late := values.keys() - self._values[0].keys()):
                raise ValueError(
                    f"schedule gives {min(late)!r} only from step {step} on; give it in the first pair too."
                )
            self._steps.append(int(step))  # type: ignore[arg-type]
            self._values.append((self._values[-1] if self._values else {}) | dict(values))
        self._space: SearchSpace | None = None
        self._tuning, self._place = Tuning(), -1
        self._for_fit, self._for_step = ExitStack(), ExitStack()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(pl_module, SwarmModule):
            raise TypeError(
                "ScheduleReplay is for a plain fit; pass the model itself to Trainer.fit, not a SwarmModule."
            )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._values:
            return
        self._space, self._place = self._study(trainer, pl_module), -1
        for optimizer in trainer.optimizers:
            self._for_fit.callback(optimizer.register_step_post_hook(lambda *_: self._for_step.close()).remove)
        for monitor in trainer.callbacks:  # type: ignore[attr-defined]
            for hook in ("on_train_batch_start", "on_train_epoch_start") * isinstance(
                monitor, both(callbacks.LearningRateMonitor)
            ):
                shown = partial(self._with_settings, getattr(monitor, hook))
                self._for_fit.enter_context(placed([((vars(monitor), hook), shown)]))
        self._advance(trainer, pl_module)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._advance(trainer, pl_module)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """For the update alone, as in a swarm, so that a scheduler never sees the searched values."""
        self._for_step.close()
        self._for_step.enter_context(self._tuning.applied(trainer.optimizers, 0))()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        attributes.assign(pl_module, self._tuning.reported_of(0), pl_module.device)
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        self._for_step.close()
        self._for_fit.close()
        self._space, self._tuning = None, Tuning()

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        place = max(0, bisect_right(self._steps, trainer.global_step) - 1)
        if self._space and place != self._place:
            self._place, values = place, self._values[place]
            self._tuning = self._space.tuning_for({name: [values[name]] for name in self._space.search})
            attributes.assign(module, self._tuning.attributes_of(0), module.device)

    def _with_settings(self, hook: Callable[..., None], trainer: Trainer, module: LightningModule, *args: Any) -> None:
        self._advance(trainer, module)
        with self._tuning.applied(trainer.optimizers, 0) as apply:
            apply()
            hook(trainer, module, *args)

    def _study(self, trainer: Trainer, module: LightningModule) -> SearchSpace:
        blueprint = Blueprint(module, None, partial(shaping.set_up, trainer, "fit"), 0)
        search, kind = {}, type(module).__name__
        for name in self._values[0]:
            values = distinct(Choice([each[name] for each in self._values]).values)
            own = blueprint.current(name)
            if len(values) == 1 and own is not None and attributes.same(Choice([own]).values[0], values[0]):
                continue
            if not all(map(is_number, values)) or (own is not None and not any(type(each) is float for each in values)):
                if values == [None] and own is None:
                    continue
                raise ValueError(f"schedule has {name}={values[-1]!r}, which shapes {kind}; build the model with that.")
            search[name] = Choice([float(values[0]), *(values[1:] or [values[0] / 2 or 0.1])])
        study = Study(blueprint, search, partial(shaping.try_optimizers, trainer), trainer.datamodule)  # type: ignore[attr-defined]
        (shape,) = study.plan(1, 0, [Shape({}, None)])
        if shape.needs_building:
            name = shape.needs_building[0]
            raise ValueError(
                f"schedule has {name}={self._values[-1][name]!r}, which shapes {kind}; build the model with that."
            )
        return SearchSpace(search, shape.effects, {}, {})
