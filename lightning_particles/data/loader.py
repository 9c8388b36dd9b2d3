"""The loader that Lightning iterates in place of the user's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lightning_particles.data.batches import Batches, Unstackable, stack_batches
from lightning_particles.data.indexed import IndexedBatches, obstacle
from lightning_particles.data.orders import shuffles
from lightning_particles.data.ranks import as_only_rank, digest_of, refuse_different, refuse_sharded
from lightning_particles.data.sample import Sample, batch_limit, sample_indexed, sample_stream, spread
from lightning_particles.data.split import Dealer, Split
from lightning_particles.data.streams import RankView, keeps_state, keyed_pass, unsharded
from lightning_particles.population.keys import derive, keyed, seed_all
from lightning_particles.population.world import World
from lightning_particles.replica.attributes import same
from lightning_particles.runtime import lightning
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import (
    CombinedLoader,
    Trainer,
    overrides,
    rank_zero_warn,
    sized_len,
)
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import fresh, map_tensors, tensors_in

# The length of an epoch when there is no data.
STEPS_WITHOUT_DATA = 100
# For each batch of the sample, this many are looked at.
_SURVEYED = 32
# How many batches of an indexable data set the ranks compare.
_COMPARED = 4


class KeyedLoader:
    """Yields an ordinary batch to Lightning and its callbacks, and keeps each particle's own for `take`.

    Other attributes, such as `dataset`, are the user's loader's.

    Args:
        streams: The global indices of this rank's particles, or None if they share their batches.
        position: Gives the epoch, and the batch at which to begin it.
        transforms: Whether a transfer hook is overridden, which must then see each particle's batch by itself.
        sample_size: How many batches `sample` gives; None for all.
        split: How the particles divide an epoch, if they do.
        view: The rank that a stream finds itself on while the particles divide it.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: Any,
        seed: int,
        streams: Sequence[int] | None,
        position: Callable[[], tuple[int, int]],
        transforms: bool,
        sample_size: int | None,
        split: Split | None = None,
        view: RankView = as_only_rank,
    ) -> None:
        self.loader = loader
        self._trainer = trainer
        self._seed = seed
        self._position = position
        self._transforms = transforms
        self._combined = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader, "max_size_cycle")
        if not split:
            refuse_sharded(self._combined.flattened)
        self._sample_size = sample_size
        # An iterator can be read only once, so its first batches are set aside for `sample` and then served again.
        leaves = self._combined.flattened
        self._heads = [list(islice(leaf, sample_size or 0)) if isinstance(leaf, Iterator) else leaf for leaf in leaves]
        self._combined.flattened = [
            leaf if head is leaf else chain(fresh(head), leaf) for head, leaf in zip(self._heads, leaves, strict=True)
        ]
        self._obstacle = obstacle(loader)
        self._indexed = None if self._obstacle else IndexedBatches(loader, seed, split)
        self._split, self._view = split, view
        self._own_streams = streams if self._indexed or split else None
        self._streams: Sequence[int] | None = None
        self._world = World(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self._compared = self._world.size == 1
        self._dealer = Dealer(loader, split, streams, self._world) if split and streams and self._obstacle else None
        self._dealt_length = self._dealer.steps(self._own_length(), self._peek) if self._dealer else None
        # By batch index, since Lightning fetches a batch ahead from a loader without a length.
        self._waiting: dict[int, Batches] = {}
        self._state_before: Any = None
        self._restored = False
        self._editors = [
            type(each).__name__
            for each in trainer.callbacks  # type: ignore[attr-defined]
            if overrides(each, "on_train_batch_start") and not type(each).__module__.startswith(FRAMEWORKS)
        ]
        if streams and self._obstacle and not split and trainer.is_global_zero:
            console.info(f"All particles share the batches of the training loader, because {self._obstacle}.")

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loader" or name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.loader, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.loader[key]

    def __len__(self) -> int:
        if self._dealer:
            length = self._dealt_length
        else:
            length = self._split.steps(self.loader) if self._split else self._own_length()
        if length is None:
            raise TypeError("The training loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the position is read at the first batch: Lightning calls iter() before it resumes.
        epoch, start = self._position()
        source = self._served(self._indexed, epoch, start) if self._indexed else self._replayed(epoch, start)
        self._waiting = {}
        for batch_idx, batches in enumerate(self._noting_states(source), start):
            # Transfer hooks and callbacks come next, and must draw the same numbers on every rank.
            seed_all(derive(self._seed, "batch", epoch, batch_idx), self._trainer.strategy.root_device)
            batches = self._ready_to_copy(batches)
            if self._streams:
                self._waiting.pop(batch_idx - 2, None)
                self._waiting[batch_idx] = batches
            if self._streams and (self._transforms or self._editors):
                yield self._pinned(fresh(batches.of(0)))  # A copy, since hooks may edit it.
            else:
                yield batches.of(0)

    def has_own_batches(self) -> bool:
        """Whether the particles get different batches."""
        if self._split:
            return self._split.total > 1
        return self._own_streams is not None and shuffles(self.loader, self._trainer.current_epoch)

    def take(self, batch: Any, batch_idx: int) -> Batches:
        """The batches of this step, on the device. `batch` is the one that Lightning transferred."""
        if not self._streams:
            return Batches(batch)
        batches = self._transferred(self._waiting[batch_idx], self._streams, batch_idx)
        # Comparing waits for an accelerator, so there it is done only as often as Lightning's logging waits.
        interval = self._trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        due = self._world.device.type == "cpu" or batch_idx % interval == 0
        if due and self._editors and not self._transforms and not same(batch, batches.of(0)):
            raise RuntimeError(
                f"{' or '.join(self._editors)} edited the batch, but each particle has another; use batches='shared', "
                "or edit it in the model's on_after_batch_transfer."
            )
        return batches

    def _ready_to_copy(self, batches: Batches) -> Batches:
        """For an accelerator: one stack for all particles, pinned if the loader asks for that."""
        if self._world.device.type == "cpu" or not self._indexed:
            return batches
        if batches.separate is not None and not self._transforms:
            with suppress(Unstackable):
                batches = Batches(stacked=stack_batches(batches.separate))
        return self._pinned(batches)

    def _pinned(self, batches: Any) -> Any:
        if not (self._world.device.type == "cuda" and getattr(self.loader, "pin_memory", False)):
            return batches
        return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batches)

    def _transferred(self, batches: Batches, streams: Sequence[int], batch_idx: int) -> Batches:
        trainer = self._trainer
        if batches.stacked is not None and not self._transforms:
            return Batches(stacked=lightning.transfer_batch(trainer, batches.stacked))
        moved = []
        for row, stream in enumerate(streams):
            if self._transforms:
                key = derive(self._seed, "transfer", trainer.current_epoch, batch_idx, stream)
                seed_all(key, trainer.strategy.root_device)
            moved.append(lightning.transfer_batch(trainer, batches.of(row)))
        return replace(batches, stacked=None, separate=moved)

    def sample(self) -> list[Any]:
        """Batches to score on, for a fit without validation data."""
        with keyed(self._seed, self._world.device), as_only_rank(self._trainer):
            sample = self._sample()
        if sample.gap and self._world.rank == 0:
            console.info(
                f"The fitness batches of the training loader {sample.gap}. If they do not stand for all the data, "
                "give a validation loader or raise fitness_batches."
            )
        return [batch for _, batch in sample.batches]

    def _sample(self) -> Sample:
        count = self._sample_size
        leaves = self._combined.flattened
        trainer = self._trainer
        if count is None and any(sized_len(leaf) is None for leaf in leaves):
            raise ValueError("fitness_batches=None needs a loader with a length; give a number of batches.")
        horizon = _SURVEYED * (count or 1)
        length = self._own_length()
        # Of data that is served in order, a limit leaves the rest unseen.
        limit = None if count is None else batch_limit(length, trainer.limit_train_batches)
        if limit and self._split and isinstance(trainer.limit_train_batches, int):
            limit = batch_limit(length, trainer.limit_train_batches * self._split.total)
        if self._indexed:
            whole = limit is None or shuffles(self.loader, 0)
            return sample_indexed(self._indexed, (length if whole else limit) or 0, count, horizon)

        def begin() -> Iterator[Any]:
            if state:
                self.loader.load_state_dict(state["loader"])
            return islice(keyed_pass(trainer, self._combined, self._seed, 0), limit or None)

        # Reading must cost training nothing: an iterator gives the head that was set aside, and a state is put back.
        state = self.state_dict()
        self._combined.flattened = self._heads
        sample = sample_stream(begin, self.loader, count, horizon)
        self._combined.flattened = leaves
        if state:
            self.loader.load_state_dict(state["loader"])
        if any(head is not leaf and len(head) == count for head, leaf in zip(self._heads, leaves, strict=True)):
            return Sample(sample.batches, f"are its first {count}, because an iterator can be read only once")
        return sample

    def state_dict(self) -> dict[str, Any]:
        if not (self._obstacle and keeps_state(self.loader)):
            return {}
        state = {"loader": self.loader.state_dict() if self._state_before is None else self._state_before}
        return state | {"sharded": True} if self._dealer and self._dealer.is_sharded else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning gives every rank the state of rank 0, which says nothing of another rank's own stream."""
        if state and not state.get("sharded"):
            self.loader.load_state_dict(state["loader"])
            self._restored = True

    def close(self) -> None:
        """A later checkpoint still gets the place in a stream at which training ended."""
        self._position = lambda: (0, 0)
        self._waiting = {}
        self._indexed = self._own_streams = self._streams = None
        self._view = as_only_rank

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (self.loader,)

    def note_resume(self) -> None:
        if self._obstacle and not self.state_dict() and self._trainer.is_global_zero:
            console.info(
                f"The training loader cannot be positioned, because {self._obstacle}, so its epoch is replayed. The "
                "resume is exact only if its order depends on nothing but random generators."
            )

    def export_split(self) -> dict[str, Any] | None:
        """How far the ranks are in a stream that the particles divide. This is collective."""
        return self._dealer.export(self.state_dict().get("loader")) if self._dealer else None

    def begin_split(self, saved: dict[str, Any] | None) -> None:
        """`saved` is what `export_split` gave, on a resume."""
        if self._dealer and saved and (state := self._dealer.resume(saved, self._position()[1] > 0)) is not None:
            self.load_state_dict({"loader": state})
        if self._split and self._indexed and not len(self) and len(self.loader):
            raise ValueError(
                f"With batches='split', the training data gives each of {self._split.total} particles less than a "
                "batch, which drop_last=True drops; use a smaller batch_size or fewer particles."
            )
        if self._split and self._indexed and self._world.rank == 0 and (repeats := self._split.repeats(self.loader)):
            console.info(f"An epoch repeats {repeats}, so that all {self._split.total} particles have as many.")

    def _own_length(self) -> int | None:
        return lightning.combined_length(self._combined)

    def _peek(self) -> Iterator[Any]:
        """The first batch of a pass, which leaves a loader that has a state where it was."""
        state = deepcopy(self.loader.state_dict()) if keeps_state(self.loader) else None
        with keyed(self._seed, self._world.device):
            first = list(islice(keyed_pass(self._trainer, self._combined, self._seed, 0, view=self._view), 1))
        if state is not None:
            self.loader.load_state_dict(state)
        return iter(first)

    def _noting_states(self, source: Iterator[Batches]) -> Iterator[Batches]:
        """A checkpoint needs the loader's state from before the batch that Lightning has fetched ahead."""
        is_read_ahead = self._obstacle and keeps_state(self.loader) and sized_len(self) is None
        while True:
            self._state_before = deepcopy(self.loader.state_dict()) if is_read_ahead else None
            if (batches := next(source, None)) is None:
                self._state_before = None
                return
            yield batches

    def _served(self, indexed: IndexedBatches, epoch: int, start: int) -> Iterator[Batches]:
        if not self._compared:
            self._compare(indexed)
        self._streams = (
            self._own_streams if self._split or (self._own_streams and shuffles(self.loader, epoch)) else None
        )
        return unsharded(self._trainer, indexed.epoch(epoch, start, self._streams))

    def _compare(self, indexed: IndexedBatches) -> None:
        steps = spread(len(self), _COMPARED)
        streams = [0] if self._split else None  # a split sees through a DistributedSampler
        with as_only_rank(self._trainer):
            one, other = (digest_of([each.of(0) for each in indexed.steps(0, steps, streams)]) for _ in range(2))
        erratic = self._world.maximum(one != other)
        if erratic:
            rank_zero_warn(
                "The training data set gives other values each time that it is read, whatever the seed, so the result "
                "depends on the number of ranks. Draw from a global generator, or from one that the data set holds."
            )
        refuse_different(self._world, (len(self), sized_len(self.loader.dataset), None if erratic else one))
        self._compared = True

    def _replayed(self, epoch: int, start: int) -> Iterator[Batches]:
        # A loader whose state was restored is already at the start. Any other is read up to there.
        skipped = 0 if self._restored else start
        self._restored = False
        if self._dealer and self._own_streams:
            self._streams, first = self._own_streams, (start - skipped) * self._dealer.batches_per_step
            read = keyed_pass(self._trainer, self._combined, self._seed, epoch, first, self._view)
            return map(_dealt, islice(self._dealer.deal(read, epoch), skipped, None))
        batches: Iterator[Any] = keyed_pass(self._trainer, self._combined, self._seed, epoch, start - skipped)
        if not self._compared:
            # On the batch that is served anyway, since reading a stream once more could change it.
            head = list(islice(batches, 1))
            refuse_different(self._world, (sized_len(self), len(head), digest_of(head)))
            batches = chain(head, batches)
            self._compared = True
        return map(Batches, islice(batches, skipped, None))


def _dealt(batches: list[Any]) -> Batches:
    rows = {tuple(tensor.shape[:1] for tensor in tensors_in(batch)) for batch in batches}
    return Batches(separate=batches, is_ragged=len(rows) > 1)


def _unchanged(loader: Any) -> Any:
    return loader
