"""Swarm steps alone on two processes, beside EvoX's PSO. Run as a module, this is the script of those two ranks."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import astuple
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.quality.landscapes import Landscape, Point, ackley
from benchmarks.quality.task import Clock, Options, Outcome, Task
from benchmarks.quality.training import prepare_process, quiet_trainer
from lightning_particles import PSO, ParticleDDPStrategy, SwarmModule

LANDSCAPE = Landscape(ackley, 2, 32.0)
PARTICLES, STEPS, SEEDS = 100, 50, 7
INERTIA, COGNITIVE, SOCIAL = 0.6, 2.5, 0.8
OURS, PEER = "swarm, two ranks", "EvoX, one process"


def evox_pso(options: Options, seed: int) -> Outcome:
    from evox import algorithms, core, workflows

    optimum = LANDSCAPE.optimum(seed)

    class Shifted(core.Problem):
        def evaluate(self, pop: Tensor) -> Tensor:
            return ackley(pop - optimum)

    # Another stream than the optimum's, or the first particle would lie in line with it.
    torch.manual_seed(seed + 2**20)
    clock, wall = Clock(), torch.full((LANDSCAPE.dimensions,), LANDSCAPE.limit)
    monitor = workflows.EvalMonitor()
    algorithm = algorithms.PSO(PARTICLES, -wall, wall, w=INERTIA, phi_p=COGNITIVE, phi_g=SOCIAL)
    workflow = workflows.StdWorkflow(algorithm, Shifted(), monitor)
    with clock.running():
        workflow.init_step()
        for _ in range(options.steps(STEPS)):
            workflow.step()
    return clock.outcome(float((monitor.get_best_solution() - optimum).abs().max()))


def swarm_on_two_ranks(options: Options, seed: int) -> Outcome:
    return _launch(options)[seed]


@cache
def _launch(options: Options) -> dict[int, Outcome]:
    """One launch serves all seeds, since starting the ranks takes longer than a fit."""
    seeds = options.seed_range(SEEDS)
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.json")
        command = [sys.executable, "-m", __name__, str(path), *map(str, (options.steps(STEPS), *seeds))]
        root, limit = Path(__file__).parents[2], 120 + 20 * len(seeds)
        done = subprocess.run(
            command, cwd=root, env=os.environ | loopback, timeout=limit, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"The two ranks failed:\n{done.stderr}")
        return {seed: Outcome(*each) for seed, each in zip(seeds, json.loads(path.read_text()), strict=True)}


def _run_rank(path: Path, steps: int, seeds: list[int]) -> None:
    prepare_process()
    outcomes = []
    for seed in seeds:
        clock, optimum = Clock(), LANDSCAPE.optimum(seed)
        rule, arguments = PSO.classic(INERTIA, COGNITIVE, SOCIAL), LANDSCAPE.swarm_arguments(seed)
        swarm = SwarmModule(Point(LANDSCAPE, optimum), PARTICLES, rule=rule, gradient=False, **arguments)
        trainer = quiet_trainer(steps, devices=2, strategy=ParticleDDPStrategy(timeout=timedelta(seconds=60)))
        with clock.running():
            trainer.fit(swarm)
        assert len(swarm.local_particles) == PARTICLES // 2, "the particles are not split over two ranks"
        error = (swarm.best_module().x.detach() - optimum).abs().max()
        outcomes.append(astuple(clock.outcome(float(error))))
    if trainer.is_global_zero:
        path.write_text(json.dumps(outcomes))


TASKS = [
    Task(
        "two-ranks",
        f"Shifted 2-D Ackley in ±{LANDSCAPE.limit:g}, `PSO.classic({INERTIA}, {COGNITIVE}, {SOCIAL})`, "
        f"{PARTICLES} particles, {STEPS} steps, no gradient.",
        "largest coordinate error",
        {PEER: evox_pso, OURS: swarm_on_two_ranks},
        seeds=SEEDS,
        by_median=True,
        alone=True,
    )
]

if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]), [int(seed) for seed in sys.argv[3:]])
