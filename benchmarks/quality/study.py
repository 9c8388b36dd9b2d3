"""Five unknown names: one fit with `search=`, beside an Optuna study that prunes plain fits."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from lightning.pytorch import Callback, seed_everything

import lightning_particles as lp
from benchmarks.quality.models import ACTIVATIONS, Tunable
from benchmarks.quality.report import table
from benchmarks.quality.setups import FLAT, PARTICLES, Setup
from benchmarks.quality.task import Clock, Options, Outcome, Results, Rows, Summary, Task
from benchmarks.quality.training import BATCH_SIZE, fit_plain, fit_swarm, held_out_error
from benchmarks.quality.trials import OTHER_START, RATE_AND_DECAY, Prune, suggest

SPACE = RATE_AND_DECAY | {"dropout": lp.Uniform(0.0, 0.5), "width": [32, 64, 128], "activation": list(ACTIVATIONS)}
TRIALS, STEPS = 160, 750
OPTUNA, SWARM, NO_RULE, PSO = "Optuna", "swarm", "rule=None", "PSO"


def optuna_study(setup: Setup, options: Options, seed: int) -> Rows:
    data, clock, lowest, progress = setup.load(options), Clock(), math.inf, []
    # Without a warm-up, the pruner would stop every trial whose high rate has not annealed yet.
    pruner = optuna.pruners.MedianPruner(n_warmup_steps=setup.steps // 5)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    for _ in range(options.trials(TRIALS)):
        with clock.running():
            trial = study.ask()
            model, prune = _model(setup, options, seed, suggest(trial, SPACE)), Prune(trial)
            cost = fit_plain(model, data, callbacks=[prune])
            study.tell(trial, **{"state": optuna.trial.TrialState.PRUNED} if prune.pruned else {"values": cost})
        if cost < lowest:
            lowest, settings = cost, trial.params
            progress.append((clock.cpu_seconds, held_out_error(model, data)))
    again = _refit(setup, options, seed, settings)
    return {OPTUNA: clock.outcome(progress[-1][1], progress), "plain fit, Optuna's best setting": again}


def swarm(setup: Setup, options: Options, seed: int) -> Rows:
    fitted, outcome = _search(setup, options, seed)
    rows, name = {SWARM: outcome}, "plain fit, the swarm's schedule"
    for row, size in ((name, BATCH_SIZE), (f"{name}, {PARTICLES} times the batch", PARTICLES * BATCH_SIZE)):
        replay = lp.ScheduleReplay(fitted.best_schedule)
        rows[row] = _refit(setup, options, seed, fitted.best_hyperparameters, [replay], size)
    return rows


def with_rule(setup: Setup, options: Options, seed: int, rule: lp.SwarmRule | None) -> Outcome:
    return _search(setup, options, seed, rule=rule)[1]


def curve(summary: Summary) -> list[tuple[float, float]]:
    """The mean error over the seeds, had each study been stopped after so many seconds."""
    runs = [each.progress for each in summary.outcomes]
    first = max(run[0][0] for run in runs)
    moments = sorted({at for run in runs for at, _ in run if at >= first} | {max(first, summary.cpu_seconds)})
    return [(now, statistics.fmean([error for at, error in run if at <= now][-1] for run in runs)) for now in moments]


def overview(results: Mapping[str, Results]) -> str:
    lines = []
    for name, each in _studies(results).items():
        ours, points = each[SWARM], curve(each[OPTUNA])
        reached = next((at for at, error in points if error <= ours.mean), None)
        factor = f"{'over ' * (reached is None)}{(reached or each[OPTUNA].cpu_seconds) / ours.cpu_seconds:.1f}"
        lines.append([name, factor])
    header = ["data", "in multiples of the swarm's CPU time"]
    return f"### When Optuna reaches the swarm's error\n\n{table(header, lines)}\n" if lines else ""


def plot(results: Mapping[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (studies := _studies(results)):
        return
    figure = Figure(figsize=(3 * len(studies), 3.2), layout="constrained")
    for axes, (name, each) in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        axes.step(*zip(*curve(each[OPTUNA]), strict=True), where="post", color="C0", label="Optuna: TPE, median pruner")
        for row, style in ((SWARM, "oC1"), (NO_RULE, "sC7")):
            if row in each:
                axes.errorbar(each[row].cpu_seconds, each[row].mean, each[row].spread, fmt=style, label=row)
        axes.axhline(each[SWARM].mean, color="C1", linestyle=":", linewidth=1)
        axes.set(title=name, xlabel="seconds on one core", ylabel=FLAT[name].measure, xlim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def _studies(results: Mapping[str, Results]) -> dict[str, Results]:
    return {name.removeprefix("study-"): each for name, each in results.items() if {OPTUNA, SWARM} <= each.keys()}


def _model(setup: Setup, options: Options, seed: int, settings: Mapping[str, Any]) -> Tunable:
    net = setup.net()
    seed_everything(seed, verbose=False)
    return Tunable(net[0].in_features, net[-1].out_features, options.steps(setup.steps), **settings)


def _search(setup: Setup, options: Options, seed: int, **arguments: Any) -> tuple[lp.SwarmModule, Outcome]:
    data, clock = setup.load(options), Clock()
    with clock.running():
        fitted = fit_swarm(_model(setup, options, seed, {}), data, PARTICLES, search=SPACE, **arguments)
    return fitted, clock.outcome(held_out_error(fitted.best_module(), data))


def _refit(
    setup: Setup,
    options: Options,
    seed: int,
    settings: Mapping[str, Any],
    callbacks: Sequence[Callback] = (),
    batch_size: int = BATCH_SIZE,
) -> Outcome:
    data, clock = setup.load(options), Clock()
    with clock.running():
        model = _model(setup, options, seed + OTHER_START, settings)
        fit_plain(model, data, batch_size, callbacks)
    return clock.outcome(held_out_error(model, data))


def _task(name: str, setup: Setup) -> Task:
    methods = {
        OPTUNA: partial(optuna_study, setup),
        NO_RULE: partial(with_rule, setup, rule=None),
        PSO: partial(with_rule, setup, rule=lp.PSO()),
        SWARM: partial(swarm, setup),
    }
    setting = f"{name}, searching {', '.join(SPACE)}; {setup.steps} steps; {PARTICLES} particles or {TRIALS} trials."
    return Task(f"study-{name}", setting, setup.measure, methods, needs_fashion=name == "fashion")


TASKS = [_task(name, replace(FLAT[name], steps=STEPS)) for name in ("letter", "diamonds", "phoneme", "satimage")]
