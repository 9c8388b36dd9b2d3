"""The private tables in which PyTorch keeps the hooks of layers and parameters, and its parametrizations."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

# The name of a parameter, or "" for the layer itself, and that of the table.
Place = tuple[str, str]
_FORWARD = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
_BACKWARD = ("_backward_pre_hooks", "_backward_hooks")
_OF_A_PARAMETER = ("_backward_hooks", "_post_accumulate_grad_hooks")
_IS_FULL = "_is_full_backward_hook"


def forward_tables(layer: nn.Module) -> dict[Place, Any]:
    """Those that are in use."""
    own = vars(layer)
    if not (own.get("_forward_pre_hooks") or own.get("_forward_hooks")):
        return {}
    return {("", name): own[name] for name in _FORWARD if own[name]}


def gradient_tables(layer: nn.Module) -> dict[Place, Any]:
    """Those that are in use, of the layer and of its own parameters."""
    own = vars(layer)
    found = {("", name): own[name] for name in _BACKWARD if own.get(name)}
    if found:
        found["", _IS_FULL] = own[_IS_FULL]
    for key, parameter in layer._parameters.items():
        if parameter is not None and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
            found |= {(key, name): table for name in _OF_A_PARAMETER if (table := getattr(parameter, name))}
    return found


def table_at(layer: nn.Module, place: Place) -> Any:
    """A parameter has none before its first hook, so this makes it."""
    key, name = place
    owner = layer._parameters[key] if key else layer
    if getattr(owner, name) is None:
        setattr(owner, name, OrderedDict())
    return getattr(owner, name)


def set_tables(layer: nn.Module, old: Mapping[Place, Any], new: Mapping[Place, Any]) -> None:
    """Fill the tables in place, so that the handles of their hooks still work."""
    for place in {*old, *new} - {("", _IS_FULL)}:
        table = table_at(layer, place)
        table.clear()
        table.update(new.get(place, {}))
        # The keys may come from another process.
        RemovableHandle.next_id = max(RemovableHandle.next_id, 1 + max(table, default=0))
    if ("", _IS_FULL) in new:
        vars(layer)[_IS_FULL] = new["", _IS_FULL]


def parametrize_class(layer: nn.Module) -> None:
    """Give a layer that has its `parametrizations` the class through which they act."""
    parametrize._inject_new_class(layer)
    for name in layer._modules["parametrizations"]:  # type: ignore[union-attr]
        parametrize._inject_property(layer, name)
