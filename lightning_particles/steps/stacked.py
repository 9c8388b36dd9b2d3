"""One optimizer update for a whole shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_particles.population.storage import parameters_by_name
from lightning_particles.replica.optimizers import rebuilt, settings_of
from lightning_particles.runtime import pytorch
from lightning_particles.search.values import SearchedValues
from lightning_particles.vmap.reasons import NotVectorizable


@dataclass(frozen=True)
class Stacking:
    """An optimizer whose update is elementwise, so that stacking changes nothing.

    Attributes:
        proportional: Whether the update is proportional to the rate, which lets each particle have its own.
        scalars: The keys of its state that hold one number for a whole tensor.
        fuses: Whether its fused kernel is used unless the user chose another.
    """

    proportional: bool = True
    scalars: tuple[str, ...] = ("step",)
    fuses: bool = False


STACKINGS: dict[type[optim.Optimizer], Stacking] = {
    **dict.fromkeys((optim.SGD, optim.Adamax, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta), Stacking()),
    **dict.fromkeys((optim.Adam, optim.AdamW), Stacking(fuses=True)),
    optim.NAdam: Stacking(scalars=("step", "mu_product")),
    optim.Rprop: Stacking(proportional=False),
    optim.ASGD: Stacking(proportional=False, scalars=("step", "eta", "mu")),
}


def _stacking(optimizer: optim.Optimizer) -> Stacking:
    name, stacking = type(optimizer).__name__, STACKINGS.get(type(optimizer))
    if stacking is None:
        raise NotVectorizable(f"{name} is not known to treat stacked weights as it treats separate ones")
    if pytorch.has_step_hooks(optimizer):
        raise NotVectorizable("the optimizer has step hooks")
    return stacking


def needs_rows(optimizer: optim.Optimizer, searched: SearchedValues) -> bool:
    """Whether the particles' settings differ in a way that one stacked update cannot follow."""
    stacking = _stacking(optimizer)
    others = any(setting.key not in ("lr", "weight_decay") for setting in searched.settings)
    return others or (bool(searched.settings) and not stacking.proportional)


def _names_by_group(optimizer: optim.Optimizer, parameters: Mapping[str, Tensor]) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    if any(id(each) not in names for group in optimizer.param_groups for each in group["params"]):
        raise NotVectorizable("the optimizer holds a tensor that is no parameter of the model")
    return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]


class RowOptimizers:
    """Each particle's own optimizer steps on its row of the stacked gradients, with the first one's settings.

    Attributes:
        skipped: The rows that take no step.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizers: Sequence[optim.Optimizer],
        leaves: Mapping[str, Tensor],
        searched: SearchedValues,
    ) -> None:
        self._members, self._leaves, self._searched = optimizers, leaves, searched
        self.skipped: list[int] = []
        self._parameters = [parameters_by_name(module) for module in modules]
        self.names_by_group = _names_by_group(optimizers[0], self._parameters[0])

    def set_values(self, searched: SearchedValues) -> None:
        self._searched = searched

    def step(self) -> None:
        settings = [settings_of(group) for group in self._members[0].param_groups]
        gradients = {name: leaf.grad.unbind() for name, leaf in self._leaves.items() if leaf.grad is not None}
        for row, (member, parameters) in enumerate(zip(self._members, self._parameters, strict=True)):
            for group, values in zip(member.param_groups, settings, strict=True):
                group.update(values)
            if row in self.skipped:
                continue
            for name, rows in gradients.items():
                parameters[name].grad = rows[row]
            with self._searched.applied([member], row) as apply_values:
                apply_values()
                pytorch.step(member)
            for name in gradients:
                parameters[name].grad = None

    def give_state(self) -> None:
        """The particles' optimizers never gave it up."""


