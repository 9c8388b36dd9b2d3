"""A shard's weights, stacked along a leading particle axis, and modules that are views of the rows."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.particles.copying import copies
from lightning_particles.population.roles import Role
from lightning_particles.population.world import as_real, as_rows
from lightning_particles.runtime.pytorch import tensor_tables

_ALIGNMENT = 64
_ODD = 0x2545F4914F6CDD1D


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    if _lists_its_own(module):
        return chain(module.named_parameters(), module.named_buffers())
    layers = list(module.named_modules())
    return chain(_members(layers, 0).items(), _members(layers, 1).items())


def parameters_by_name(module: nn.Module) -> dict[str, Any]:
    """`dict(module.named_parameters())`, in half the time. Setting up calls this several times for each particle."""
    return dict(module.named_parameters()) if _lists_its_own(module) else _members(module.named_modules(), 0)


def _lists_its_own(module: nn.Module) -> bool:
    kind = type(module)
    return kind.named_parameters is not nn.Module.named_parameters or kind.named_buffers is not nn.Module.named_buffers


def _members(layers: Iterable[tuple[str, nn.Module]], table: int) -> dict[str, Any]:
    found, seen = {}, {id(None)}
    for prefix, layer in layers:
        for key, tensor in tensor_tables(layer)[table].items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                found[f"{prefix}.{key}" if prefix else key] = tensor
    return found


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def stand_ins(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """The `replace` argument of `copy_module` for a copy that views these tensors and shares all others."""
    return _stand_ins(dict(named_tensors(module)), tensors)


def _stand_ins(originals: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    replacements = {}
    for name, original in originals.items():
        # `.data` gives a view with a version counter of its own, so one particle's update never voids another's graph.
        tensor = tensors[name].data if name in tensors else original
        if tensor is not original and isinstance(original, nn.Parameter):
            tensor = nn.Parameter(tensor, original.requires_grad)
        replacements[id(original)] = tensor
    return replacements


class Storage:
    """The tensors of one species on one rank.

    Attributes:
        stacked: `[teams, ...]` for each buffer and each parameter that particles own.
        shared: The single value of each parameter that the species trains together.
        modules: One module for each particle. Its tensors are views of its team's row, or the prototype's frozen ones.
        sizes: How many of those each row has.
    """

    def __init__(self, prototype: nn.Module, roles: Mapping[str, Role], sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.count = count = len(sizes)
        self.roles = dict(roles)
        self.stacked: dict[str, Tensor] = {}
        self.shared: dict[str, Tensor] = {}
        # Masks and range trackers start with infinities, which are no sign of a dead particle.
        self.finite_names: list[str] = []
        for name, tensor in named_tensors(prototype):
            role, tensor = roles.get(name, Role.OWN), tensor.detach()
            if role is Role.SHARED:
                self.shared[name] = tensor.clone(memory_format=torch.contiguous_format)
            elif role is Role.OWN:
                self.stacked[name] = tensor.new_empty(count, *tensor.shape).copy_(tensor)
                if (
                    is_inexact(tensor)
                    and not bool(tensor.isinf().any())
                    and (name in roles or not bool(tensor.isnan().any()))
                ):
                    self.finite_names.append(name)
        originals = dict(named_tensors(prototype))
        self.modules = list(copies(prototype, (_stand_ins(originals, views) for views in self._views())))
        self._shapes = {name: tensor.shape for name, tensor in originals.items()}
        self._parameters = {id(module): list(module.parameters()) for module in self.modules}

    @property
    def leads(self) -> list[Any]:
        """The first module of each row."""
        return [self.modules[stop - size] for size, stop in zip(self.sizes, accumulate(self.sizes), strict=True)]

    def part(self, rows: slice, modules: slice, sizes: Sequence[int]) -> "Storage":
        """Views of some of the rows, with some of their modules."""
        part = copy.copy(self)
        part.stacked = {name: stack[rows] for name, stack in self.stacked.items()}
        part.modules, part.sizes, part.count = self.modules[modules], list(sizes), len(sizes)
        return part

    def set_sizes(self, sizes: Sequence[int]) -> None:
        """Give the modules new rows of zeros. The old ones stay valid for whoever holds them."""
        self.sizes, self.count = list(sizes), len(sizes)
        self.stacked = {name: stack.new_zeros(self.count, *stack.shape[1:]) for name, stack in self.stacked.items()}
        self.point_at_rows()

    def row(self, row: int) -> dict[str, Tensor]:
        """Views of one team's tensors."""
        return {name: stack[row] for name, stack in self.stacked.items()} | self.shared

    def _views(self) -> Iterator[dict[str, Tensor]]:
        """The `row` of each module in turn. Unbinding is faster than indexing."""
        columns = {name: stack.unbind() for name, stack in self.stacked.items()}
        for row, size in enumerate(self.sizes):
            views = {name: column[row] for name, column in columns.items()} | self.shared
            for _ in range(size):
                yield views

    def healthy(self) -> Tensor:
        """Which rows hold finite numbers only."""
        verdict = torch.ones(self.count, dtype=torch.bool)
        sums = [_wide_sum(as_rows(self.stacked[name])) for name in self.finite_names]
        return torch.stack(sums).isfinite().all(0).cpu() if sums else verdict

    def collect(self) -> None:
        """Take in the values of tensors that the model rebound, and make them views again."""
        for module, views in zip(self.modules, self._views(), strict=True):
            self.take_rebound(module, views)

    def take_rebound(self, module: nn.Module, views: Mapping[str, Tensor]) -> None:
        moved = [pair for pair in self._pairs(module, views) if pair[1].data_ptr() != pair[2].data_ptr()]
        if moved:
            self._detach_replaced(module)
        # One tensor may have been rebound to another's row, so all are read before any is written.
        values = [tensor.detach().clone() for _, tensor, _ in moved]
        for (name, tensor, view), value in zip(moved, values, strict=True):
            _point_at(module, name, tensor, view.copy_(value))

    def _detach_replaced(self, module: nn.Module) -> None:
        """An optimizer may still hold a parameter that was replaced, which must not share a row with its successor."""
        earlier, self._parameters[id(module)] = self._parameters[id(module)], list(module.parameters())
        kept = set(map(id, module.parameters()))
        for parameter in (each for each in earlier if id(each) not in kept):
            parameter.data = parameter.data.clone()

    def align_rows(self) -> None:
        """Start every row on a cache line, since BLAS results depend on alignment, and so would on the shard."""
        self.collect()
        for name, stack in self.stacked.items():
            size, line = stack.shape[1:].numel(), max(1, _ALIGNMENT // stack.element_size())
            if size % line and name in self._shapes:
                padded = stack.new_zeros(self.count, size + -size % line)
                self.stacked[name] = padded[:, :size].view(stack.shape).copy_(stack)
        self.point_at_rows()

    def point_at_rows(self) -> None:
        for module, views in zip(self.modules, self._views(), strict=True):
            for name, tensor, view in self._pairs(module, views):
                _point_at(module, name, tensor, view)

    def _pairs(self, module: nn.Module, views: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        tensors = dict(named_tensors(module))
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if shapes != self._shapes:
            name = min(name for name in shapes | self._shapes if shapes.get(name) != self._shapes.get(name))
            raise RuntimeError(
                f"The model added, removed or reshaped {name!r} during the fit, but the swarm's storage is fixed; "
                "give it its final shape in __init__ or setup, or keep a changing tensor in a plain attribute."
            )
        for name, tensor in tensors.items():
            if name in views:
                yield name, tensor, views[name]
            elif tensor.requires_grad:
                raise RuntimeError(
                    f"The model unfroze {name!r}, which all particles share because it was frozen when the fit began; "
                    f"give each its own with param_config={{{name!r}: {{'clone': True}}}}."
                )


def checksums(module: nn.Module, names: list[str]) -> Tensor:
    """A number for each named tensor that changes when the tensor does. It sums bits, weighted by place."""
    tensors = dict(named_tensors(module))
    sums = [_bit_sum(as_real(tensors[name].detach()).reshape(-1)) for name in names]
    return torch.stack(sums).cpu() if sums else torch.zeros(0, dtype=torch.int64)


def _bit_sum(flat: Tensor) -> Tensor:
    bits = flat.contiguous().view(torch.int32 if flat.element_size() >= 4 else torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    weights = _place_weights(flat.device)
    for block in bits.split(len(weights)):
        # Integers wrap around, so the sum is the same in any order, and an odd factor loses nothing.
        total = total * _ODD + (block * weights[: len(block)]).sum()
    return total


@cache
def _place_weights(device: torch.device) -> Tensor:
    weights = torch.randint(1 << 62, (1 << 16,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * weights + 1).to(device)


def _wide_sum(table: Tensor) -> Tensor:
    return table.sum(1, dtype=torch.promote_types(table.dtype, torch.float32))


def _point_at(module: nn.Module, name: str, tensor: Tensor, view: Tensor) -> None:
    if isinstance(tensor, nn.Parameter):
        tensor.data = view
    else:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, view.data)
