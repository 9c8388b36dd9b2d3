"""The Optuna study: which trial runs next, when workers share it and any of them may be killed.

Format 1 keeps `format` and `identity` in the study's user attribute "lightning_particles". A trial's user attributes
are `slot` (a grid point, or the trial that it repeats), `worker`, `heartbeat`, `folder` and `error`. A trial that is
marked as failed and has no `error` was interrupted: it does not count, and its values run again.

A worker first creates an empty trial, whose number is its place in line. It chooses the values only when all earlier
trials have theirs, so no two workers choose at once, and the database needs no lock that a killed worker could keep.
"""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, Trial, TrialState
from typing_extensions import override

from lightning_particles.cli.errors import UsageError, warn
from lightning_particles.cli.rule import PSO_PATH, RULE
from lightning_particles.cli.sweep.database import open_storage
from lightning_particles.cli.sweep.plan import SweepPlan
from lightning_particles.population.keys import derive

FORMAT = 1
_KEY = "lightning_particles"
# What a study of the first release recorded for an argument that its config left out.
_EARLIER_DEFAULTS = [("model.rule.init_args.momentum", 0.5)]
HEARTBEAT_SECONDS = 15
_SILENCE_SECONDS = 300
_TURN_SECONDS = 60  # for which a trial may hold up the line
# Trials before the sampler or the pruner trusts its statistics, and reports before a trial may be pruned.
_STARTUP_TRIALS, _PRUNER_STARTUP_TRIALS, _WARMUP_REPORTS = 5, 3, 2


def counts(trial: FrozenTrial) -> bool:
    """Whether it has a result, or is on its way to one."""
    return trial.state != TrialState.WAITING and (trial.state != TrialState.FAIL or "error" in trial.user_attrs)


class _Fixed(optuna.samplers.RandomSampler):
    def __init__(self, point: dict[str, Any]) -> None:
        super().__init__()
        self._point = point

    @override
    def sample_independent(self, study: Any, trial: Any, param_name: str, param_distribution: Any) -> Any:
        return self._point[param_name]


