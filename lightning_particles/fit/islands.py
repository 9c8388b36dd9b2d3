"""All the islands of a fit: their scorings, and the order of the collectives in those."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from lightning_particles.fit import exchange
from lightning_particles.fit.island import Island, own_scores
from lightning_particles.fit.result import fittest
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.world import World
from lightning_particles.runtime.lightning import Trainer, rank_zero_warn
from lightning_particles.steps.group import Group


class Islands(list[Island]):
    """In the order of their particles. Unless it only reads, a method is collective.

    Attributes:
        fresh: Whether the leaders come from the particles as they are now.
        on_schedule: Whether that scoring was one that may steer the rule.
        watched: Whether somebody may ask for the bests at any time, so that every rank needs them whole.
    """

    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer, self._world = trainer, world
        self.fresh = self.on_schedule = self.watched = False
        self._first_results: dict[str, Candidate | None] = {}

    def by_species(self) -> list[list[Island]]:
        return [list(islands) for _, islands in groupby(self, lambda island: island.record.species)]

    def by_group(self) -> dict[Group, list[Island]]:
        return {group: list(islands) for group, islands in groupby(self, lambda island: island.group)}

    @property
    def leading(self) -> Island:
        return min((each for each in self if each.champion.leader), key=lambda each: fittest(each.champion.leader).cost)

    def score(self, scheduled: bool) -> None:
        """Score every particle, and agree on each island's leader."""
        groups, scores = self.by_group(), {}
        for group, islands in groups.items():
            own = own_scores(group, scorer := islands[0].scorer)
            scores[group] = own, {group.particles.indices[row]: error for row, error in scorer.errors.items()}
        for group in groups:
            group.particles.check_storage()
            group.agree_on_backend()
        for island in self:
            island.gather(*scores[island.group], scheduled)
        proposals = {island: island.propose(peers) for peers in self.by_species() for island in peers}
        # The proposals of islands that share a group and a world are scored as one stack.
        for _, alike in groupby(self, lambda island: (island.group, island.owner_rank)):
            members = list(alike)
            scored = iter(members[0].scored([each for island in members for each in proposals[island]]))
            for island in members:
                island.agree([next(scored) for _ in proposals[island]], scheduled)
        self.publish(whole=self.watched)
        for group, islands in groups.items() if scheduled else ():
            group.leader = min(islands, key=lambda each: float(each.cost(each.fitness).min())).leading_row
        self.fresh, self.on_schedule = True, scheduled
        if all(island.view is None for island in self):
            raise RuntimeError(self._obituary())

    def score_anew(self) -> None:
        """Earlier scores no longer compare, and the rule begins."""
        for island in self:
            island.forget()
            island.rescore()
        self.score(scheduled=True)
        self._first_results = {each.name: (best := each.champion.result) and best.without_weights() for each in self}

    def refresh(self, scheduled: bool) -> None:
        """Bring the leaders and the bests up to date."""
        if not self.fresh:
            self.score(scheduled)
        for island in self:
            if scheduled:
                island.champion.best = fittest(island.champion.best, island.champion.leader)
            island.recheck(scheduled)
        self.publish()

    @contextmanager
    def refreshed(self) -> Iterator[None]:
        """Bring them up to date for the block alone, so that saving a checkpoint changes nothing."""
        owners = [self, *(part for each in self for part in (each, each.champion, each.record, each.record.champion))]
        earlier = [dict(vars(each)) for each in owners]
        self.refresh(scheduled=False)
        try:
            yield
        finally:
            for each, fields in zip(owners, earlier, strict=True):
                vars(each).update(fields)

    def publish(self, whole: bool = True) -> None:
        """Every rank learns every island's best and, if `whole`, gets its weights."""
        exchange.tell_scores(self, self._world)
        if whole:
            exchange.tell_weights(self, self._world)

    def take_events(self, groups: Sequence[Group], resumed: bool) -> None:
        """A best that no particle reached by training may break what the model turns out to maintain."""
        admitting = [island for island in self if island.admits_proposals]
        for group in groups:
            group.agree_on_events()
        for island in (each for each in admitting if not each.admits_proposals):
            best, unmoved = island.champion.best, f"particle {island.shard.first_index}"
            begun = not resumed and self._is_first(island, best)
            if best and best.label != unmoved and (begun or not best.label.startswith("particle")):
                island.champion.best = None
                self.score(scheduled=True)
                self.fresh = False

    def warn_if_worse(self) -> None:
        for islands in self.by_species():
            island = min(islands, key=lambda each: getattr(each.champion.result, "cost", math.inf))
            last, first, sign = island.champion.leader, island.champion.result, island.sign
            if last and first and self._is_first(island, first) and last.cost - first.cost > 0.05 * abs(first.cost):
                rank_zero_warn(
                    f"The best of {island.record.species!r} is still its start: training took "
                    f"{island.scorer.fitness.describe()} from {sign * first.cost:.4g} to {sign * last.cost:.4g}. "
                    "If that is progress, pass the other mode=; otherwise lower the learning rate."
                )

    def _is_first(self, island: Island, candidate: Candidate | None) -> bool:
        first = self._first_results.get(island.name)
        return bool(first and candidate and (first.label, first.cost) == (candidate.label, candidate.cost))

    def _obituary(self) -> str:
        remedy, step = "check the model's start and the fitness", self._trainer.global_step
        if any(island.champion.best for island in self):
            remedy = "lower the learning rate or clip gradients. best_module() still gives the best so far"
        return f"All particles have a loss, weights or fitness that is not finite at step {step}; {remedy}."
