"""All the islands of a fit, and whether their results are up to date."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from lightning_particles.fit import exchange, fold_means, scoring, training_record
from lightning_particles.fit.island import Island
from lightning_particles.fit.result import Bests, IslandResult, fittest
from lightning_particles.fit.scores import Scoring
from lightning_particles.population.candidate import Candidate
from lightning_particles.runtime.lightning import Trainer, rank_zero_warn
from lightning_particles.steps.group import Group
from lightning_particles.steps.trial import tolerance


class Islands(list[Island]):
    """In the order of their particles. Unless it only reads, a method is collective.

    Attributes:
        watched: Whether somebody may ask for the bests at any time, so that every rank needs their weights.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.watched = False
        self._version = 0  # counts the changes to the particles
        self._accepted: int | None = None  # the version of the latest scoring
        self._on_schedule = False
        self._starts: dict[str, tuple[str, float]] = {}  # the label and cost of each island's first best
        self._drifting: set[str] = set()
        self._has_revived = False
        self._holds_candidates = True

    def by_species(self) -> list[list[Island]]:
        return [list(islands) for _, islands in groupby(self, lambda island: island.result.species)]

    @property
    def leading(self) -> Island:
        alive = [each for each in self if each.result.bests.leader]
        return min(alive, key=lambda each: fittest(each.result.bests.leader).cost)

    @property
    def are_scored(self) -> bool:
        """Whether the leaders come from the particles as they are now."""
        return self._accepted == self._version

    @property
    def are_scored_on_schedule(self) -> bool:
        return self.are_scored and self._on_schedule

    def note_change(self) -> None:
        self._version += 1

    def drop_candidates(self) -> bool:
        """Before a gradient step, which needs the memory: keep no weights of the latest scoring but the best's.

        Return whether there has been a scoring since the last call.
        """
        if not self._holds_candidates:
            return False
        self._holds_candidates = False
        self.note_change()
        for island in self:
            island.drop_candidates()
            result = island.result
            is_published = result.published is result.bests
            result.bests = result.bests.without_stale_leader()
            result.published = result.bests if is_published else result.published.without_stale_leader()
        return True

    def note_scored(self) -> None:
        """A checkpoint was saved right after a swarm step, and its results are in place."""
        self._accepted, self._on_schedule = self._version, True

    def score(self) -> Scoring:
        """This changes no particle, rule or best."""
        training_record.share_rates(self)
        self._holds_candidates = True
        return Scoring(self._version, {island.name: scores for island, scores in scoring.score(self).items()})

    def accept(self, scored: Scoring, scheduled: bool) -> None:
        """Only a scheduled scoring may steer the fit. Others are for a validation, or for the end."""
        for island in self:
            island.accept(scored.islands[island.name], scheduled)
        self._accepted, self._on_schedule = scored.version, scheduled
        self.publish(with_traffic=self.watched)
        if scheduled:
            for group, islands in groupby(self, lambda island: island.group):
                group.follow(min(islands, key=lambda each: float(each.cost(each.fitness).min())).leading_row)
        if self._can_revive(scored):
            self._has_revived = True
            for island in self:
                island.restart_dead()
                island.group.apply_bounds_and_values()
            self.accept(self.score(), scheduled)
            self._has_revived = True
            return
        self._has_revived = False
        self._check_survivors(scored)

    def score_anew(self) -> None:
        """Earlier scores no longer compare, since the batches or the fitness are others, and the rules begin."""
        scored = {}
        for island in self:
            island.restart_rule(same_values=True)
            earlier = island.result.bests.winner
            scored[island] = [island.candidates.from_earlier_fit(earlier)] if earlier and island.is_here else []
        for island, own in fold_means.mean_candidates(scored).items():
            if island.is_here:
                island.result.bests = Bests(*own)
        self.accept(self.score(), scheduled=True)
        winners = {each.name: each.result.bests.winner for each in self}
        self._starts = {name: (winner.label, winner.cost) for name, winner in winners.items() if winner}

    def refresh(self, scheduled: bool) -> None:
        """Bring the results up to date."""
        if not self.are_scored:
            self.accept(self.score(), scheduled)
        self._recheck({island: island.result for island in self}, scheduled)
        self.publish()

    def refreshed_results(self) -> dict[str, IslandResult]:
        """Copies of the results that are up to date, by name. Saving a checkpoint thus changes nothing."""
        scored = None if self.are_scored else self.score()
        results = {island.name: copy.copy(island.result) for island in self}
        if scored:
            if not self._can_revive(scored):
                self._check_survivors(scored)
            for island in self:
                island.write_result(scored.islands[island.name], False, results[island.name])
        self._recheck({island: results[island.name] for island in self}, scheduled=False)
        for island in self:
            exchange.publish(island, results[island.name])
        return results

    def publish(self, with_traffic: bool = True) -> None:
        """Let users have the bests. Without traffic, those of islands within one rank wait."""
        for island in self:
            if with_traffic or island.owner_rank is None:
                exchange.publish(island, island.result)

    def take_events(self, groups: Sequence[Group], resumed: bool) -> None:
        """A best that no particle reached by training may break what the model turns out to maintain."""
        admitting = [island for island in self if island.admits_proposals]
        for group in groups:
            group.agree_on_events()
        for island in admitting:
            best = island.result.bests.best
            if island.admits_proposals or best is None or best.label == f"particle {island.shard.first_index}":
                continue
            is_scattered_start = best.step == 0 if resumed else self._is_start(island, best)
            if is_scattered_start or not best.label.startswith("particle"):
                island.result.bests = replace(island.result.bests, best=None)
                self.accept(self.score(), scheduled=True)
                self.note_change()

    def warn_if_worse(self) -> None:
        for islands in self.by_species():
            island = min(islands, key=lambda each: getattr(each.result.winner, "cost", math.inf))
            last, first, sign = island.result.bests.leader, island.result.winner, island.sign
            if last and first and self._is_start(island, first) and last.cost - first.cost > 0.05 * abs(first.cost):
                rank_zero_warn(
                    f"The best of {island.result.species!r} is still its start: training took "
                    f"{island.scorer.fitness.describe()} from {sign * first.cost:.4g} to {sign * last.cost:.4g}. "
                    "If that is progress, pass the other mode=; otherwise lower the learning rate."
                )

    def _recheck(self, results: Mapping[Island, IslandResult], scheduled: bool) -> None:
        """An older best may owe its lead to a fitness that has changed since, as an annealed loss does."""
        scored: dict[Island, list[Candidate]] = {island: [] for island in self}
        changed = {}
        for island, result in results.items():
            if result.bests.best and result.bests.leader:
                result.bests = replace(result.bests, best=result.bests.best.completed_from(result.bests.leader))
            if scheduled:
                result.bests = replace(result.bests, best=fittest(result.bests.best, result.bests.leader))
            best, leader = island.candidates.kept(result.bests.best), result.bests.leader
            if best and leader and best.cost < leader.cost and island.is_here and not island.scorer.reads_optimizer:
                again, changed[island] = island.candidates.scored_as_now(best, leader)
                scored[island].append(again)
        for island, own in fold_means.mean_candidates(scored).items():
            if own:
                result = results[island]
                result.bests = self._rechecked(island, result.bests, own[0], changed[island], scheduled)

    def _rechecked(self, island: Island, bests: Bests, again: Candidate, changed: list[str], scheduled: bool) -> Bests:
        best, leader = fittest(bests.best), bests.leader
        relative = 10 * tolerance(str(self._trainer.precision), island.world.device)
        if math.isclose(again.cost, best.cost, rel_tol=relative / 1000 if best.unsaved else relative, abs_tol=1e-6):
            return bests
        if best.unsaved:
            rank_zero_warn(
                f"The best of {island.name!r} is from before the checkpoint, which could not hold its "
                f"self.{best.unsaved[0]}, so it has been scored again as it is now. To keep that attribute, save and "
                "restore it in the model's checkpoint hooks."
            )
        elif island.name not in self._drifting and not island.result.fold:
            self._drifting.add(island.name)
            cause = ", ".join(f"self.{path}" for path in changed) or "the epoch or step"
            rank_zero_warn(
                f"The fitness of {island.name!r}, {island.scorer.fitness.describe()}, changes during the fit, perhaps "
                f"with {cause}. The best so far is scored again before each validation and at the end, so best_fitness "
                "can get worse. To compare all models of the fit, pass a fitness that does not change."
            )
        winner = fittest(leader, again)
        return replace(bests, best=winner) if scheduled else replace(bests, override=winner)

    def _is_start(self, island: Island, candidate: Candidate) -> bool:
        return self._starts.get(island.name) == (candidate.label, candidate.cost)

    def _can_revive(self, scored: Scoring) -> bool:
        """One bad batch kills a whole team, and there may be no other. Twice in a row, it is no accident."""
        if self._has_revived or any(scores.leader for scores in scored.islands.values()):
            return False
        return all(island.shard.is_pooled and island.result.bests.best for island in self)

    def _check_survivors(self, scored: Scoring) -> None:
        if any(scores.leader for scores in scored.islands.values()):
            return
        remedy, step = "check the model's start and the fitness", self._trainer.global_step
        if any(island.result.bests.best for island in self):
            remedy = "lower the learning rate or clip gradients. best_module() still gives the best so far"
        raise RuntimeError(
            f"All particles have a loss, weights or fitness that is not finite at step {step}; {remedy}."
        )
