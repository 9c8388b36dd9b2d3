"""The three ways in which a fit begins: with new particles, with those of an earlier fit, or from a checkpoint.

Lightning splits the beginning over two hooks. Each way places the particles in `on_fit_start`, and returns what
`on_train_start` does once the islands exist.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from lightning_particles.fit import auto, history, layout, saved
from lightning_particles.fit.fit import Fit
from lightning_particles.fit.island import Island
from lightning_particles.fit.joining import join
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.start import Draws, Scattering, place_starts, prepare, refuse_swarm_only, set_apart
from lightning_particles.fit.widening import widened
from lightning_particles.population.teams import Teams, even_sizes
from lightning_particles.rules import Halving
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime import lightning
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu

AtTrainStart = Callable[[], None]


def begin(fit: Fit, earlier: Saved | None, draws: Draws) -> AtTrainStart:
    """`earlier` is the population of a checkpoint or of an earlier fit. This is collective."""
    fit.sync.take_changes("always")  # what callbacks did in their `on_fit_start`
    fit.hooks.call("on_fit_start")
    for group in fit.groups:
        prepare(group, fit.settings.gradient)
        if fit.settings.folds:
            refuse_swarm_only(group)
    if earlier is not None and fit.feed.resumed:
        restore_islands = _resume(fit, widened(fit, earlier))
    elif earlier is not None and saved.can_continue(fit.groups, earlier):
        restore_islands = _continue(fit, widened(fit, earlier))
    else:
        restore_islands = _start_anew(fit, draws)
    for group in fit.groups:
        group.apply_bounds_and_values()
    fit.sync.follow("always")
    fit.hooks.reseed("start")

    def at_train_start() -> None:
        fit.start_training(earlier if fit.feed.resumed else None)
        restore_islands()
        fit.schedule_values()
        fit.islands.publish()
        fit.started = True
        fit.reporter.tell("on_swarm_start")

    return at_train_start


def _start_anew(fit: Fit, draws: Draws) -> AtTrainStart:
    if any(each.winner for each in fit.results) and fit.world.rank == 0:
        console.info("The particles of the earlier fit are not all here, so new ones start around its best.")
    shards = layout.island_shards(fit.results, fit.feed.shards)
    for group in fit.groups:
        if group.name in draws:
            set_apart(group, [shards[each.name] for each in fit.results_of(group)], draws[group.name])
    fit.scattering = Scattering(fit.groups, fit.settings)

    def form_teams() -> None:
        counts = {
            each: auto.first_teams(each.rule, each.group, fit.settings, each.result.species) for each in fit.islands
        }
        _merge_teams(fit, counts)
        for island in fit.islands:
            if isinstance(island.rule, Halving):
                _start_level(island)
        place_starts(fit.islands)
        for group in fit.groups:
            group.apply_bounds_and_values()
        _score_start(fit)

    return form_teams


def _continue(fit: Fit, earlier: Saved) -> AtTrainStart:
    """As in plain Lightning, a second fit keeps the weights and has new optimizers."""
    for group in fit.groups:
        saved.restore_group(group, earlier, resumed=False)

    def restore_islands() -> None:
        entries = {island: saved.of_island(island, earlier) for island in fit.islands}
        for island, entry in entries.items():
            island.load_counts(entry)
        halving = [island for island in fit.islands if isinstance(island.rule, Halving)]
        for island in halving:
            island.rate_factor = entries[island].get("rate_factor")
            saved.restore_rule_state(island, earlier)
        _merge_teams(fit, {island: entries[island].get("teams") for island in halving})
        _score_start(fit)

    return restore_islands


def _resume(fit: Fit, checkpoint: Saved) -> AtTrainStart:
    quietly = fit.world.rank > 0
    added = [group for group in fit.groups if group.name not in checkpoint["species"]]
    if added:
        fit.scattering = Scattering(added, fit.settings)
    for group in (each for each in fit.groups if each not in added):
        saved.restore_group(group, checkpoint, resumed=True)
        group.faults.failure = checkpoint.get("failures", {}).get(group.name)
        if group.main.vectorized is False and fit.settings.execution == "auto":
            group.execution.loop("the checkpoint's run did", quietly)
        if group.name in checkpoint.get("uncompiled", ()):
            group.execution.stop_compiling("the checkpoint's run stopped compiling", quietly)
    if checkpoint["fresh"]:
        fit.islands.note_scored()

    def restore_islands() -> None:
        _resume_islands(fit, checkpoint)
        _resume_trainer(fit, checkpoint)
        position = fit.feed.position
        if checkpoint["fitness_digest"] != fit.fitness_digest:
            if not quietly:
                console.info("The fitness or its batches differ from the checkpoint's, so its best is scored again.")
            fit.islands.score_anew()
            fit.reporter.log_scoring()
        elif added:
            fit.islands.score_anew()
            fit.reporter.log_scoring()
        elif fit.islands.are_scored and position.last and position.validated:
            fit.show_leader()

    return restore_islands


def _merge_teams(fit: Fit, counts: Mapping[Island, int | None]) -> None:
    """Leave these islands at most that many teams. Each takes over from the one that had its first member."""
    sources = {}
    for island, count in counts.items():
        if count is not None and count < island.shard.total:
            new = Teams.of(island.shard.members, even_sizes(island.result.count, count))
            sources[island] = [island.shard.row_of(new.index(row)) for row in range(count)]
    if sources:
        join(fit.islands, sources)
        for group in fit.groups:
            group.apply_bounds_and_values()


def _start_level(island: Island) -> None:
    """Space the rates evenly, and take the start's noise out of the trained weights, so that the rates compare."""
    if not island.is_here:
        return
    stacks, shard = island.current_stacks(), island.shard
    if rate := island.space.settings.get("lr"):
        column = stacks[SEARCH][:, list(island.space.search).index(rate)]
        column.copy_((torch.tensor(shard.rows) + 0.5) / shard.total)
    if island.settings.init == "perturb":
        first = island.group.fetch(island.first_row, island.world)
        for name in island.trained & stacks.keys():
            stacks[name].copy_(first[name])


