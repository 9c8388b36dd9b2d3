"""`batches="split"`: the particles divide each epoch among them, as the ranks do under DDP."""

import hashlib
import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_particles.data.orders import ListedOrders, is_stock, sampler_of, shuffles
from lightning_particles.data.ranks import digest_of
from lightning_particles.population.keys import derive
from lightning_particles.population.world import World
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import fresh


@dataclass(frozen=True)
class Split:
    """An epoch has `total` shares, one for each particle."""

    total: int
    team_size: int = 1

    def shares(self, indices: Sequence[int], epoch: int) -> list[int]:
        """They move on by a team in each epoch, so that every model meets all of a data set that is not shuffled."""
        return [(index + epoch * self.team_size) % self.total for index in indices]

    def steps(self, loader: DataLoader) -> int:
        """The length of an epoch of an indexable data set."""
        batcher = sampler_of(loader)
        if type(batcher) is not BatchSampler:
            return math.ceil(len(batcher) / self.total)
        rows = self.rows_of_a_share(loader)
        return rows // batcher.batch_size if batcher.drop_last else math.ceil(rows / batcher.batch_size)

    def rows_of_a_share(self, loader: DataLoader) -> int:
        sampler = sampler_of(loader).sampler
        if type(sampler) is not DistributedSampler:
            return math.ceil(len(sampler) / self.total)
        return (math.floor if sampler.drop_last else math.ceil)(len(loader.dataset) / self.total)  # type: ignore[arg-type]

    def repeats(self, loader: DataLoader) -> str | None:
        """What an epoch of an indexable data set serves twice, so that all shares are equally long."""
        batcher = sampler_of(loader)
        if type(batcher) is not BatchSampler:
            extra, unit = -len(batcher) % self.total, "batches"
        else:
            rows = min(self.rows_of_a_share(loader), self.steps(loader) * batcher.batch_size)
            whole = loader.dataset if type(batcher.sampler) is DistributedSampler else batcher.sampler
            extra, unit = rows * self.total - len(whole), "rows"  # type: ignore[arg-type]
        return f"{extra} of its {unit}" if extra > 0 else None


class SplitOrders:
    """One order of the epoch, dealt out in turn: by rows or, if the user's sampler makes the batches, by batches.

    With `shuffle=True` each particle gets the rows that Lightning's `DistributedSampler` gives that rank.
    """

    def __init__(self, loader: DataLoader, split: Split, indices: Sequence[int], seed: int, epoch: int) -> None:
        self._shares, self._total = split.shares(indices, epoch), split.total
        self._batcher = batcher = sampler_of(loader)
        self._order: Any
        self._share_size = split.rows_of_a_share(loader) if type(batcher) is BatchSampler else None
        if self._share_size and type(sampler := batcher.sampler) is DistributedSampler:
            self._order = _order(len(loader.dataset), sampler.shuffle, sampler.seed + epoch)  # type: ignore[arg-type]
        elif is_stock(loader):
            self._order = _order(len(batcher.sampler), shuffles(loader, epoch), seed + epoch)
        else:
            rows = DataLoader(loader.dataset, None, sampler=batcher.sampler) if self._share_size else loader
            self._order = ListedOrders(rows, [derive(seed, "data", epoch)], epoch)

    def table(self, step: int) -> Tensor:
        """The indices of one step, as `[particles, batch size]`, if the order is no list of the user's."""
        places = self._places(step) % len(self._order)
        return places if isinstance(self._order, range) else self._order[places]

    def at(self, step: int) -> list[Any]:
        if self.has_table:
            return self.table(step).tolist()
        if self._share_size is None:
            return [self._order.at(step * self._total + share)[0] for share in self._shares]
        return [[self._order.at(place)[0] for place in places] for places in self._places(step).tolist()]

    @property
    def has_table(self) -> bool:
        return not isinstance(self._order, ListedOrders)

    def _places(self, step: int) -> Tensor:
        assert self._share_size is not None
        size = self._batcher.batch_size
        in_share = torch.arange(step * size, min((step + 1) * size, self._share_size))
        return in_share * self._total + torch.tensor(self._shares)[:, None]


def _order(rows: int, shuffled: bool, seed: int) -> Tensor | range:
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed % 2**64)) if shuffled else range(rows)


