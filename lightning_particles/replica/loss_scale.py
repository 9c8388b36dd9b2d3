"""`precision="16-mixed"`: each team scales its loss as a `GradScaler` would, so that its overflow stalls no other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_particles.population.teams import Team
from lightning_particles.replica.trainer_proxy import SoloStrategy, TrainerProxy
from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import Trainer


class _IdleScaler(GradScaler):
    """Stands in for the Trainer's scaler, which would look for gradients in the facade of the optimizers.

    Attributes:
        settings: The state of that scaler, from which every team starts.
        shown: The scale of the team that ran last, for the user's code to read.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__("cpu", enabled=False)
        self.settings, self.shown = settings, float(settings["scale"])

    def get_scale(self) -> float:
        return self.shown


@contextmanager
def scaled_by_teams(trainer: Trainer) -> Iterator[None]:
    """For the time of a fit. It does nothing unless the Trainer has a scaler."""
    plugin: Any = trainer.precision_plugin
    scaler = getattr(plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        yield
        return
    plugin.scaler = _IdleScaler(scaler.state_dict())
    try:
        yield
    finally:
        plugin.scaler = scaler


def scales_losses(trainer: Trainer) -> bool:
    return isinstance(getattr(trainer.precision_plugin, "scaler", None), _IdleScaler)


class LossScale:
    """One team's. Its members on a rank share the object, and its other ranks see the same overflows.

    Attributes:
        were_finite: Said of the latest gradients; None if there were none.
    """

    value: float
    _good_steps: int

    def __init__(self, trainer: Trainer) -> None:
        self._scaler: _IdleScaler = trainer.precision_plugin.scaler  # type: ignore[attr-defined]
        self.were_finite: bool | None = None
        self.load(None)

    @property
    def skips_step(self) -> bool:
        return not self.were_finite

    def scaled(self, loss: Tensor) -> Tensor:
        self._scaler.shown = self.value
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.value

    def unscale(self, gradients: Iterable[Tensor | None]) -> None:
        """Divide them in place."""
        self._scaler.shown = self.value
        present = [each for each in gradients if each is not None]
        self.were_finite = pytorch.unscale(present, self.value) if present else None

    def update(self) -> None:
        if self.were_finite is None:
            return
        settings = self._scaler.settings
        self._good_steps = self._good_steps + 1 if self.were_finite else 0
        if not self.were_finite:
            self.value *= settings["backoff_factor"]
        elif self._good_steps == settings["growth_interval"]:
            self._good_steps = 0
            if self.value * settings["growth_factor"] <= torch.finfo(torch.float32).max:
                self.value *= settings["growth_factor"]
        self._scaler.shown = self.value

    def state(self) -> tuple[float, int]:
        return self.value, self._good_steps

    def load(self, state: tuple[float, int] | None) -> None:
        """None gives the scale of a new fit."""
        self.value = state[0] if state else float(self._scaler.settings["scale"])
        self._good_steps = state[1] if state else 0
        self._scaler.shown = self.value


class ScaledStrategy(SoloStrategy):
    """It does what Lightning's `MixedPrecision` does, with the scale of the copy's team."""

    def __init__(self, proxy: TrainerProxy, scale: LossScale) -> None:
        super().__init__(proxy)
        self._scale = scale
        if any(isinstance(each, LBFGS) for each in proxy.optimizers):
            raise ValueError("LBFGS cannot run with the loss scale of '16-mixed'; use precision='bf16-mixed'.")

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> None:
        super().backward(self._scale.scaled(loss), optimizer, *args, **kwargs)

    def finish_gradients(self, optimizer: Optimizer) -> None:
        self._scale.unscale(each.grad for group in optimizer.param_groups for each in group["params"])
        super().finish_gradients(optimizer)
        if self.steps_optimizer:
            self._scale.update()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """The closure runs first, since the gradients decide whether there is a step."""
        with self.around_update(optimizer) if self.around_update else nullcontext(lambda: None) as gradients_final:
            result = closure()
            self.finish_gradients(optimizer)
            gradients_final()
            if self.steps_optimizer and not self._scale.skips_step:
                pytorch.step(optimizer, **kwargs)
        self._steps += 1
        return result


def scale_teams(proxies: Sequence[TrainerProxy], teams: Sequence[Team]) -> list[LossScale]:
    """Give each team a new scale, and return those; none unless the fit scales its losses."""
    if not proxies or not scales_losses(proxies[0].real):
        return []
    scales = [LossScale(proxies[0].real) for _ in teams]
    for team, scale in zip(teams, scales, strict=True):
        for row in team.rows:
            vars(proxies[row])["strategy"] = ScaledStrategy(proxies[row], scale)
    return scales