def _score_start(fit: Fit) -> None:
    for group in fit.groups:
        group.particles.record_values()
    fit.islands.score_anew()
    history.record(fit.results, swarm_steps=0)
    fit.reporter.log_scoring()


def _resume_islands(fit: Fit, checkpoint: Saved) -> None:
    added = [island for island in fit.islands if island.group.name not in checkpoint["species"]]
    for island in added:
        if isinstance(island.rule, Halving):
            _start_level(island)
        island.group.apply_bounds_and_values()
    for group in fit.groups:
        if group.particles.history and not group.particles.history.steps:
            group.particles.record_values()
    for island in (each for each in fit.islands if each not in added):
        island.load_state_dict(saved.of_island(island, checkpoint))
        saved.restore_rule_state(island, checkpoint)
        # A scoring off the schedule was for the checkpoint alone.
        bests = island.result.bests
        leader = bests.leader if checkpoint["fresh"] or not bests.best else None
        island.result.bests = replace(bests, leader=leader, override=None)
    for island in added:
        island.moves = max(each.moves for each in fit.islands if each.result.species == island.result.species)


def _resume_trainer(fit: Fit, checkpoint: Saved) -> None:
    trainer, feed, position = fit.trainer, fit.feed, checkpoint["position"]
    stepped = trainer.global_step if trainer.lightning_module.automatic_optimization else position["total"]
    lightning.settle_resumed_loops(trainer, position["batch"] > 0, stepped)
    # A plateau scheduler or EarlyStopping may be about to read the validation that came just before the checkpoint.
    trainer.callback_metrics.update(on_cpu(checkpoint["metrics"], copy=True))
    if feed.loader is not None and feed.has_data and fit.settings.gradient:
        feed.loader.note_resume()
