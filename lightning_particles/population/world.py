"""Every collective. By default each gives the same bits however the particles are split, or in a world of one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_particles.population.buckets import buckets, lengths
from lightning_particles.population.shard import Shard
from lightning_particles.runtime.trees import put_back, take_out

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


def leave_job() -> None:
    """After a failure: close the host's connections, so that ranks which wait on them fail too."""
    subgroups = _SUBGROUPS.pop(dist.group.WORLD, {}).values()
    for group in (_HOST_GROUPS.pop(dist.group.WORLD, None), *(on_host for _, on_host in subgroups)):
        if isinstance(group, dist.ProcessGroup):
            dist.destroy_process_group(group)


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
        """Overwrite these contiguous tensors on every rank with the owner's."""
        if self.size > 1:
            _transfer(tensors, self.rank == owner, self.device, partial(dist.broadcast, src=owner, group=self.group))

    def send(self, tree: Any, owner: int, receivers: Iterable[int]) -> Any:
        """Give the receivers a copy of the owner's data, whose tensors are on the CPU. Other ranks get None.

        The tensors travel as they are, a few at a time. A pickle would hold them all, twice.
        """
        if self.size == 1:
            return tree
        on_host, others = self._on_host(), [rank for rank in receivers if rank != owner]
        group, device = on_host or self.group, torch.device("cpu") if on_host else self.device
        if self.rank == owner:
            for rank in others:
                outline, tensors = take_out(tree)
                dist.send_object_list([outline], rank, group, device)
                _transfer(
                    [each.contiguous() for each in tensors], True, device, partial(dist.send, dst=rank, group=group)
                )
            return tree
        if self.rank not in others:
            return None
        box: list[Any] = [None]
        dist.recv_object_list(box, owner, group, device)
        tree, tensors = put_back(box[0])
        _transfer(tensors, False, device, partial(dist.recv, src=owner, group=group))
        return tree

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
        return list(self.means(stacks, chosen, total))

    def means(self, stacks: Sequence[Tensor], chosen: Tensor, total: int, exact: bool = True) -> Iterator[Tensor]:
        """The mean over all ranks of the chosen rows of each stack in turn; zeros if none is chosen.

        Args:
            stacks: This rank's rows, `[local particles, ...]`.
            chosen: Which of those rows count. They must be finite; the others need not be.
            total: The number of rows on all ranks together.
            exact: A float sum depends on its order, so this sums fixed-point numbers, which doubles the traffic.
                Their step is at most `total * 2**-50` of each tensor's largest entry. Two rows have no order,
                and so are summed as floats.
        """
        if not stacks:
            return
        chosen, tables, wide = chosen.to(self.device), [as_rows(stack) for stack in stacks], widest_float(self.device)
        scales = self._scales(tables, chosen, total) if exact and total > 2 else None
        is_double = any(table.dtype == torch.float64 for table in tables)
        dtype = torch.int64 if scales is not None else torch.float64 if is_double else torch.float32
        messages = list(buckets([table.shape[1] for table in tables]))
        buffer = torch.empty(max(sum(lengths(each)) for each in messages) + 1, dtype=dtype, device=self.device)
        for bucket in messages:
            sizes = lengths(bucket)
            packed = buffer[: sum(sizes) + 1]
            sums = packed[:-1].split(sizes)
            for (place, span), target in zip(bucket, sums, strict=True):
                if scales is None:
                    _sum_floats(target, tables[place][:, span], chosen)
                else:
                    _sum_fixed_point(target, tables[place][:, span], chosen, scales[place])
            packed[-1] = chosen.sum()
            count = self.all_reduce(packed)[-1].clamp(min=1)
            for (place, span), summed in zip(bucket, sums, strict=True):
                if span.start == 0:
                    mean = stacks[place].new_empty(stacks[place].shape[1:])
                if scales is None:
                    torch.div(summed, count, out=as_real(mean).view(-1)[span])
                else:
                    as_real(mean).view(-1)[span].copy_(summed.to(wide).div_(scales[place] * count))
                if span.stop == tables[place].shape[1]:
                    yield mean

    def _scales(self, tables: Sequence[Tensor], chosen: Tensor, total: int) -> Tensor:
        """For each table, the power of two that makes its sum fill a whole number."""
        peaks = torch.stack([_peak(table, chosen).to(widest_float(self.device)) for table in tables])
        exponents = self.all_reduce(peaks, dist.ReduceOp.MAX).clamp(min=2.0**-60).log2().ceil()
        widths = [52 if _sums_in_float64(table) else 61 for table in tables]
        bits = exponents.new_tensor(widths) if exponents.is_cpu else max(widths)  # a copy would wait for the device
        return torch.exp2(bits - math.ceil(math.log2(total)) - exponents)


def _transfer(tensors: Sequence[Tensor], sends: bool, device: torch.device, move: Callable[[Tensor], object]) -> None:
    """Pass the bytes of contiguous tensors through `move`, which takes them on that device."""
    parts = [as_real(tensor).view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    for bucket in buckets([len(part) for part in parts]):
        pieces, sizes = [parts[place][span] for place, span in bucket], lengths(bucket)
        if len(pieces) == 1 and pieces[0].device == device:
            move(pieces[0])
        elif sends:
            move(torch.cat([piece.to(device) for piece in pieces]))
        else:
            move(packed := torch.empty(sum(sizes), dtype=torch.uint8, device=device))
            for piece, values in zip(pieces, packed.split(sizes), strict=True):
                piece.copy_(values)


def _peak(table: Tensor, chosen: Tensor) -> Tensor:
    if not table.numel():
        return table.new_zeros(())
    return torch.where(chosen, torch.maximum(table.amax(1), -table.amin(1)), 0).amax()


def _sum_floats(target: Tensor, table: Tensor, chosen: Tensor) -> None:
    complete = table.is_cpu and bool(chosen.all())
    torch.sum(table if complete else table.where(chosen[:, None], 0), 0, dtype=target.dtype, out=target)


def _sum_fixed_point(target: Tensor, table: Tensor, chosen: Tensor, scale: Tensor) -> None:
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
