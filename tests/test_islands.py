"""An island is any range of a group's particles."""

import torch

from lightning_particles import PullToBest, SwarmModule
from lightning_particles.fit.champion import Champion
from lightning_particles.fit.island import Island
from lightning_particles.fit.report import SwarmObserver
from lightning_particles.population.shard import spread
from tests.support.basics import Bowl, distance, trainer


def test_an_island_scores_restarts_and_moves_its_own_range_alone():
    class Part(SwarmObserver):
        def on_swarm_start(self, trainer, species):
            fit = trainer.lightning_module._fit
            stack, self.champion = fit.steppers[0].group.storage.stacked["x"], Champion()
            island = Island(fit.steppers[0], spread(3, 0, 1, 2), fit.islands[0].scorer, self.champion, fit.settings)
            island.agree(island.score(), scheduled=True)
            island.move()
            self.after = stack[:, 0].tolist()

    starts, part = [1.5, 0.0, 4.5, torch.nan, 2.5, 8.0], Part()
    options = {"fitness": distance, "gradient": False, "init": lambda module, index: module.x.fill_(starts[index])}
    trainer(max_steps=1, callbacks=[part]).fit(SwarmModule(Bowl(1), 6, rule=PullToBest(0.5), **options))
    assert (part.champion.best.label, part.champion.best.cost) == ("particle 4", 1.0)
    assert part.after == [1.5, 0.0, 3.5, 2.5, 2.5, 8.0]
