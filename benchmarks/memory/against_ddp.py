"""One GPT on each rank: `particle_ddp` beside Lightning's `ddp`. Each figure is that of the worse rank."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.memory.gpt import GPT, texts
from benchmarks.memory.meters import Meter, announced, count_only_live_tensors
from benchmarks.speed.processes import TIMEOUT, on_ranks
from benchmarks.speed.timing import make_trainer
from lightning_particles import PSO, LogUniform, ParticleDDPStrategy, SwarmModule

# The swarm's arguments, given the number of ranks. Each rank has one particle.
CONTENDERS: dict[str, Callable[[int], dict[str, Any]] | None] = {
    "ddp": None,
    "swarm": lambda ranks: {},
    "search": lambda ranks: {"search": {"lr": LogUniform(1e-4, 1e-3)}},
    "team": lambda ranks: {"team_size": ranks},
    "PSO()": lambda ranks: {"rule": PSO()},
}
Figures = dict[str, float]


def _fit(name: str, model: GPT, ranks: int, options: Namespace, resume: str | None = None, **own: Any) -> None:
    trained: L.LightningModule = model
    strategy = DDPStrategy(timeout=TIMEOUT)
    if arguments := CONTENDERS[name]:
        trained = SwarmModule(model, ranks, every_n_steps=options.interval, seed=0, **arguments(ranks))
        strategy = ParticleDDPStrategy(timeout=TIMEOUT, save_distributed_checkpoint=options.distributed)
    trainer = make_trainer("cpu", devices=ranks, strategy=strategy, enable_checkpointing=True, **own)
    trainer.fit(trained, texts(2000, shuffle=True), texts(options.fitness_batches, shuffle=False), ckpt_path=resume)


def _on_rank(name: str, ranks: int, options: Namespace, folder: str, resumes: bool) -> Figures:
    """Two intervals, of which the second is timed, and a checkpoint two steps later; or the resume from that."""
    interval, path = options.interval, Path(folder, "big.ckpt")
    saved_at = 2 * interval + 2
    # A tiny model first, so that the code is loaded before anything is measured.
    _fit(name, GPT(8, 1), ranks, options, max_steps=1, callbacks=[ModelCheckpoint(folder, every_n_train_steps=1)])
    if options.live:
        count_only_live_tensors()
    meter, saver = Meter(), ModelCheckpoint(folder, path.stem, every_n_train_steps=saved_at)
    L.seed_everything(0, verbose=False)
    model = GPT(options.width)
    one, steps = sum(each.nbytes for each in model.parameters()), saved_at + (3 if resumes else 1)
    with announced() as sizes:
        _fit(name, model, ranks, options, str(path) if resumes else None, max_steps=steps, callbacks=[meter, saver])
    meter.end("after", steps)
    found = meter.stretches
    if options.verbose:
        print(name, {f"{kind} {step}": round(each.peak / one, 1) for (kind, step), each in found.items()}, flush=True)
    whole = {"peak over the whole run, copies": max(each.peak for each in found.values()) / one}
    if resumes:
        return whole | {"peak in a resume, copies": max(whole.values())}
    timed = [each for (_, step), each in found.items() if interval < step <= 2 * interval]
    saving, written = found["after", saved_at], [path] if path.is_file() else path.glob("**/*.*")
    return whole | {
        "peak in training, copies": max(each.peak for (_, step), each in found.items() if step < saved_at) / one,
        "peak at a checkpoint, copies": saving.peak / one,
        "announced, copies": sizes[0] / one if sizes else 0.0,
        "a step with its share of the rest, CPU ms": 1000 * sum(each.seconds for each in timed) / interval,
        "until the first step ends, CPU s": found["after", 0].seconds + found["step", 1].seconds,
        "a checkpoint, CPU s": saving.seconds,
        "traffic at a checkpoint, copies": saving.sent / one,
        "size of a checkpoint, copies": sum(each.stat().st_size for each in written) / one,
    }


def measure(name: str, ranks: int, options: Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        job = partial(_on_rank, name, ranks, options, folder)
        runs = on_ranks(ranks, partial(job, False)) + on_ranks(ranks, partial(job, True))
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: max(run.get(key, 0.0) for run in runs) for key in keys}


def show(columns: dict[str, Figures]) -> None:
    """In brackets is the ratio to the first column."""
    first = next(iter(columns.values()))
    print(f"{'':42}" + "".join(f"{name:>17}" for name in columns))
    for key, base in first.items():
        ratios = [
            f" ({each[key] / base:.2f})" if base > 0.01 and each is not first else "" for each in columns.values()
        ]
        cells = (f"{each[key]:.1f}{ratio}" for each, ratio in zip(columns.values(), ratios, strict=True))
        print(f"{key:42}" + "".join(f"{cell:>17}" for cell in cells), flush=True)
