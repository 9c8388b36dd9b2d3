"""When a callback gets its copies, what they are given, and what the user must be told of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from lightning_particles.fit.callbacks import Arguments
from lightning_particles.fit.fit import Fit
from lightning_particles.replica.attributes import same
from lightning_particles.replica.callbacks import UserCallback
from lightning_particles.replica.items import split
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import fresh
from lightning_particles.search.values import Setting
from lightning_particles.swarm.episode import Episode


def plan_copies(fit: Fit, episode: Episode, use: Use, hook: str, modules: Sequence[Any]) -> None:
    """Make copies if the episode shows a need."""
    callback, earlier = episode.callback, episode.callback.use
    callback.use |= use
    if callback.home is not None:
        return
    had_copies = callback.has_copies
    has_teams = sum(group.shard.total for group in fit.groups) > 1
    models_differ = len(fit.groups) > 1 or any(group.space.holders for group in fit.groups)
    if not had_copies and not callback.needs_copies(use, has_teams, models_differ):
        return
    moves = callback.runs_on_particles(len(fit.groups))
    if not had_copies:
        state = episode.earlier_state(modules, stay=moves)
        fit.callbacks.give(callback, lambda _: state)
        if fit.world.rank == 0:
            does = "edits" if use & Use.EDITS else "may edit"
            console.info(f"Every particle runs a copy of {callback.name}, since its {hook} {does} the model.")
    if moves:
        fit.callbacks.move_to_particles(callback, copies_have_run=had_copies)
    if Use.HANDLES_OUTSIDE in use and Use.ADDS_HOOKS in use:
        raise RuntimeError(
            f"{callback.name}.{hook} keeps the handle of a hook outside itself, so it could remove the hook from "
            "only one particle; keep the handle in an attribute of the callback."
        )
    is_first = bool(use & Use.EDITS) and not earlier & Use.EDITS
    if is_first and has_teams and (Use.WEIGHTS_OUTSIDE in earlier or (Use.KEEPS_NUMBERS in earlier and not had_copies)):
        rank_zero_warn(
            f"{callback.name}.{hook} edits the model, but what the callback has noted of the model so far comes "
            "from the leading particle alone. If the edit depends on that, keep it as tensors in attributes of the "
            "callback, so that each particle has its own."
        )
    # The copies must then be seen to edit too, unless that may depend on the leader's weights or searched values.
    depends = use & (Use.BRANCHES | Use.TAKES_NUMBERS) or any(group.space.names for group in fit.groups)
    # A hook on rank zero alone is there to report.
    if Use.EDITS_ANEW in use and Use.ADDS_HOOKS not in use and not callback.edits_as_rank_zero:
        callback.new_edits = episode.places
    callback.expected_edit = hook if is_first and not depends else None


def arguments_of_copies(fit: Fit, original: UserCallback | None, hook: str, args: tuple[Any, ...]) -> Arguments:
    """Each copy gets its particle's batch. Only an edit of the one that Lightning gave to the `original` counts."""
    if hook not in ("on_train_batch_start", "on_train_batch_end"):
        return lambda group, row: args
    *_, batch, batch_idx = args
    batches = dict(zip(fit.groups, fit.batches(batch, batch_idx, are_new=hook.endswith("start")), strict=True))

    def arguments(group: Any, row: int) -> list[Any]:
        is_original = original is not None and group.particles.indices[row] == original.home
        own = batch if is_original else fresh(batches[group].of(row))
        return [*([group.outputs.of(row) or {}] if hook.endswith("end") else []), own, batch_idx]

    return arguments


@contextmanager
def refusing_edits_of(settings: Sequence[Setting], name: str, module: Any, hook: str) -> Iterator[None]:
    """Around a call of a copy of the callback with that name."""
    optimization = module.trainer.optimization
    places = [(each.key, group) for each in settings for group in each.reached(optimization.optimizers)]
    before = [deepcopy(group[split(key)[0]]) for key, group in places]
    schedulers = [each.scheduler for each in optimization.schedulers]
    yield
    edited = {key for (key, group), old in zip(places, before, strict=True) if not same(group[split(key)[0]], old)}
    if schedulers != [each.scheduler for each in module.trainer.optimization.schedulers]:
        edited |= {key for key, _ in places if key == "lr"}
    if "lr" in edited:
        raise RuntimeError(
            f"{name}.{hook} changes a searched rate whose scheduler has a floor or a peak of its own, so that the "
            "particles' rates cannot be derived from it; make that part a multiple of the rate, or 0."
        )
    if edited:
        raise RuntimeError(
            f"{name}.{hook} sets the optimizer's {min(edited)!r}, which the search sets too; take it out of search, "
            "or set it in a hook of the model from the model's own argument."
        )


def warn_if_search_decides(
    fit: Fit, callback: UserCallback, shown: Mapping[MainModel, Optimization], main: Any
) -> None:
    """The original has set the leader's real settings, and the copies those that the user wrote. Do they agree?"""
    for group in (each for each in fit.groups if each.main is main and each.followed.settings):
        for own, written in zip(shown[main].groups, group.shown.groups, strict=False):
            for key, used in group.followed.used(group.shown.optimizers, written, 0).items():
                if isinstance(used, float) and not math.isclose(own.get(key, used), used, rel_tol=1e-6):
                    callback.warn_of_setting(key)
