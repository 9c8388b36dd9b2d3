"""Where a fit's batches come from. It precedes the particles, whose `configure_optimizers` may count the steps."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

from lightning_particles.data.batches import Batches
from lightning_particles.data.indexed import obstacle
from lightning_particles.data.loader import STEPS_WITHOUT_DATA, KeyedLoader
from lightning_particles.data.ranks import as_only_rank, as_real_rank
from lightning_particles.data.sample import spread
from lightning_particles.data.split import Split
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.batches import FitnessBatch, digest, prepared, validation_batches
from lightning_particles.population.keys import derive, keyed
from lightning_particles.population.shard import split
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import TRANSFER_HOOKS, LightningModule, Trainer, overrides
from lightning_particles.runtime.namespaces import as_new
from lightning_particles.runtime.trees import map_tensors, on_cpu


@dataclass
class Position:
    """`batch` batches of `epoch` are done, and `total` in all. `last` says that they were the whole epoch."""

    epoch: int = 0
    batch: int = 0
    total: int = 0
    last: bool = False
    validated: bool = True


def world_of(trainer: Trainer) -> World:
    return World(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


class Feed:
    """From its creation on Lightning asks the swarm for the training loader, and this asks the user's source.

    Args:
        module: The main model whose loaders and transfer hooks stand for the swarm's.
    """

    def __init__(self, swarm: LightningModule, module: LightningModule, settings: Settings, seed: int) -> None:
        self.trainer, self.world, self.seed = swarm.trainer, world_of(swarm.trainer), seed
        self.shards = split(settings.population, self.world.rank, self.world.size)
        self.position, self.resumed = Position(self.trainer.current_epoch), False
        self.loader: KeyedLoader | None = None
        self.setup_used_model = False  # that of the data module
        self._module, self._settings = module, settings
        self._training_sample: list[Any] | None = None
        source = lightning.train_source(self.trainer)
        self._source = type(source)(module if source.instance is swarm else source.instance, source.name)
        self.has_data = self._source.is_defined()
        source.instance = swarm
        is_split = settings.batches == "split" and settings.gradient
        self.split = Split(sum(settings.particles.values()), settings.team_size or 1) if is_split else None
        self._saved_split: dict[str, Any] | None = None

    @property
    def source(self) -> Any:
        """Where the user's training loader comes from."""
        return self._source

    def resume(self, saved: Mapping[str, Any]) -> None:
        self.seed, self.position, self.resumed = saved["seed"], Position(**saved["position"]), True
        self._saved_split = saved.get("split")

    def use(self, module: LightningModule) -> None:
        """Another main model has taken the first one's place."""
        if self._source.instance is self._module:
            self._source.instance = module
        self._module = module

    def assign(self, results: Sequence[IslandResult]) -> None:
        """The particles form these islands from here on. Only under folds does that change their batches."""

    def new_feed(self) -> KeyedLoader:
        trainer, settings = self.trainer, self._settings
        loader = self._users_loader()
        if self.split and self.world.size > 1 and obstacle(loader):
            with self._as_real_rank(trainer):  # a stream that can shard itself is then read only in part
                loader = as_new(self._source.dataloader())
        own_batches = settings.batches != "shared" and settings.gradient
        streams = [index for shard in self.shards.values() for index in shard.indices] if own_batches else None
        is_first = self.loader is None
        self.loader = KeyedLoader(
            trainer,
            loader,
            self.seed,
            streams,
            self._start,
            self._transforms(),
            settings.fitness_batches,
            self.split,
            self._as_real_rank,
        )
        if is_first:
            self.loader.begin_split(self._saved_split)
        if self.has_data and not self._validates() and self._training_sample is None:
            # Now, since Lightning is about to start reading the loader, and a second reader would disturb it.
            with attributes.unchanged(self._module):
                self._training_sample = self.loader.sample()
        return self.loader

    def take(self, batch: Any, batch_idx: int, sizes: Sequence[int]) -> list[Batches]:
        """The batches of this step, for groups with that many local particles."""
        assert self.loader is not None
        batches = self.loader.take(batch, batch_idx)
        spans = [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        return [batches] if len(spans) == 1 else [batches.select(span) for span in spans]

    def fitness_batches(self) -> tuple[list[FitnessBatch], str, str]:
        """The batches, the kind of data that they are, and their digest. All ranks call this."""
        with keyed(derive(self.seed, "fitness batches"), self.world.device):
            batches, origin = self._fitness_batches()
        differ = len(set(self.world.gather_objects(own := digest(batches)))) > 1
        if differ and self._settings.batches == "split":
            own = digest(batches := self._from_all_ranks(batches))
        elif differ:
            raise RuntimeError(
                "The ranks have different fitness batches, so their scores cannot be ranked. Give every rank the same "
                f"{origin} data: call seed_everything before splitting it, and use no DistributedSampler."
            )
        return batches, origin, own

    def close(self) -> None:
        """The Trainer keeps the feed, which must not keep the population alive or stop a later spawn from pickling."""
        if self.loader is not None:
            self.loader.close()

    def _users_loader(self) -> Any:
        with as_only_rank(self.trainer):
            return as_new(self._source.dataloader()) if self.has_data else range(STEPS_WITHOUT_DATA)

    def _transforms(self) -> bool:
        owners = [self._module, self.trainer.datamodule]  # type: ignore[attr-defined]
        return any(overrides(owner, hook) for owner in owners if owner is not None for hook in TRANSFER_HOOKS)

    def _as_real_rank(self, trainer: Trainer) -> AbstractContextManager[None]:
        return as_real_rank(trainer, [self._module])

    def _from_all_ranks(self, own: list[FitnessBatch]) -> list[FitnessBatch]:
        """Batches that stand for the parts of the data that the ranks have."""
        sent = [replace(batch, data=on_cpu(batch.data, copy=True)) for batch in own]
        joined = list(chain.from_iterable(self.world.gather_objects(sent)))
        kept = []
        for loader in dict.fromkeys(batch.loader for batch in joined):
            batches = [batch for batch in joined if batch.loader == loader]
            kept += [batches[place] for place in spread(len(batches), self._settings.fitness_batches or len(batches))]
        return [
            replace(each, data=map_tensors(lambda tensor: tensor.to(self.world.device), each.data)) for each in kept
        ]

    def _start(self) -> tuple[int, int]:
        if self.position.epoch >= self.trainer.current_epoch:
            return self.position.epoch, self.position.batch
        return self.trainer.current_epoch, 0

    def _validates(self) -> bool:
        return lightning.validation_source(self.trainer).is_defined() and bool(self.trainer.limit_val_batches)

    def _fitness_batches(self) -> tuple[list[FitnessBatch], str]:
        trainer = self.trainer
        if not self._validates():
            sample = self._training_sample
            return ([FitnessBatch(None)], "") if sample is None else (prepared(trainer, sample), "training")
        with as_only_rank(trainer):
            loaders = as_new(lightning.validation_source(trainer).dataloader())
        with attributes.unchanged(self._module):
            batches = validation_batches(trainer, loaders, self._settings.fitness_batches)
        if not self.world.maximum(len(batches)):
            raise ValueError("The validation loader is empty; give it data, or leave it out to score on training data.")
        return batches, "validation"
