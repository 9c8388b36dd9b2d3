"""Validation under folds: Lightning validates the first fold's leader, and logs the means over all folds instead."""

from collections.abc import Sequence
from statistics import fmean

from lightning_particles.fit.fold_feed import FoldFeed
from lightning_particles.fit.island import Island
from lightning_particles.fitness.batches import every_validation_batch
from lightning_particles.population.keys import derive, keyed
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.sync.group_sync import GroupSync


def mean_logs(folds: Sequence[Island], feed: FoldFeed) -> dict[str, float]:
    """What the leaders of these islands log, each on its own held-out rows. This is collective."""
    own: dict[int, dict[str, float] | Exception] = {}
    for fold, island in enumerate(folds):
        if island.shard.owner(island.leading) == feed.world.rank:
            try:
                own[fold] = _logs(island, fold, feed)
            except Exception as error:  # the other ranks are waiting
                own[fold] = error
    told = {fold: logs for each in feed.world.gather_objects(own) for fold, logs in each.items()}
    values: dict[str, list[float]] = {}
    for fold in sorted(told):
        if isinstance(logs := told[fold], Exception):
            logs.add_note(f"Raised while validating fold {fold} on its held-out rows.")
            raise logs
        for name, value in logs.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(each) for name, each in values.items()}


def as_mean(entry: Entry, means: dict[str, float]) -> Entry:
    """What to log in its place, so that Lightning arrives at the mean. A metric becomes a number."""
    if entry.name not in means:
        value = entry.value if entry.metric is None else entry.metric.compute()
        return Entry(entry.name, value, entry.options)
    mean, how = means[entry.name], entry.options.get("reduce_fx")
    if str(getattr(how, "__name__", how)).lower() == "sum":
        means[entry.name] = 0.0
    return Entry(entry.name, mean, entry.options)


def discard_changes(sync: GroupSync, has_siblings: bool) -> None:
    """What a validation did to the main model comes from held-out rows, so no particle gets it. This is collective."""
    changes = sync.discard_validation()
    if changes.schedule and has_siblings:
        raise RuntimeError(
            "Validation changed the learning rate, which under folds cannot reach the other architectures; return the "
            "scheduler from configure_optimizers with a monitor, or step it in on_train_epoch_end."
        )
    if names := sorted({*changes.tensors, *changes.attributes, *changes.metrics}):
        rank_zero_warn(
            f"Validation changed {', '.join(map(repr, names))} on the model. Under folds that is discarded, since it "
            "may come from held-out rows. If training needs the change, make it in a training hook."
        )


def _logs(island: Island, fold: int, feed: FoldFeed) -> dict[str, float]:
    leader, particles = island.result.bests.leader, island.group.particles
    assert leader is not None
    module = particles.storage.leads[island.leading_row - island.group.shard.rows.start]
    searched = {path: leader.attributes[path] for path in particles.searched.attributes}
    with keyed(derive(feed.seed, "validation", feed.trainer.global_step, fold), feed.world.device):
        batches = list(every_validation_batch(feed.trainer, feed.held_out(fold)))
    return island.scorer.validation_logs(module, leader.tensors, searched, batches)