class Dealer:
    """Deals out the batches of a loader that can only be read in turn. Its methods are collective.

    Either all ranks read the same stream and keep their particles' batches, or each rank's stream is its own part of
    the data. A rank whose stream has ended gets batches from the others, so none is lost and nobody waits in vain.

    Args:
        indices: Those of this rank's particles.

    Attributes:
        is_sharded: Whether the ranks have different streams. None until their first batches have been compared.
    """

    def __init__(self, loader: Any, split: Split, indices: Sequence[int], world: World) -> None:
        self._split, self._indices, self._world = split, indices, world
        # A stream that does its own batching may fill the same tensors again.
        is_collated = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        self._keep: Callable[[Any], Any] = (lambda batch: batch) if is_collated else fresh
        self._has_told_of_repeats = False
        self._interrupted: Mapping[str, Any] | None = None  # what an earlier run saved in the middle of this epoch
        self.is_sharded: bool | None = False if world.size == 1 else None

    @property
    def batches_per_step(self) -> int:
        """How many this rank reads."""
        return len(self._indices) if self.is_sharded else self._split.total

    def steps(self, length: int | None, begin: Callable[[], Iterator[Any]]) -> int | None:
        """The length of an epoch, given that of this rank's loader and a pass that may be thrown away."""
        lengths = self._world.gather_objects(length)
        if None in lengths:
            return None
        if self.is_sharded is None:
            self._compare(list(islice(begin(), 1)))
        return math.ceil((sum if self.is_sharded else max)(lengths) / self._split.total)

    def deal(self, batches: Iterator[Any], epoch: int) -> Iterator[list[Any]]:
        """For each step, a batch for each of this rank's particles."""
        batches = map(self._keep, batches)
        if self.is_sharded is None:
            self._compare(first := list(islice(batches, 1)))
            batches = chain(first, batches)
        earlier, self._interrupted = self._interrupted, None
        if earlier and earlier["ranks"] != self._world.size and (earlier["shards"] or self.is_sharded):
            rank_zero_warn(
                f"The training stream divides itself by rank, and the number of ranks was {earlier['ranks']}, so the "
                "rest of this epoch may repeat or miss some of its data."
            )
        for step in count():
            read = list(islice(batches, self.batches_per_step))
            dealt = self._from_shards(read, batches) if self.is_sharded else self._from_one_stream(read, epoch, step)
            if not dealt:
                return
            yield dealt

    def export(self, state: Any) -> dict[str, Any]:
        """`state` is that of this rank's loader."""
        return {"ranks": self._world.size, "shards": self._world.gather_objects(state) if self.is_sharded else None}

    def resume(self, saved: Mapping[str, Any], mid_epoch: bool) -> Any:
        """Return the state of this rank's loader, if it had a stream of its own and there are as many ranks."""
        self._interrupted = saved if mid_epoch else None
        if not saved["shards"] or saved["ranks"] != self._world.size:
            return None
        self.is_sharded = True
        return saved["shards"][self._world.rank]

    def _compare(self, first: list[Any]) -> None:
        self.is_sharded = differ(self._world, first)
        if self.is_sharded and self._world.rank == 0:
            console.info("The ranks' training streams differ, so each is taken as that rank's part of the data.")

    def _from_one_stream(self, read: list[Any], epoch: int, step: int) -> list[Any]:
        world, total = self._world, self._split.total
        if world.maximum(len(read) < total):
            counts = world.gather_objects(len(read))
            if len(set(counts)) > 1:
                read = world.share_object(read, counts.index(max(counts)))
        # Ever more rarely, since a digest of a large batch takes time.
        if world.size > 1 and step.bit_count() <= 1 and differ(world, read[-1:]):
            raise RuntimeError(
                "The ranks' training streams began with the same batch, but differ later, so it is not known whether "
                "each has all the data or a part; make them the same, or different from the first batch on."
            )
        if not read:
            return []
        read += self._repeated(read, total - len(read))
        return [read[share] for share in self._split.shares(self._indices, epoch)]

    def _from_shards(self, read: list[Any], batches: Iterator[Any]) -> list[Any]:
        world = self._world
        if not world.maximum(len(read) < len(self._indices)):
            return read
        missing = world.gather_objects(len(self._indices) - len(read))
        spare: list[Any] = []
        for owner in (rank for rank, lacks in enumerate(missing) if not lacks):
            if len(spare) < sum(missing):
                offered = list(islice(batches, sum(missing) - len(spare))) if owner == world.rank else None
                spare += world.share_object(offered, owner)
        if len(spare) < sum(missing):
            last = [*chain.from_iterable(world.gather_objects(read)), *spare]
            if not last:
                return []
            spare += self._repeated(last, sum(missing) - len(spare))
        return read + spare[sum(missing[: world.rank]) :][: missing[world.rank]]

    def _repeated(self, batches: list[Any], wanted: int) -> list[Any]:
        if wanted and not self._has_told_of_repeats and self._world.rank == 0:
            self._has_told_of_repeats = True
            console.info(
                f"The training stream has {len(batches)} batches left for the last step of {self._split.total} "
                "particles, so that step repeats some of them."
            )
        return [fresh(batch) for batch in islice(cycle(batches), wanted)]


def differ(world: World, batches: Any) -> bool:
    """Whether any two ranks have different ones. This is collective."""
    return len(set(world.gather_objects(_digest(batches)))) > 1


def _digest(batches: Any) -> str:
    """Pickling reaches the tensors inside a batch of the user's own class."""
    pickler = _WithDigests(pickled := io.BytesIO())
    pickler.fast = True  # or equal batches would differ by which of their strings are one object
    try:
        pickler.dump(batches)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return digest_of(batches)
    return hashlib.blake2b(pickled.getbuffer()).hexdigest()


class _WithDigests(pickle.Pickler):
    """Leaves out what differs between processes: the addresses of tensors, and the order of sets."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, set | frozenset):
            return repr(sorted(map(_digest, value)))
        return digest_of(value) if isinstance(value, Tensor) else None