class Store:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        median = optuna.pruners.MedianPruner(_PRUNER_STARTUP_TRIALS, _WARMUP_REPORTS)
        self.study = optuna.create_study(
            storage=open_storage(plan.options.storage, plan.folder),
            study_name=plan.folder.name,
            direction="minimize" if plan.mode == "min" else "maximize",
            pruner=median if plan.options.pruner else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self._check_identity()

    def trials(self) -> list[FrozenTrial]:
        return list(filter(counts, self.study.get_trials(deepcopy=False)))

    def claim(self) -> Trial | None:
        """The next trial, with its values chosen; None when every trial is finished or has a worker."""
        while True:
            self._close_abandoned()
            if len(self.trials()) >= self._plan.trials:
                return None
            trial = self.study.ask()
            with suppress(UpdateFinishedTrialError):  # another worker gave up waiting for this one
                trial.set_user_attr("worker", [socket.gethostname(), os.getpid()])
                trial.set_user_attr("heartbeat", time.time())
                self._await_turn(trial.number)
                if self._choose(trial):
                    return trial
            self.release(trial.number)

    def release(self, number: int) -> None:
        """Mark a trial as interrupted."""
        with suppress(UpdateFinishedTrialError):
            self.study.tell(number, state=TrialState.FAIL, skip_if_finished=True)

    def _await_turn(self, number: int) -> None:
        first, since = None, 0.0
        while ahead := [each.number for each in self.trials() if each.number < number and self._is_in_line(each)]:
            if ahead[0] != first:
                first, since = ahead[0], time.monotonic()
            elif time.monotonic() - since > _TURN_SECONDS:
                self.release(ahead[0])
            time.sleep(0.05)
            self._close_abandoned(own=number)

    def _is_in_line(self, trial: FrozenTrial) -> bool:
        return trial.state == TrialState.RUNNING and len(trial.params) < len(self._plan.axes)

    def _choose(self, trial: Trial) -> bool:
        """Give the trial its values. False if the study has no place for it."""
        self._check_identity()  # workers with different configs may have created the study together
        everything = self.study.get_trials(deepcopy=False)
        others = [each for each in everything if counts(each) and not self._is_in_line(each)]
        if len(others) >= self._plan.trials:
            return False
        taken = {each.user_attrs.get("slot") for each in others}
        self.study.sampler = self._sampler(trial.number)
        if any(each.number == trial.number and "fixed_params" in each.system_attrs for each in everything):
            slot = trial.user_attrs.get("slot")  # it was queued, by an earlier release or through Optuna
            if slot and slot in taken:
                return False
            if not slot and self._plan.grid is not None:
                return False
        elif due := next(((slot, point) for slot, point in self._slots(everything) if slot not in taken), None):
            trial.set_user_attr("slot", due[0])
            self.study.sampler = _Fixed(due[1])
        for key, axis in self._plan.axes.items():
            axis.suggest(trial, key)
        return True

    def _slots(self, everything: list[FrozenTrial]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The points that must be run: those of the grid, or those of the interrupted trials."""
        if self._plan.grid is not None:
            return ((json.dumps(point, sort_keys=True), point) for point in self._plan.grid)
        cut_short = (each for each in everything if not counts(each) and len(each.params) == len(self._plan.axes))
        return ((each.user_attrs.get("slot", f"trial {each.number}"), each.params) for each in cut_short)

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        # A seed for each trial: with one for the study, a resumed sweep would draw its first values again.
        seed = derive(self._plan.seed, "sweep", number) % 2**32
        if self._plan.options.sampler == "tpe":
            return optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
        return optuna.samplers.RandomSampler(seed)

    def _close_abandoned(self, own: int | None = None) -> None:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            started = trial.datetime_start.timestamp() if trial.datetime_start else time.time()
            silent = time.time() - trial.user_attrs.get("heartbeat", started) > _SILENCE_SECONDS
            if trial.number != own and (silent or _has_died(*trial.user_attrs.get("worker", ("", 0)))):
                self.release(trial.number)

    def _check_identity(self) -> None:
        name = self.study.study_name
        foreign = bool(self.study.get_trials(deepcopy=False))
        saved: dict[str, Any] | None = self.study.user_attrs.get(_KEY)
        if saved and _is_from_before_auto(saved.get("identity", {})) and self._plan.replace_auto_by_pso():
            warn(f"The study {name!r} keeps PSO, which was the default rule when it began; 'auto' needs a new one.")
        identity = json.loads(json.dumps(self._plan.identity()))
        if saved is None and foreign:
            raise UsageError(f"The study {name!r} was not made by this command; use a sweep.dir with another name.")
        if saved is None:
            self.study.set_user_attr(_KEY, {"format": FORMAT, "identity": identity})
        elif saved["format"] > FORMAT:
            raise UsageError(
                f"The study {name!r} has format {saved['format']}, but this version reads formats up to {FORMAT}; "
                "upgrade lightning-particles."
            )
        else:
            before = {key: value for key, value in saved["identity"].items() if not self._plan.is_obsolete(key)}
            # An argument that was added since, here, in Lightning or in the user's class, counts only if it is set.
            keys = before.keys() | {key for key in identity if not self._plan.is_default(key)}
            keys -= {key for key, old in _EARLIER_DEFAULTS if before.get(key) == old and self._plan.is_default(key)}
            if key := min((key for key in keys if before.get(key) != identity.get(key)), default=None):
                raise UsageError(
                    f"The study {name!r} was started with {key}={before.get(key)!r}, not {identity.get(key)!r}, so its "
                    "trials would not compare; undo the change, or start anew with another sweep.dir."
                )


def _is_from_before_auto(identity: dict[str, Any]) -> bool:
    """Whether the study ran PSO in a release without teams, where a config needed no rule for that."""
    return "model.team_size" not in identity and identity.get(f"{RULE}.class_path") == PSO_PATH


def _has_died(host: str, pid: int) -> bool:
    """Known only for a worker on this machine. On Windows, signal 0 would end the process."""
    if host != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with suppress(OSError):
        if "(zombie)" in Path(f"/proc/{pid}/status").read_text():  # killed, and its parent has not yet asked why
            return True
    # A restarted container gives the new worker the old one's id; this worker runs no trial while it claims one.
    return pid == os.getpid()
