"""`sweep`: claim a trial, run it, record it, and go on until the study is full."""

import math
import shutil
import sys
import time
from pathlib import Path

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import Trial, TrialState

from lightning_particles.cli import documents
from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.sweep.channel import CONFIG, LOG, POLL_SECONDS, Channel
from lightning_particles.cli.sweep.database import short_database_errors
from lightning_particles.cli.sweep.plan import SweepPlan
from lightning_particles.cli.sweep.process import failure, trial_process
from lightning_particles.cli.sweep.results import conclude, trial_folder
from lightning_particles.cli.sweep.store import HEARTBEAT_SECONDS, Store
from lightning_particles.swarm.summary import shown


class _TrialFailed(Exception):
    pass


def run(command: str, args: list[str]) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    plan = SweepPlan(args)
    plan.folder.mkdir(parents=True, exist_ok=True)
    with short_database_errors():
        _work(plan, Store(plan))


def _work(plan: SweepPlan, store: Store) -> None:
    if finished := sum(each.state.is_finished() for each in store.trials()):
        print(f"Resuming: {finished} of {plan.trials} trials are finished.")
    while trial := store.claim():
        values = ", ".join(f"{key}={shown(value)}" for key, value in trial.params.items())
        print(f"[{len(store.trials())}/{plan.trials}] trial {trial.number}: {values}", flush=True)
        started = time.monotonic()
        try:
            outcome = _run_and_record(plan, store, trial)
        except UpdateFinishedTrialError:
            outcome = "given up: this worker was silent for so long that another took over"
        except KeyboardInterrupt:
            store.release(trial.number)
            print("\nInterrupted; the same command resumes the sweep.", file=sys.stderr)
            raise SystemExit(130) from None
        _status("")
        print(f"    {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
    conclude(plan, store.trials)


def _run_and_record(plan: SweepPlan, store: Store, trial: Trial) -> str:
    folder = trial_folder(plan, trial.number)
    try:
        folder.mkdir()
    except FileExistsError:
        store.release(trial.number)
        raise UsageError(f"{folder} belongs to another study; use another sweep.dir, or its sweep.storage.") from None
    trial.set_user_attr("folder", str(folder))
    try:
        value = _attend(plan, trial, folder)
    except (_TrialFailed, UsageError) as error:
        trial.set_user_attr("error", str(error))
        store.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
        return f"failed: {error}" + (f" [{folder / LOG}]" if (folder / LOG).exists() else "")
    finally:
        Channel(folder).clear()
    state = TrialState.PRUNED if value is None else TrialState.COMPLETE
    recorded = store.study.tell(trial, value, state, skip_if_finished=True)
    if recorded.state != state:
        raise UpdateFinishedTrialError
    return f"{state.name.lower()}: {plan.options.metric} = {shown(recorded.value)}"


def _attend(plan: SweepPlan, trial: Trial, folder: Path) -> float | None:
    """Run the trial and answer its reports. The value is None if it was pruned."""
    (folder / CONFIG).write_text(documents.dump(plan.config(trial.params)), encoding="utf-8")
    channel = Channel(folder)
    metric = plan.options.metric
    channel.send("task", {"metric": metric, "point": trial.params})
    reports = 0
    heartbeat = 0.0
    with trial_process(folder) as exit_code:
        while (code := exit_code()) is None:
            if time.time() - heartbeat > HEARTBEAT_SECONDS:
                heartbeat = time.time()
                trial.set_user_attr("heartbeat", heartbeat)
            if report := channel.read(f"report-{reports}"):
                # Counted in reports, since steps do not line up when the batch size is searched.
                trial.report(report["value"], reports)
                channel.send(f"stop-{reports}", bool(trial.should_prune()))
                _status(f"    step {report['step']}: {metric} = {shown(report['value'])}")
                reports += 1
            time.sleep(POLL_SECONDS)
    result = channel.read("result")
    if result is None:
        raise _TrialFailed(failure(folder, code))
    if result["value"] is not None and not math.isfinite(result["value"]):
        raise _TrialFailed(f"{metric} is {result['value']}")
    return result["value"]


def _status(text: str) -> None:
    """A line that the next one replaces. A log file does without."""
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{text[:width]:<{width}}\r", end="", flush=True)
