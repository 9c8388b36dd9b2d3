"""Run a function once, with one module standing for all rows. Steps and scoring both come through here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_particles.replica import attributes
from lightning_particles.replica.slots import Slot, placed, tensor_slots
from lightning_particles.vmap.axis import Level, particle_axis
from lightning_particles.vmap.draws import KeyedDraws, may_draw
from lightning_particles.vmap.lowerings import LOWERINGS
from lightning_particles.vmap.metrics import MetricRouter

_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)


class Host:
    """A module that stands for `size` rows during a call.

    Args:
        twins: Gives each row's own metric at a dotted path.
    """

    def __init__(
        self, module: nn.Module, size: int, twins: Callable[[str], Sequence[Any]], device: torch.device
    ) -> None:
        self._module, self._size, self._device = module, size, device
        self._slots = tensor_slots(module)
        self._tuned: list[tuple[Slot, Tensor]] = []
        self.metrics = MetricRouter(module, twins)

    def tune(self, values: Mapping[str, list[float]]) -> None:
        """Give each row its own value of the attributes at these paths."""
        holders, self._tuned = attributes.holders(self._module) if values else {}, []
        for path, column in values.items():
            prefix, dot, key = path.rpartition(".")
            self._tuned.append(((holders[prefix + dot], key), torch.tensor(column, device=self._device)))

    def call(
        self, function: Callable[[Any], Any], rows: Any, tensors: Mapping[str, Tensor], key_of: Callable[[int], int]
    ) -> tuple[Any, dict[str, Tensor | None]]:
        """Return `function(rows)` and the tensors that it rebound on the module.

        All tensors that go in and come out have a leading particle axis. `key_of(row)` keys a row's random draws.
        """
        draws = KeyedDraws(key_of, self._size, self._device)
        with particle_axis(self._size) as level:
            values = {name: level.wrap(tensor) for name, tensor in tensors.items() if name in self._slots}
            weights = [(slot, value) for name, value in values.items() for slot in self._slots[name]]
            searched = [(slot, level.wrap(column)) for slot, column in self._tuned]
            with placed([*weights, *searched, *self.metrics.begin(level)]):
                argument = None if rows is None else level.wrap_all(rows)
                with _Lowering(level, draws):
                    result = function(argument)
                rebound = {
                    name: level.unwrap_all(table[key])
                    for name, value in values.items()
                    for table, key in self._slots[name]
                    if table[key] is not value
                }
                result = level.unwrap_all(result)
        draws.check_none_escaped()
        return result, rebound


class _Lowering(TorchFunctionMode):
    """Reroutes the calls of an unmodified step. Being active also turns off attention's fused inference path."""

    def __init__(self, level: Level, draws: KeyedDraws) -> None:
        super().__init__()
        self._level, self._draws = level, draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel := LOWERINGS.get(func):
            result = kernel(self._level, *args, **kwargs)
            if result is not NotImplemented:
                return result
        elif may_draw(getattr(func, "__name__", "")):
            if func in _ATTENTION:
                with sdpa_kernel(SDPBackend.MATH), self._draws:
                    return func(*args, **kwargs)
            with self._draws:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
