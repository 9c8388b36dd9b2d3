"""When a callback gets its copies, what they are given, and what the user must be told of them."""

from collections.abc import Sequence
from typing import Any

from lightning_particles.fit.callbacks import Arguments
from lightning_particles.fit.fit import Fit
from lightning_particles.replica.callbacks import UserCallback
from lightning_particles.replica.uses import Use
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import fresh
from lightning_particles.swarm.episode import Episode


def plan_copies(fit: Fit, episode: Episode, use: Use, hook: str, modules: Sequence[Any]) -> None:
    """Make copies if the episode shows a need."""
    callback, earlier = episode.callback, episode.callback.use
    has_teams = sum(group.shard.total for group in fit.groups) > 1
    callback.use |= use if has_teams else use & ~(Use.KEEPS_NUMBERS | Use.NUMBERS_OUTSIDE)
    if callback.home is not None:
        return
    if callback.has_copies and callback.has_only_observed and not has_teams and not use & Use.TRAINING_STATE:
        fit.callbacks.take_away(callback)
    had_copies = callback.has_copies
    if not had_copies and not callback.needs_copies(use, has_teams, lambda: _models_differ(fit)):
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
    noted = earlier & (Use.NUMBERS_OUTSIDE if had_copies else Use.NUMBERS_OUTSIDE | Use.KEEPS_NUMBERS)
    if (is_first and noted) or (use & Use.EDITS and Use.NUMBERS_OUTSIDE in callback.use & ~earlier):
        rank_zero_warn(
            f"{callback.name}.{hook} edits the model, but what the callback has noted of the model so far comes "
            "from the leading particle alone. If the edit depends on that, keep it in attributes of the callback, "
            "and edit from the first call on, so that each particle has its own."
        )
    # The copies must then be seen to edit too, unless that may depend on the leader's weights or searched values.
    is_sure = is_first and Use.SEES_VALUES not in use and not _models_differ(fit)
    # A hook on rank zero alone is there to report.
    if Use.EDITS_ANEW in use and Use.ADDS_HOOKS not in use and not callback.edits_as_rank_zero:
        callback.new_edits = episode.places
    callback.expected_edit = hook if is_sure else None


def _models_differ(fit: Fit) -> bool:
    """In more than their tensors. This is collective."""
    own = any(group.space.names or group.records or not group.together for group in fit.groups)
    return len(fit.groups) > 1 or bool(fit.world.maximum(own))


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
