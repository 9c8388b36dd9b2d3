"""What an island has found. It outlives a fit, and goes into checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torch import Tensor

from lightning_particles.population.candidate import Candidate
from lightning_particles.population.teams import even_sizes
from lightning_particles.replica import attributes, items
from lightning_particles.runtime.trees import on_cpu

# The fields of `Bests`, and their keys in a checkpoint.
_KEYS = {"best": "best", "leader": "leader", "override": "verdict"}
# The fields of `IslandResult` that a checkpoint of format 1 or 2 lacks.
_SINCE_FORMAT_3 = ("fold", "history", "parents", "earlier_steps", "training", "rates")

Record = dict[str, Any]
# Steps, each with the settings that changed before it, by the place of their parameter group and their name.
Rates = tuple[tuple[int, dict[tuple[int, str], Any]], ...]


def fittest(*candidates: Candidate | None) -> Any:
    """The first with the lowest cost, or None if there is none."""
    return min(filter(None, candidates), key=lambda candidate: candidate.cost, default=None)


@dataclass(frozen=True)
class Bests:
    """The candidates that outlive a scoring.

    Attributes:
        best: The best of the scheduled scorings.
        leader: The best of the latest scoring. That may be one off the schedule, at the end or for a checkpoint, which
            must not steer a resumed run; so it is kept apart from `best`.
        override: The winner, where that is not the fitter of those two. A resumed run drops it.
    """

    best: Candidate | None = None
    leader: Candidate | None = None
    override: Candidate | None = None

    @property
    def winner(self) -> Candidate | None:
        return self.override or fittest(self.best, self.leader)

    def without_stale_leader(self) -> "Bests":
        """Once the particles have moved on, a leader that did not beat the best needs no weights."""
        best, leader = self.best, self.leader
        if best is None or leader is None or leader is best or leader.cost < best.cost or not leader.tensors:
            return self
        return replace(self, leader=replace(leader, tensors={}))

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Frozen weights are not in it; they are in the swarm's state dict around it."""
        as_plain_data = cache(_as_plain_data)  # a candidate that stands in two places is stored once
        return {key: as_plain_data(getattr(self, name)) for name, key in _KEYS.items()}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any], copy: bool = True) -> "Bests":
        entries = {name: saved[key] for name, key in _KEYS.items() if saved.get(key)}
        distinct = {id(each): each for each in entries.values()}
        candidates = {key: Candidate(**on_cpu(each, copy)) for key, each in distinct.items()}
        return cls(**{name: candidates[id(each)] for name, each in entries.items()})


@dataclass(eq=False)
class IslandResult:
    """One island, on every rank.

    Attributes:
        number: Counts the islands of the species.
        group: The name of its group, and of that one's main model.
        count: Its particles. An island whose architecture was pruned has none.
        teams: How many teams they form, of sizes as even as can be. None is one for each particle.
        bests: For an island that lies within another rank, these come without weights.
        published: The latest `bests` whose weights every rank has. Users get their models from these.
        scores: The latest scoring: the `first` index, and each particle's `fitness` and searched `values`.
            Since format 3 also its `step`, the first members of the `teams`, the `parents`, and what was `logged`.
        ranking: Each particle's fitness at the latest scoring on the schedule. Only that may steer a fit.
        compared_cost: The best cost when the architectures were last compared, after `compared_at` swarm steps.
        fold: Which one it is, in a cross-validation. Only the first has a history, and rows in the table of results.
        history: Earlier scorings. See `fit/history.py`.
        parents: For each particle, the one in the last of those whose weights it has.
        earlier_steps: The optimizer steps of earlier fits that the Trainer does not count.
        training: The Trainer's settings and, in `rates`, the optimizer's. See `fit/training_record.py`.
    """

    name: str
    species: str
    number: int
    group: str
    count: int
    bests: Bests = Bests()
    scores: dict[str, Any] = field(default_factory=dict)
    ranking: Tensor | None = None
    compared_cost: float | None = None
    compared_at: int = 0
    teams: int | None = None
    fold: int | None = None
    history: tuple[Record, ...] = ()
    parents: list[int] | None = None
    earlier_steps: int = 0
    training: dict[str, Any] = field(default_factory=dict)
    rates: Rates = ()
    published: Bests = field(init=False)

    def __post_init__(self) -> None:
        self.published = self.bests

    @property
    def winner(self) -> Candidate | None:
        return self.published.winner

    @property
    def team_sizes(self) -> list[int]:
        return even_sizes(self.count, self.teams or self.count) if self.count else []

    def pruned(self) -> "IslandResult":
        """What the table of results needs of it."""
        winner = self.winner
        return replace(self, count=0, bests=Bests(winner.without_weights() if winner else None))

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "species": self.species,
            "number": self.number,
            "face": self.group,
            "count": self.count,
            "champion": self.published.state_dict(),
            "scores": self.scores,
            "ranking": self.ranking,
            "mark": self.compared_cost,
            "judged": self.compared_at,
            "teams": self.teams,
            **{name: getattr(self, name) for name in _SINCE_FORMAT_3},
        }

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any], copy: bool = True) -> "IslandResult":
        # A single small tensor of a mapped file would keep all its pages in memory.
        saved = {key: each if key == "champion" else on_cpu(each, copy) for key, each in saved.items()}
        return cls(
            name=saved["name"],
            species=saved["species"],
            number=saved["number"],
            group=saved["face"],
            count=saved["count"],
            bests=Bests.from_state_dict(saved["champion"], copy),
            scores=saved.get("scores", {}),
            ranking=saved.get("ranking"),
            compared_cost=saved.get("mark"),
            compared_at=saved.get("judged", 0),
            teams=saved.get("teams"),
            **{name: saved[name] for name in _SINCE_FORMAT_3 if name in saved},
        )


def _as_plain_data(candidate: Candidate | None) -> dict[str, Any] | None:
    if candidate is None:
        return None
    plain = attributes.only_plain(candidate.attributes)
    # The leader's container would bring its searched items along.
    containers = {items.split(path)[0] for path in plain}
    unsaved = sorted({*candidate.unsaved, *candidate.attributes} - plain.keys() - containers)
    return on_cpu(vars(candidate) | {"attributes": plain, "unsaved": unsaved})
