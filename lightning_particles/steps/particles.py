"""The particles of one architecture on one rank."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_particles.particles.species import holders, share_table
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.storage import Storage, checksums
from lightning_particles.population.teams import Team
from lightning_particles.replica import attributes, callbacks
from lightning_particles.replica.loss_scale import scale_teams
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.shared_numbers import describe
from lightning_particles.replica.shared_objects import Edits
from lightning_particles.replica.state import State
from lightning_particles.replica.trainer_proxy import TrainerProxy, without_proxy
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.lightning import overrides, takes_batch_idx
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.history import History
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.edits import WeightEdits
from lightning_particles.vmap.reasons import NotVectorizable, is_out_of_memory


@dataclass
class Events:
    """What happened in the isolated calls of one rank's particles, and the other ranks must learn.

    Attributes:
        errors: What particles raised, by global index.
        edits: What particle 0 did to the shared objects.
        shared: What the group's first particle made of parameters that all share.
        edited_by_model: The parameters that it edits outside the optimizer.
        has_numbers: Whether some particle has set a number outside itself.
    """

    errors: dict[int, Exception] = field(default_factory=dict)
    edits: Edits = field(default_factory=dict)
    shared: dict[str, Tensor] = field(default_factory=dict)
    edited_by_model: set[str] = field(default_factory=set)
    has_numbers: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def take(self) -> "Events":
        """Return them, and start again with none."""
        taken = copy.copy(self)
        vars(self).update(vars(Events()))
        return taken


class Particles:
    """Their storage, modules, Trainer proxies, optimizers and health.

    Args:
        indices: The particles' global indices, which key their random numbers.
        teams: Those that they belong to. A lone particle is a team of one.
        is_pooled: Whether any team of the group, on whichever rank, has more members than that.
        first_index: That of the first particle of the group, on whichever rank it is.
        trial_of: The module to copy in place of the main model, for throw-away particles that must leave no trace.

    Attributes:
        modules: One for each particle, as for `proxies` and `optimizations`. All else has a row for each team.
        nan_if_dead: Turns NaN for a team in which a loss was not finite.
        loss_scales: Empty unless the precision is 16-mixed.
        may_pool: Whether teams may form later in the fit.
        reduction: How teams take the mean of their gradients. See `steps/pooling.py`.
        shared_gradients: For each parameter that the species shares, the teams' gradients of the last update.
        kept: What each kind of backend keeps from one of its instances to the next.
        differing: The attributes in which they differ although they run together. A call that uses one is refused.
        tried_calls: The functions of torch that have run in a trial step.
    """

    def __init__(
        self,
        main: MainModel,
        roles: Mapping[str, Role],
        indices: range,
        teams: Sequence[Team],
        is_pooled: bool,
        seed: int,
        first_index: int = 0,
        trial_of: Any = None,
    ) -> None:
        self.main, self.indices, self.seed = main, indices, seed
        self.teams, self.is_pooled = list(teams), is_pooled
        self.team_of = [place for place, team in enumerate(teams) for _ in team.rows]
        self.may_pool = is_pooled
        self.reduction: Literal["exact", "float", "buckets"] = "float"
        self.trainer = trainer = main.module.trainer.real
        self.device = trainer.strategy.root_device
        self.is_trial = trial = trial_of is not None
        self._first_index = first_index
        self._of_the_best = main.shown_changes  # a particle that is written may never have made them
        prototype = trial_of if trial else main.module
        with without_proxy(prototype):
            self.storage = Storage(prototype, roles, [len(team.rows) for team in teams])
        self.modules: list[Any] = list(self.storage.modules)
        optimize = Optimization.of if main.optimization.optimizers else None
        self.proxies = [
            TrainerProxy(trainer, module, index == 0 and not trial, optimize, trial)
            for index, module in zip(indices, self.modules, strict=True)
        ]
        for proxy in self.proxies:
            proxy.species = main.name.partition("#")[0]
        self.optimizations = [proxy.optimization for proxy in self.proxies]
        self.loss_scales = [] if trial else scale_teams(self.proxies, teams)
        if not trial:
            # Without a Particle in it, there is only the structure to check, which all copies have alike.
            holds_particles = bool(list(holders(main.module)))
            for module in self.modules if holds_particles else self.modules[:1]:
                share_table(module, main.table)
        self.searched = SearchedValues()
        self.events = Events()
        self.history: History | None = None
        self.nan_if_dead = torch.zeros(len(teams), device=self.device)
        self.shared_gradients: dict[str, Tensor] = {}
        self.kept: dict[Any, Any] = {}
        self.differing: set[str] = set()
        self.tried_calls: set[Any] = set()
        self.frozen = [name for name, role in roles.items() if role is Role.FROZEN]
        self._frozen_sums = checksums(main.module, [] if trial else self.frozen)
        self._passes_batch_idx = takes_batch_idx(prototype.training_step)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def leads(self) -> list[int]:
        """For each team, the row of its first member here."""
        return [team.rows.start for team in self.teams]

    @property
    def values_by_particle(self) -> SearchedValues:
        return self.searched.of(self.team_of) if self.is_pooled else self.searched

    def teams_in(self, rows: slice) -> slice:
        """The teams that these particles belong to."""
        return slice(self.team_of[rows.start], self.team_of[rows.stop - 1] + 1)

    def part(self, rows: slice) -> "Particles":
        """Some of these particles. It has views of their tensors, and the same modules and events."""
        part, teams = copy.copy(self), self.teams_in(rows)
        part.indices = self.indices[rows]
        part.modules = self.modules[rows]
        part.proxies = self.proxies[rows]
        part.optimizations = self.optimizations[rows]
        part.team_of = [team - teams.start for team in self.team_of[rows]]
        part.teams = []
        for team in self.teams[teams]:
            start, stop = max(team.rows.start, rows.start), min(team.rows.stop, rows.stop)
            own = range(start - rows.start, stop - rows.start)
            part.teams.append(replace(team, rows=own, has_lead=start == team.rows.start))
        part.nan_if_dead = self.nan_if_dead[teams]
        part.loss_scales = self.loss_scales[teams]
        part.storage = self.storage.part(teams, rows, [len(team.rows) for team in part.teams])
        part.searched = self.searched.of(teams)
        part.shared_gradients = {}
        part.kept = self.kept.setdefault((rows.start, rows.stop), {})
        return part

    def set_teams(self, teams: Sequence[Team], is_pooled: bool) -> None:
        """Every particle must be written afterwards. Call this inside `Group.as_particles`."""
        self.teams, self.is_pooled = list(teams), is_pooled
        self.team_of = [place for place, team in enumerate(teams) for _ in team.rows]
        self.storage.set_sizes([len(team.rows) for team in teams])
        self.nan_if_dead = torch.zeros(len(teams), device=self.device)
        self.loss_scales = scale_teams(self.proxies, teams)
        self.kept.clear()
        if self.history:
            self.history = History(len(teams), self.history.positions.shape[2], self.history.steps, self.history.offset)

    def in_order(self) -> Iterator[int]:
        """The rows, for running the user's code. A lead comes last, since only its edits of the team's tensors stay."""
        for place, team in enumerate(self.teams):
            followers = team.rows[1:] if team.has_lead else team.rows
            if not followers:
                yield team.rows.start
                continue
            views = self.storage.row(place)
            before = {name: views[name].clone() for name in self.storage.stacked}
            for row in followers:
                yield row
                self.storage.take_rebound(self.modules[row], views)
                for name, values in before.items():
                    views[name].copy_(values)
            if team.has_lead:
                yield team.rows.start
                self.storage.take_rebound(self.modules[team.rows.start], views)

    def is_lead(self, row: int) -> bool:
        team = self.teams[self.team_of[row]]
        return team.has_lead and row == team.rows.start

    def skips_step(self, team: int) -> bool:
        """Whether the team's scaled gradients have just overflowed."""
        return bool(self.loss_scales) and self.loss_scales[team].skips_step

    def move_to(self, device: torch.device) -> None:
        """Call this inside `Group.as_particles`."""
        self.storage.collect()
        for table in (self.storage.stacked, self.storage.shared):
            table.update({name: tensor.to(device) for name, tensor in table.items()})
        for module in self.modules:
            module.to(device)
        self.storage.point_at_rows()

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """One particle, in which tensors may be views. Call this inside `Group.as_particles`.

        Only a lead comes with its team's tensors. Any other has the index of that lead as its `"team"`.
        """
        module, optimization, team = self.modules[row], self.optimizations[row], self.team_of[row]
        with self._silenced(row, "on_save_checkpoint"):
            state = State.read(module, self.main.start(), optimization).for_training(module, optimization, accumulating)
        saved = vars(state) | {"sick": not bool(self.nan_if_dead[team].isfinite())}
        if not self.is_lead(row):
            return on_cpu(saved | {"team": self.indices[self.teams[team].rows.start]})
        saved["tensors"] = {name: stack[team] for name, stack in self.storage.stacked.items()}
        if self.loss_scales:
            saved["loss_scale"] = self.loss_scales[team].state()
        with alone(self.trainer):
            saved |= callbacks.read_copies(self.main.copied_callbacks, module)
        if self.history:
            saved |= {"trail": self.history.positions[team], "reported": self.searched.reported_of(team)}
        return on_cpu(saved)

    def write(self, row: int, saved: Mapping[str, Any], with_optimizers: bool = True, restart: bool = False) -> None:
        """Copy in a particle with its team's tensors. A restart also undoes all else. See `read`."""
        module, start, team = self.modules[row], self.main.start(), self.team_of[row]
        undone = {
            path: start.get(path, ABSENT)
            for path in (attributes.changes(module, start) if restart else self._of_the_best)
        }
        state = replace(
            State(**{key: saved[key] for key in vars(State())}),
            tensors={name: tensor for name, tensor in saved["tensors"].items() if name in self.storage.stacked},
            attributes=undone | saved["attributes"],
            trainable=[name for name in saved["trainable"] if name not in self.frozen] if with_optimizers else None,
        )
        if not self.is_lead(row):
            state = replace(state, tensors={}, optimizers=[each | {"state": {}} for each in saved["optimizers"]])
        objects = saved.get("callback_objects", {}) if restart else {}
        copies = callbacks.taking_over(
            self.main.copied_callbacks, module, self.indices[row], self.is_lead(row), objects
        )
        with copies, self._silenced(row, "on_load_checkpoint"):
            state.write(module, self.optimizations[row] if with_optimizers else None)
        if self.is_lead(row):
            if SEARCH in state.tensors:
                self.storage.stacked[SEARCH][team] = state.tensors[SEARCH]
            if self.history and self.history.steps and "trail" in saved:
                self.history.positions[team] = saved["trail"]
            self.nan_if_dead[team] = torch.nan if saved["sick"] else 0.0
            if self.loss_scales and with_optimizers:
                self.loss_scales[team].load(saved.get("loss_scale"))

    def repeat(self, hook: str) -> None:
        """Run a hook that the particles missed, for what it sets up. Call this inside `Group.as_particles`."""
        for row in self.in_order():
            with self._silenced(row, hook):
                getattr(self.modules[row], hook)()
            self.proxies[row].take_entries()

    @contextmanager
    def _silenced(self, row: int, hook: str) -> Iterator[None]:
        """The checkpoint hooks count as rank zero's only where they run for the best."""
        proxy = self.proxies[row]
        if not overrides(self.modules[row], hook):
            yield
            return
        with alone(self.trainer), proxy.silenced(), proxy.isolated_call(hook):
            yield
        proxy.numbers.take()

    def healthy(self) -> Tensor:
        return self.storage.healthy() & self.nan_if_dead.isfinite().cpu()

    @contextmanager
    def isolated_call(self, row: int, hook: str, watch_weights: bool) -> Iterator[None]:
        """Run the user's code on one particle, as if no other had. If that raises, the particle is dead."""
        module, proxy, events = self.modules[row], self.proxies[row], self.events
        is_first = self.indices[row] == self._first_index
        shared = {name: each.clone() for name, each in self.storage.shared.items()}
        watch = WeightEdits(module, events.edited_by_model.add) if is_first and watch_weights else nullcontext()
        try:
            with proxy.isolated_call(hook), watch:
                yield
        except Exception as error:
            self.note_error(row, error)
            proxy.take_entries()
        if proxy.is_global_zero:
            events.edits |= proxy.edits
        events.has_numbers |= bool(proxy.numbers.own or proxy.numbers.counted)
        for name, before in shared.items():
            parameter = module.get_parameter(name)
            if is_first and not attributes.same(parameter.detach(), before):
                events.shared[name] = parameter.detach().to("cpu", copy=True)
            parameter.data = self.storage.shared[name].copy_(before)

    def note_error(self, row: int, error: Exception) -> None:
        if self.is_trial or is_out_of_memory(error):
            raise error
        self.nan_if_dead[self.team_of[row]] = torch.nan
        self.events.errors[self.indices[row]] = error

    def set_values(self, searched: SearchedValues) -> None:
        self.searched = searched
        if searched.attributes:
            for row, module in enumerate(self.modules):
                State(attributes=searched.attributes_of(self.team_of[row])).write(module)

    def record_values(self) -> None:
        """Add the searched values, which hold from this step on, to the history."""
        if self.history:
            self.history.record(self.trainer.global_step, self.storage.stacked[SEARCH])

    def keep_in_bounds(self) -> None:
        self.main.table.clamp(self.storage.stacked | self.storage.shared)

    def note_frozen(self) -> None:
        self._frozen_sums = checksums(self.main.module, self.frozen)

    def check_storage(self) -> None:
        check_roles(self.main.table, self.storage.roles)
        changed = (checksums(self.main.module, self.frozen) != self._frozen_sums).nonzero()
        if len(changed):
            name = self.frozen[int(changed[0])]
            raise RuntimeError(
                f"The model changed {name!r}, which all particles share because it is frozen; give each its own with "
                f"param_config={{{name!r}: {{'clone': True}}}}, or a glob for its whole submodule."
            )

    def key(self, row: int, *moment: int | str) -> int:
        return derive(self.seed, *moment, self.indices[row])

    def seed_particle(self, row: int, *moment: int | str) -> None:
        """Python's and NumPy's draws are the same for all particles, since a vectorized step makes them once."""
        seed_all(derive(self.seed, *moment), self.device, self.key(row, *moment))

    def seed_team(self, row: int, *moment: int | str) -> None:
        """Noise that is added to a team's gradient must be the same on each of its ranks."""
        seed_all(derive(self.seed, *moment, self.teams[self.team_of[row]].index), self.device)

    def training_step(self, row: int, batch: Any, batch_idx: int) -> Any:
        """Every backend calls the user's step through this: in one particle's isolated call, or once for all."""
        proxy, arguments = self.proxies[row], (batch, batch_idx) if self._passes_batch_idx else (batch,)
        if proxy.in_call:
            return self.modules[row].training_step(*arguments)
        with proxy.isolated_call("training_step"):
            output = self.modules[row].training_step(*arguments)
        self.refuse_shared_edits(row, "training_step")
        return output

    def refuse_shared_edits(self, row: int, hook: str) -> None:
        """After an isolated call for all particles at once."""
        proxy = self.proxies[row]
        if numbers := proxy.numbers.take()[0]:
            raise NotVectorizable(f"{hook} sets {describe(next(iter(numbers)))}, which is outside the model")
        if proxy.edits:
            raise NotVectorizable(f"{hook} edits {'.'.join(map(str, next(iter(proxy.edits))))}")
