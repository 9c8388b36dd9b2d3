"""Every collective. Each gives the same bits however the particles are split, and one process is a world of one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_particles.population.shard import Shard

# Elements converted to integers at a time, which bounds the temporaries of a mean.
_CHUNK = 1 << 17
# These are by the job's default process group, and go when that does.
_HOST_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_TIMEOUTS: WeakKeyDictionary[Any, timedelta | None] = WeakKeyDictionary()
_SUBGROUPS: WeakKeyDictionary[Any, dict[tuple[int, ...], tuple[Any, Any]]] = WeakKeyDictionary()


def join_job(device: torch.device, timeout: timedelta | None) -> None:
    """Call this on every rank, once the default process group exists."""
    _TIMEOUTS[dist.group.WORLD] = timeout
    if device.type != "cpu" and dist.is_gloo_available():
        # Flags, objects and other data of the host go through a group of their own, and so wait for no device.
        _HOST_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)


def _process_groups(ranks: tuple[int, ...]) -> tuple[Any, Any]:
    """For the device and for the host. They are made once, since each holds connections until the job ends."""
    known = _SUBGROUPS.setdefault(dist.group.WORLD, {})
    if ranks not in known:
        new_group = partial(dist.new_group, list(ranks), timeout=_TIMEOUTS.get(dist.group.WORLD))
        known[ranks] = new_group(), new_group(backend="gloo") if dist.group.WORLD in _HOST_GROUPS else None
    return known[ranks]


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_rows(stacked: Tensor) -> Tensor:
    """A `[particles, numbers]` view of a stacked tensor."""
    stacked = as_real(stacked)
    return stacked.view(len(stacked), stacked.shape[1:].numel())


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@dataclass(frozen=True)
class World:
    """Some ranks that reduce together: all of the job's, unless `among` made it. Ranks keep their numbers in the job.

    Attributes:
        ranks: Its members, or None for the whole job.
        group: Their process group; `host_group` is theirs for data on the CPU.
    """

    rank: int
    size: int
    device: torch.device
    ranks: tuple[int, ...] | None = None
    group: Any = None
    host_group: Any = None

    @property
    def is_member(self) -> bool:
        return self.ranks is None or self.rank in self.ranks

    @property
    def position(self) -> int:
        """This rank's place among the members."""
        return self.rank if self.ranks is None else self.ranks.index(self.rank)

    def among(self, ranks: Iterable[int]) -> "World":
        """The world of these ranks. Every rank of the job calls this, member or not, and in the same order."""
        members = tuple(sorted(set(ranks)))
        if len(members) == self.size:
            return self
        groups = _process_groups(members) if len(members) > 1 else (None, None)
        return World(self.rank, len(members), self.device, members, *groups)

    def _on_host(self) -> Any:
        """The process group that takes data on the CPU without waiting for a device, if there is such a one."""
        return _HOST_GROUPS.get(dist.group.WORLD) if self.ranks is None else self.host_group

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Tensor:
        """Reduce over the ranks, by sum unless told otherwise. The argument may be overwritten."""
        if self.size == 1:
            return tensor
        on_host = self._on_host() if tensor.is_cpu else None
        staged = tensor if on_host else tensor.to(self.device)
        dist.all_reduce(staged, dist.ReduceOp.SUM if op is None else op, on_host or self.group)
        return staged.to(tensor.device)

    def maximum(self, value: int) -> int:
        return value if self.size == 1 else int(self.all_reduce(torch.tensor([int(value)]), dist.ReduceOp.MAX))

    def gather_rows(self, local: Tensor, shard: Shard) -> Tensor:
        """Join each rank's rows into a float64 table of the whole species, on the CPU."""
        table = torch.zeros(shard.total, *local.shape[1:], dtype=torch.float64)
        table[shard.span][shard.replicas :] = local.cpu()[shard.replicas :]
        # Summing the bits with zeros keeps NaN and signed zeros as they are.
        return self.all_reduce(table.view(torch.int64)).view(torch.float64)

    def share(self, tensors: Sequence[Tensor], owner: int) -> None:
        """Overwrite these contiguous tensors on every rank with the owner's, in one all-reduce."""
        if self.size == 1 or not tensors:
            return
        parts = [as_real(tensor).view(-1).view(torch.uint8) for tensor in tensors]
        sizes = [len(part) for part in parts]
        packed = torch.zeros(-(-sum(sizes) // 8) * 8, dtype=torch.uint8, device=self.device)
        pieces = packed[: sum(sizes)].split(sizes)
        if self.rank == owner:
            for piece, part in zip(pieces, parts, strict=True):
                piece.copy_(part)
        self.all_reduce(packed.view(torch.int64))
        for piece, part in zip(pieces, parts, strict=True):
            part.copy_(piece)

    def share_object(self, value: Any, owner: int) -> Any:
        if self.size == 1:
            return value
        box = [value if self.rank == owner else None]
        on_host = self._on_host()
        dist.broadcast_object_list(box, owner, on_host or self.group, None if on_host else self.device)
        return box[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. For small things only."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._on_host() or self.group)
        return values

    def mean(self, stacks: Sequence[Tensor], chosen: Tensor, total: int) -> list[Tensor]:
        """The mean over all ranks of the chosen rows of each stack; zeros if none is chosen.

        A float sum depends on its order, so this sums fixed-point numbers. Their step is at most
        `total * 2**-50` of each tensor's largest entry.

        Args:
            stacks: This rank's rows, `[local particles, ...]`.
            chosen: Which of those rows count. They must be finite; the others need not be.
            total: The number of rows on all ranks together.
        """
        if not stacks:
            return []
        chosen = chosen.to(self.device)
        tables = [as_rows(stack) for stack in stacks]
        wide = widest_float(self.device)
        peaks = torch.stack([_peak(table, chosen).to(wide) for table in tables])
        exponents = self.all_reduce(peaks, dist.ReduceOp.MAX).clamp(min=2.0**-60).log2().ceil()
        widths = [52 if _sums_in_float64(table) else 61 for table in tables]
        bits = exponents.new_tensor(widths) if exponents.is_cpu else max(widths)  # a copy would wait for the device
        scales = torch.exp2(bits - math.ceil(math.log2(total)) - exponents)
        sizes = [table.shape[1] for table in tables]
        packed = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=self.device)
        sums = packed[:-1].split(sizes)
        for table, scale, target in zip(tables, scales, sums, strict=True):
            _add_fixed_point(target, table, chosen, scale)
        packed[-1] = chosen.sum()
        count = self.all_reduce(packed)[-1].clamp(min=1)
        means = [stack.new_empty(stack.shape[1:]) for stack in stacks]
        for mean, summed, scale in zip(means, sums, scales, strict=True):
            as_real(mean).view(-1).copy_(summed.to(wide).div_(scale * count))
        return means


def _peak(table: Tensor, chosen: Tensor) -> Tensor:
    if not table.numel():
        return table.new_zeros(())
    return torch.where(chosen, torch.maximum(table.amax(1), -table.amin(1)), 0).amax()


def _add_fixed_point(target: Tensor, table: Tensor, chosen: Tensor, scale: Tensor) -> None:
    dtype = torch.promote_types(table.dtype, torch.float32)
    factors = (chosen * scale.to(dtype))[:, None]
    width = max(1, min(table.shape[1], (_CHUNK if table.is_cpu else _CHUNK << 7) // max(1, len(table))))
    # Reused, since fresh memory of this size costs more in page faults than the arithmetic does.
    scaled = table.new_empty(len(table), width, dtype=dtype)
    whole = torch.empty_like(scaled, dtype=torch.float64 if _sums_in_float64(table) else torch.int64)
    complete = table.is_cpu and bool(chosen.all())
    for part, columns in zip(target.split(width), table.split(width, dim=1), strict=True):
        if len(part) < width:
            scaled, whole = scaled[:, : len(part)], whole[:, : len(part)]
        torch.mul(columns, factors, out=scaled)
        # A row that is left out has the factor 0, which gives NaN where it is not finite.
        part.copy_(whole.copy_((scaled if complete else scaled.nan_to_num_(0.0)).round_()).sum(0))


def _sums_in_float64(table: Tensor) -> bool:
    """Whole numbers below 2**53 add exactly in float64, to which a CPU converts much faster than to int64."""
    return table.is_cpu and table.dtype != torch.float64
