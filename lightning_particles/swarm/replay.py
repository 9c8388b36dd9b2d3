"""`ScheduleReplay`: trains one plain model with the values that a search found."""

import numbers
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_particles.fit import architectures
from lightning_particles.fit.state import SwarmState
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.slots import placed
from lightning_particles.runtime.lightning import LightningModule, Trainer, callbacks
from lightning_particles.runtime.namespaces import EitherCallback, both
from lightning_particles.runtime.trees import as_python
from lightning_particles.search.analysis import Analysis, ArchitecturePlan
from lightning_particles.search.distributions import Choice, Distribution, LogUniform, Uniform, distinct, is_number
from lightning_particles.search.factory import ModelFactory, set_values
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.surroundings import Surroundings
from lightning_particles.search.values import SearchedValues


class ScheduleReplay(EitherCallback):
    """Gives a plain model, at each optimizer step, the values that a swarm's `best_schedule` had then.

    Build the model with the values that set its architecture, as in `MyModel(**swarm.best_hyperparameters)`.

    Args:
        schedule: `(step, {name: value})` pairs in order. A value holds until the next one for its name.
    """

    def __init__(self, schedule: Sequence[Sequence[Any]]) -> None:
        self._steps: list[int] = []
        self._values: list[dict[str, Any]] = []
        pairs = as_python(schedule) if isinstance(schedule, Sequence) else [schedule]
        for pair in pairs:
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
            earlier = self._values[-1] if self._values else {}
            self._values.append(earlier | dict(values))
        self._space: SearchSpace | None = None
        self._searched = SearchedValues()
        self._place = -1  # of the pair that is in force
        self._bases: dict[str, float] = {}
        self._resumed = False
        self._for_fit = ExitStack()
        self._for_step = ExitStack()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(vars(pl_module).get("_state"), SwarmState):
            raise TypeError(
                "ScheduleReplay is for a plain fit; pass the model itself to Trainer.fit, not a SwarmModule."
            )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._values:
            return
        self._space = self._analyse(trainer, pl_module)
        self._place = -1
        attributes.assign(pl_module, self._space.at_base(), pl_module.device)
        for optimizer in trainer.optimizers:
            handle = optimizer.register_step_post_hook(lambda *_: self._for_step.close())
            self._for_fit.callback(handle.remove)
        for monitor in trainer.callbacks:  # type: ignore[attr-defined]
            if not isinstance(monitor, both(callbacks.LearningRateMonitor)):
                continue
            for hook in ("on_train_batch_start", "on_train_epoch_start"):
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
        apply = self._for_step.enter_context(self._scheduled(trainer).applied(trainer.optimizers, 0))
        apply()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        attributes.assign(pl_module, self._searched.reported_of(0), pl_module.device)
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        key = pl_module.CHECKPOINT_HYPER_PARAMS_KEY
        if self._space and isinstance(checkpoint.get(key), dict):
            for path, value in self._searched.reported_of(0).items():
                base, keys = items.split(path)
                if base.startswith("hparams."):
                    checkpoint[key] = items.with_item(checkpoint[key], [base.removeprefix("hparams."), *keys], value)

    @override
    def state_dict(self) -> dict[str, Any]:
        """The values with which the optimizer was built. The checkpoint's hyperparameters have the ones in use."""
        return {"bases": self._bases}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._bases = dict(state_dict["bases"])
        self._resumed = True

    def _close(self) -> None:
        self._for_step.close()
        self._for_fit.close()
        self._space = None
        self._searched = SearchedValues()

    def _advance(self, trainer: Trainer, module: LightningModule) -> None:
        place = max(0, bisect_right(self._steps, trainer.global_step) - 1)
        if self._space and place != self._place:
            self._place = place
            values = self._values[place]
            self._searched = self._space.values_for({name: [values[name]] for name in self._space.search})
            set_values(module, self._searched.in_module(0))

    def _scheduled(self, trainer: Trainer) -> SearchedValues:
        if self._space is None:
            return self._searched
        self._space.lift_floors(optimization := Optimization(trainer.optimizers, trainer.lr_scheduler_configs))
        return self._space.scheduled(self._searched, optimization)

    def _with_settings(self, hook: Callable[..., None], trainer: Trainer, module: LightningModule, *args: Any) -> None:
        self._advance(trainer, module)
        with self._scheduled(trainer).applied(trainer.optimizers, 0) as apply:
            apply()
            hook(trainer, module, *args)

    def _analyse(self, trainer: Trainer, module: LightningModule) -> SearchSpace:
        factory = ModelFactory(module, None, partial(architectures.set_up, trainer, "fit"), 0)
        search: dict[str, Distribution] = {}
        for name in self._values[0]:
            values = distinct(Choice([each[name] for each in self._values]).values)
            own = factory.current(name)
            if len(values) == 1 and own is not None and Choice(values).holds(own):
                continue
            if not all(map(is_number, values)) or (own is not None and len(values) == 1 and type(values[0]) is int):
                if values == [None] and own is None:
                    continue
                raise _needs_building(module, name, values[-1])
            # The analysis compares builds, so a constant needs a second value.
            low, *_, high = sorted([*values, *([] if values[1:] else [values[0] / 2 or 0.1])])
            search[name] = (LogUniform if low > 0 else Uniform)(float(low), float(high))
        (plan,) = Analysis(factory, search, Surroundings(trainer, module)).replan([ArchitecturePlan({}, None)])
        if plan.needs_building:
            name = plan.needs_building[0]
            raise _needs_building(module, name, self._values[-1][name])
        saved = self._bases if self._resumed else {}
        self._bases = {name: each.base for name, each in plan.bindings.items() if each.settings} | saved
        self._resumed = False
        bindings = {name: replace(each, base=self._bases.get(name)) for name, each in plan.bindings.items()}
        return SearchSpace(search, bindings, {}, {})


def _needs_building(module: LightningModule, name: str, value: Any) -> ValueError:
    return ValueError(
        f"schedule has {name}={value!r}, which sets the architecture of {type(module).__name__}; "
        "build the model with that."
    )