class StackedOptimizer:
    """Takes over the state of the particles' optimizers, and follows the first one's settings.

    With searched rates or decays it steps zeros in place of the weights. That yields the update itself, which is then
    scaled for each particle.

    Args:
        leaves: The stacked tensors to update, by parameter name.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizers: Sequence[optim.Optimizer],
        leaves: Mapping[str, Tensor],
        searched: SearchedValues,
    ) -> None:
        self._stacking = _stacking(optimizers[0])
        self._members, self._leaves = optimizers, leaves
        self._parameters = [parameters_by_name(module) for module in modules]
        self.names_by_group = _names_by_group(optimizers[0], self._parameters[0])
        self._scaled = bool(searched.settings)
        self._stepped = {
            name: torch.zeros_like(leaves[name]) if self._scaled else leaves[name]
            for names in self.names_by_group
            for name in names
            if name in leaves
        }
        by_id = {id(self._parameters[0][name]): tensor for name, tensor in self._stepped.items()}
        self._optimizer = rebuilt(optimizers[0], by_id)
        self._forced = self._forced_settings()
        self._take_state()
        self.set_values(searched)

    def set_values(self, searched: SearchedValues) -> None:
        self._factors: dict[str, Tensor] = {}
        self._decays: dict[str, Tensor] = {}
        if not self._scaled:
            return
        for group, names in zip(self._members[0].param_groups, self.names_by_group, strict=True):
            columns = {"lr": [1.0] * len(self._members)} | searched.columns(self._members[:1], group)
            for name in filter(self._stepped.__contains__, names):
                tensor = self._stepped[name]
                for key, values in columns.items():
                    table = self._factors if key == "lr" else self._decays
                    table[name] = tensor.new_tensor(values).view(-1, *[1] * (tensor.dim() - 1))

    @torch.no_grad()
    def step(self) -> None:
        groups = self._members[0].param_groups
        for group, source in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(settings_of(source), **self._forced)
        if not self._scaled:
            pytorch.step(self._optimizer)
            return
        for group, names in zip(groups, self.names_by_group, strict=True):
            for name in filter(self._stepped.__contains__, names):
                self._prepare(name, group, self._decays.get(name))
        pytorch.step(self._optimizer)
        for name, update in self._stepped.items():
            if update.grad is not None:
                self._leaves[name].addcmul_(update, self._factors[name])
                update.grad = None

    @property
    def is_adam(self) -> bool:
        """Whether the update is Adam's or AdamW's, on real numbers."""
        return self._stacking.fuses and not any(map(torch.is_complex, self._stepped.values()))

    def adam_state(self, name: str) -> dict[str, Tensor]:
        """For an update made elsewhere: the moments and the step, and the searched `factor` and `decay` as columns."""
        tensor, groups = self._stepped[name], self._members[0].param_groups
        group = next(group for group, names in zip(groups, self.names_by_group, strict=True) if name in names)
        state = self._optimizer.state[tensor]
        state["step"] = state.get("step", torch.zeros((), dtype=torch.float32)).to(tensor.device)
        for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
            if key not in state and (group["amsgrad"] or key != "max_exp_avg_sq"):
                state[key] = torch.zeros_like(tensor)
        if not self._scaled:
            return dict(state)
        return state | {"factor": self._factors[name]} | ({"decay": self._decays[name]} if name in self._decays else {})

    def give_state(self) -> None:
        """Fill the particles' own optimizers with views of the stacked state."""
        for name, tensor in self._stepped.items():
            if state := self._optimizer.state.get(tensor):
                columns = {key: self._rows(value) for key, value in state.items()}
                for row, (member, parameters) in enumerate(zip(self._members, self._parameters, strict=True)):
                    member.state[parameters[name]] = {key: column[row] for key, column in columns.items()}

    def _rows(self, value: Any) -> Sequence[Any]:
        count = len(self._members)
        if not isinstance(value, Tensor):
            return [value] * count
        if not value.dim():  # Each copy from a GPU waits for it, so there is one for all.
            value = (value.cpu() if "fused" in self._forced else value).repeat(count)
        return value.unbind()

    def _prepare(self, name: str, group: dict[str, Any], searched_decay: Tensor | None) -> None:
        leaf, update = self._leaves[name], self._stepped[name]
        update.grad = leaf.grad
        if leaf.grad is None:
            return
        decay = group["weight_decay"] if searched_decay is None else searched_decay
        decays = searched_decay is not None or bool(decay)
        if decays and group.get("decoupled_weight_decay"):
            # This decay is proportional to the rate too, so the update starts from it.
            torch.mul(leaf, decay * -group["lr"], out=update)
            return
        update.zero_()
        if decays:
            update.grad = leaf.grad + leaf * (-decay if group.get("maximize") else decay)

    def _forced_settings(self) -> dict[str, Any]:
        forced: dict[str, Any] = {"weight_decay": 0.0} if self._scaled else {}
        groups = self._members[0].param_groups
        undecided = not any(group.get(key) for group in groups for key in ("foreach", "capturable", "differentiable"))
        if (
            self._stacking.fuses
            and undecided
            and all(group["fused"] is None for group in groups)
            and all(each.is_floating_point() and each.device.type in ("cpu", "cuda") for each in self._stepped.values())
        ):
            forced["fused"] = True
        return forced

    def _take_state(self) -> None:
        stacked = {}
        for name, tensor in self._stepped.items():
            states = [
                member.state.get(own[name], {}) for member, own in zip(self._members, self._parameters, strict=True)
            ]
            if any(state.keys() != states[0].keys() for state in states):
                raise NotVectorizable(f"only some particles have optimizer state for {name!r}")
            if states[0]:
                stacked[tensor] = {key: self._stack(key, [state[key] for state in states], tensor) for key in states[0]}
        self._optimizer.state.update(stacked)
        for member in self._members:
            member.state.clear()

    def _stack(self, key: str, values: list[Any], tensor: Tensor) -> Any:
        if isinstance(values[0], Tensor) and key not in self._stacking.scalars:
            return torch.stack(values)
        numbers = torch.stack(values).tolist() if isinstance(values[0], Tensor) else values
        if any(number != numbers[0] for number in numbers):
            raise NotVectorizable(f"the particles' optimizers differ in {key!r}")
        if isinstance(values[0], Tensor) and "fused" in self._forced:
            return values[0].to(tensor.device, torch.float32, copy=True)
        return values[0]
