"""The Optuna study: which trial runs next, when workers share it and any of them may be killed.

Format 1 keeps `format` and `identity` in the study's user attribute "lightning_particles". A trial's user attributes
are `slot` (a grid point, or the trial that it repeats), `worker`, `heartbeat`, `folder` and `error`. A trial that is
marked as failed and has no `error` was interrupted: it does not count, and its values run again.
"""

import json
import os
import socket
import time
from contextlib import suppress
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.engine import URL
from sqlalchemy.exc import SQLAlchemyError

from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.sweep.plan import Plan
from lightning_particles.population.keys import derive

FORMAT = 1
_KEY = "lightning_particles"
HEARTBEAT_SECONDS = 15
_SILENCE_SECONDS = 300
# Trials before the sampler or the pruner trusts its statistics, and reports before a trial may be pruned.
_STARTUP_TRIALS, _PRUNER_STARTUP_TRIALS, _WARMUP_REPORTS = 5, 3, 2


def counts(trial: FrozenTrial) -> bool:
    """Whether it has a result, or is on its way to one."""
    return trial.state != TrialState.WAITING and (trial.state != TrialState.FAIL or "error" in trial.user_attrs)


class Store:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        median = optuna.pruners.MedianPruner(_PRUNER_STARTUP_TRIALS, _WARMUP_REPORTS)
        self.study = optuna.create_study(
            storage=_open(plan),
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
            if len(self.trials()) >= self._plan.trials or not self._queue_next():
                return None
            trial = self.study.ask()
            trial.set_user_attr("worker", [socket.gethostname(), os.getpid()])
            # Two workers may ask at once. The lower number keeps the slot, or the last place.
            earlier = [each for each in self.trials() if each.number < trial.number]
            slot = trial.user_attrs.get("slot")
            taken = any(each.user_attrs.get("slot") == slot for each in earlier) if slot else bool(self._plan.grid)
            if len(earlier) < self._plan.trials and not taken:
                self._choose(trial)
                return trial
            self.release(trial.number)

    def release(self, number: int) -> None:
        """Mark a trial as interrupted."""
        with suppress(UpdateFinishedTrialError):
            self.study.tell(number, state=TrialState.FAIL, skip_if_finished=True)

    def _queue_next(self) -> bool:
        """Queue a grid point or an interrupted trial's values, if one is due. False if the grid is used up."""
        everything, grid = self.study.get_trials(deepcopy=False), self._plan.grid
        if any(each.state == TrialState.WAITING for each in everything):
            return True
        if grid is not None:
            due = {json.dumps(point, sort_keys=True): point for point in grid}
        else:
            cut_short = (each for each in everything if not counts(each) and len(each.params) == len(self._plan.axes))
            due = {each.user_attrs.get("slot", f"trial {each.number}"): each.params for each in cut_short}
        taken = {each.user_attrs.get("slot") for each in everything if counts(each)}
        slot = next((each for each in due if each not in taken), None)
        if slot is not None:
            self.study.enqueue_trial(due[slot], {"slot": slot})
        return slot is not None or grid is None

    def _choose(self, trial: Trial) -> None:
        # A seed for each trial: with one for the study, a resumed sweep would draw its first values again.
        seed = derive(self._plan.seed, "sweep", trial.number) % 2**32
        if self._plan.options.sampler == "tpe":
            self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
        else:
            self.study.sampler = optuna.samplers.RandomSampler(seed)
        for key, axis in self._plan.axes.items():
            axis.suggest(trial, key)

    def _close_abandoned(self) -> None:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            started = trial.datetime_start.timestamp() if trial.datetime_start else time.time()
            silent = time.time() - trial.user_attrs.get("heartbeat", started) > _SILENCE_SECONDS
            if silent or _has_died(*trial.user_attrs.get("worker", ("", 0))):
                self.release(trial.number)

    def _check_identity(self) -> None:
        name, identity = self.study.study_name, json.loads(json.dumps(self._plan.identity()))
        foreign = bool(self.study.get_trials(deepcopy=False))
        saved: dict[str, Any] | None = self.study.user_attrs.get(_KEY)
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
            before = saved["identity"]
            # An argument that was added since, here, in Lightning or in the user's class, counts only if it is set.
            keys = before.keys() | {key for key in identity if not self._plan.is_default(key)}
            if key := min((key for key in keys if before.get(key) != identity.get(key)), default=None):
                raise UsageError(
                    f"The study {name!r} was started with {key}={before.get(key)!r}, not {identity.get(key)!r}, so its "
                    "trials would not compare; undo the change, or start anew with another sweep.dir."
                )


def _open(plan: Plan) -> optuna.storages.BaseStorage:
    url = plan.options.storage or URL.create("sqlite", database=str(plan.folder / "study.db")).render_as_string()
    # Workers that start together race to create the tables, and the loser finds them on its next try.
    for pause in (0.2, 0.5):
        with suppress(SQLAlchemyError, ImportError, RuntimeError):
            return optuna.storages.RDBStorage(url)
        time.sleep(pause)
    try:
        return optuna.storages.RDBStorage(url)
    except (SQLAlchemyError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"sweep.storage cannot be opened ({reason}); give a URL like sqlite:///study.db.") from error


def _has_died(host: str, pid: int) -> bool:
    """Known only for a worker on this machine. On Windows, signal 0 would end the process."""
    if host != socket.gethostname() or os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    # A restarted container gives the new worker the old one's id; this worker has no trial while it claims one.
    return pid == os.getpid()
