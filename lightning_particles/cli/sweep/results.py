"""The end of a sweep: the ranked table, the best checkpoint and its config."""

import shlex
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from lightning_particles.cli.demo import tensorboard_command
from lightning_particles.cli.errors import PROGRAM, UsageError
from lightning_particles.cli.sweep.channel import CHECKPOINT, CONFIG, LOG
from lightning_particles.cli.sweep.plan import SweepPlan
from lightning_particles.swarm.summary import aligned, shown

_STATES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.RUNNING: "running",
    TrialState.FAIL: "failed",
}


def trial_folder(plan: SweepPlan, number: int) -> Path:
    return plan.folder / f"trial_{number:03}"


def conclude(plan: SweepPlan, trials: Callable[[], Sequence[FrozenTrial]]) -> None:
    ranked = _ranked(plan, trials())
    copied = None
    # Another worker may finish a better trial meanwhile, whose files this one must not leave overwritten.
    while ranked[0].state == TrialState.COMPLETE and ranked[0].number != copied:
        copied = ranked[0].number
        source = trial_folder(plan, copied)
        if (source / CHECKPOINT).exists():
            _copy(source / CHECKPOINT, plan.folder / "best.ckpt")
            _copy(source / CONFIG, plan.folder / "best.yaml")
        ranked = _ranked(plan, trials())
    print(f"\n{_table(plan, ranked)}\n")
    if any(each.state == TrialState.RUNNING for each in ranked):
        print("Other workers still have trials. If one has been killed, run this command again in five minutes.")
    elif ranked[0].state != TrialState.COMPLETE:
        raise UsageError(
            f"No trial was completed; see {trial_folder(plan, ranked[0].number) / LOG}, "
            "mend the cause, and start anew with another sweep.dir."
        )
    if ranked[0].state != TrialState.COMPLETE:
        return
    best = ranked[0]
    here = Path(plan.options.dir).expanduser()
    source = trial_folder(plan, best.number)
    print(f"Best: trial {best.number}, with {plan.options.metric} = {shown(best.value)}")
    if not (source / CHECKPOINT).exists():
        print(f"Its files are in {best.user_attrs['folder']} on {best.user_attrs['worker'][0]}.")
        return
    print(f"Checkpoint: {here / 'best.ckpt'}")
    print(f"Train it again with: {PROGRAM} fit --config {shlex.quote(str(here / 'best.yaml'))}")
    print(f"Compare the trials with: {tensorboard_command(here)}")


def _ranked(plan: SweepPlan, trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    sign = 1 if plan.mode == "min" else -1
    return sorted(trials, key=lambda each: (list(_STATES).index(each.state), sign * (each.value or 0), each.number))


def _table(plan: SweepPlan, ranked: Sequence[FrozenTrial]) -> str:
    rows: list[list[Any]] = [["rank", "trial", "state", plan.options.metric, *plan.axes]]
    for rank, trial in enumerate(ranked, 1):
        place = rank if trial.state == TrialState.COMPLETE else None
        rows.append([place, trial.number, _STATES[trial.state], trial.value, *map(trial.params.get, plan.axes)])
    return aligned(rows)


def _copy(source: Path, target: Path) -> None:
    """In one step, since several workers may end at once."""
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    shutil.copyfile(source, partial)
    partial.replace(target)
