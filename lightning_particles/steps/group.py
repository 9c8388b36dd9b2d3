"""The particles of one architecture, over all ranks: their gradient steps and training hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import SWALR

from lightning_particles.data.batches import Batches
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.records import differences, noting_use
from lightning_particles.replica.slots import placed
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.replica.uses import StepEdits
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.patches import alone
from lightning_particles.search.space import SearchSpace
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.backend import Outcome
from lightning_particles.steps.events import Faults, share_edits, share_numbers, take_numbers
from lightning_particles.steps.execution import Execution
from lightning_particles.steps.logs import LOSS, TrainingLog
from lightning_particles.steps.optimizer_sync import OptimizerSync
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.shared import SharedParameters
from lightning_particles.vmap.reasons import NotVectorizable


class Group:
    """Unless it only reads, a method is collective.

    Attributes:
        particles: Those on this rank.
        shard: Where their teams are among those of all ranks. A row of the group is a team.
        shown: The main model's optimizers, which Lightning and callbacks see.
        edited_by_model: The parameters that the model edits outside its optimizer.
        records: What validations have set in the particles, such as a best score. They may differ in that and still
            run together, until training uses it.
        validation_step: What the latest scoring showed of that method's edits, on this rank.
        shared_object_edits: Counts the edits that particles made to the data module and the like.
        folds: Its rows are that many equal parts, each of which has the first one's searched values.
        outputs: What the particles' latest step returned.
        leader: The row that the main model follows between scorings.
        home: Where its bests and its rules' state are between swarm steps: on the device or, to save that, the host.
    """

    def __init__(
        self,
        particles: Particles,
        shard: Teams,
        space: SearchSpace,
        world: World,
        log: TrainingLog,
        execution: str,
        chunk_size: int | None,
    ) -> None:
        self.particles, self.shard, self.space, self.world = particles, shard, space, world
        self.main = particles.main
        self.name, self.shown = self.main.name, self.main.optimization
        self.shared = SharedParameters(particles)
        self.execution = Execution(particles, shard, world, execution, chunk_size)
        self.optimizer_sync = OptimizerSync(self.shown)
        self.faults = Faults(self.main.title, world, shard.members.total)
        self.edited_by_model: set[str] = set()
        self.records: set[str] = set()
        self.validation_step = StepEdits.UNKNOWN
        self.shared_object_edits = 0
        self.folds = 1
        self.leader = 0
        self.home = world.device
        self._log = log
        self.outputs = Batches()
        self._values_of_all = SearchedValues()
        # The values of this rank's teams and of all, before they are corrected for the schedule.
        self._unscheduled = SearchedValues(), SearchedValues()
        # The hooks of every batch that have turned out not to run as one call for all particles.
        self._hooks_apart: set[str] = set()

    @property
    def together(self) -> bool:
        return self.execution.together

    @property
    def followed(self) -> SearchedValues:
        """The searched values of the `leader`."""
        return self._values_of_all.of([self.leader])

    # A gradient step

    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> None:
        """Run the user's step on every particle. Without `will_update`, the gradients only accumulate."""
        particles, execution = self.particles, self.execution
        is_first = not execution.tried
        if is_first:
            execution.choose(Batches(batches.of(0)) if batches.is_ragged and len(particles) else batches, batch_idx)
        self._sync_to_particles()
        self._follow_schedule()
        if batches.is_ragged:
            execution.loop_for_one_step()
        if len(particles):
            with alone(particles.trainer):
                outcome = execution.run(lambda: execution.open().compute_gradients(batches, batch_idx, will_update))
            self._note_losses(self._logged(outcome))
        self._sync_to_main()
        if particles.storage.shared and self.world.maximum(bool(particles.events.shared)):
            self.agree_on_events()
        if is_first:
            particles.check_storage()
        if not will_update:
            execution.end_step()

    def reduce_gradients(self, batch_idx: int) -> None:
        """Take the mean over each team, and then over the species for the parameters that it shares."""
        particles, execution = self.particles, self.execution
        if particles.is_pooled and len(particles):
            execution.open().pool_gradients()
            with alone(particles.trainer):
                self._logged(execution.run(lambda: execution.open().finish_gradients(batch_idx)))
            self._sync_to_main()
        self.shared.reduce_gradients(self.world, self.shard)

    def update(self) -> None:
        if self.execution.backend:
            self.execution.backend.update()
        self.shared.update(lambda: self.followed)
        self.execution.end_step()

    def clear_stray_gradients(self) -> None:
        """Those that no optimizer clears add up until Lightning validates, and the model's own clipping sees them."""
        if self.together:
            return
        for module, optimization in zip(self.particles.modules, self.particles.optimizations, strict=True):
            trained = optimization.trained_names(module)
            for parameter in (each for name, each in module.named_parameters() if name not in trained):
                parameter.grad = None

    def step_scheduler(self, position: int, metric: Any) -> None:
        self._sync_to_particles()
        has_own_rate = "lr" in self.space.settings and isinstance(self.shown.schedulers[position].scheduler, SWALR)
        steps_each = has_own_rate or overrides(self.main.module, "lr_scheduler_step")
        if self.together and self.particles.differing and not steps_each:
            self._loop_if_scheduler_differs(position, metric)
        with self.as_particles() if steps_each else nullcontext():
            owners = [*zip(self.particles.modules, self._stepping(), strict=False), (self.main.module, self.shown)]
            for row, (module, optimization) in enumerate(owners):
                with self._unscaled_swa_rate(optimization, row) if has_own_rate else nullcontext():
                    module.lr_scheduler_step(optimization.schedulers[position].scheduler, metric)
            self._sync_to_main()
        self._follow_schedule()

    def _unscaled_swa_rate(self, optimization: Optimization, row: int) -> AbstractContextManager[None]:
        """`SWALR` goes toward a rate of its own, which must come out as that once the search has scaled it."""
        values = self.followed if optimization is self.shown else self.particles.values_by_particle.of([row])
        factors = ((each, values.columns(optimization.optimizers, each).get("lr")) for each in optimization.groups)
        return placed(((each, "swa_lr"), each["swa_lr"] / own[0]) for each, own in factors if own and "swa_lr" in each)

    def _loop_if_scheduler_differs(self, position: int, metric: Any) -> None:
        """Its function may read an attribute of the model."""
        module, optimization = self.particles.modules[0], self.particles.optimizations[0]
        before = optimization.schedule_state()
        with noting_use(module, self.particles.differing) as used:
            module.lr_scheduler_step(optimization.schedulers[position].scheduler, metric)
        optimization.load_schedule_state(before)
        if used:
            self.execution.loop(f"the particles differ in self.{used[0]}")

    def apply_bounds_and_values(self) -> None:
        """Call this after a rule or a checkpoint has changed the positions."""
        self.particles.keep_in_bounds()
        if self.space.search:
            positions = self.space.clamp(self.particles.storage.stacked[SEARCH])
            of_all = self.world.gather_rows(positions, self.shard)
            if self.folds > 1:  # a rule may have gone by the weights, which differ between them
                of_all = of_all[: len(of_all) // self.folds].repeat(self.folds, 1)
                positions.copy_(of_all[self.shard.span])
            self._unscheduled = self.space.values_at(positions), self.space.values_at(of_all)
            own, self._values_of_all = (self.space.scheduled(each, self.shown) for each in self._unscheduled)
            self.particles.set_values(own)
            for name, rows in own.buffers.items():
                for stored, filled in zip(self.particles.storage.stacked[name], rows, strict=True):
                    stored.copy_(filled)
            if self.execution.backend:
                self.execution.backend.follow_values()

    def _follow_schedule(self) -> None:
        """Under a scheduler with a floor or a fixed peak, a particle's rate is no constant share of the one shown."""
        if not self.space.follows_schedule:
            return
        for optimization in (self.shown, *self.particles.optimizations):
            self.space.lift_floors(optimization)
        # A hook may have given the particles new schedulers, which the main model does not get.
        current = self.particles.optimizations[0] if len(self.particles) else self.shown
        own, self._values_of_all = (self.space.scheduled(each, current) for each in self._unscheduled)
        if own.settings != self.particles.searched.settings:
            self.particles.searched = own
            if self.execution.backend:
                self.execution.backend.follow_values()

    # The user's hooks

    def call(
        self, hook: str, moment: tuple[int, ...], arguments: Callable[[int], Sequence[Any]] = lambda row: ()
    ) -> list[Any]:
        """Call a hook on every particle, and return the answers."""
        particles, answers = self.particles, []
        if not overrides(self.main.module, hook):
            return []
        with self.as_particles(), alone(particles.trainer):
            for row in particles.in_order():
                module, proxy = particles.modules[row], particles.proxies[row]
                particles.seed_particle(row, hook, *moment)
                with particles.isolated_call(row, hook, watch_weights="batch" in hook or "epoch" in hook):
                    answers.append(getattr(module, hook)(*arguments(row)))
                entries = self._with_real_rates(proxy.take_entries(), slice(row, row + 1))
                self._log.add(entries, particles.modules, stepwise="batch" in hook)
        return answers

    def call_on_batch(
        self, hook: str, moment: tuple[int, ...], batches: Batches, batch_idx: int
    ) -> tuple[list[Any], Batches]:
        """Call a hook of every batch, once for all if it can be. Return the answers, and the batches after it."""
        if not len(self.particles) or not overrides(self.main.module, hook):
            return [], batches
        outputs = [self.outputs] if hook.endswith("_end") else []
        if self.together and self.shown.optimizers and hook not in self._hooks_apart and not batches.is_ragged:
            self._sync_to_particles()
            try:
                with alone(self.particles.trainer):
                    outcome = self.execution.open().call(hook, [*outputs, batches], batch_idx, (hook, *moment))
            except NotVectorizable:
                self._hooks_apart.add(hook)
            else:
                self._logged(outcome)
                self._sync_to_main()
                return [outcome.outputs.of(0)["answer"]], batches
        copies = batches.apart(len(self.particles))

        def arguments(row: int) -> list[Any]:
            return [*(each.of(row) or {} for each in outputs), copies.of(row), batch_idx]

        return self.call(hook, moment, arguments), copies

    def agree_on_events(self) -> None:
        """All ranks call this if any has events."""
        particles, events = self.particles, self.particles.events.take()
        self.agree_on_deaths()
        survivors = bool(particles.nan_if_dead.isfinite().any())
        self.faults.agree(events.errors, survivors, particles.trainer.current_epoch, self.shard.is_pooled)
        message = bool(events.edits), events.shared, events.edited_by_model, take_numbers(particles, events.has_numbers)
        messages = self.world.gather_objects(message)
        share_numbers(self.main, [each for *_, numbers in messages for each in numbers])
        for has_edits, shared, edited_by_model, _ in messages:
            self.edited_by_model |= edited_by_model
            for name, tensor in shared.items():
                particles.storage.shared[name].copy_(tensor)
            if has_edits:
                share_edits(particles, events.edits, self.world)
                self.shared_object_edits += 1

    def agree_on_deaths(self) -> None:
        """A team is dead on all its ranks if it is on one."""
        for place, team in enumerate(self.particles.teams):
            if team.world.size > 1:
                flags = self.particles.nan_if_dead
                flags[place] = team.world.all_reduce(flags[place].clone())

    def sync_replicas(self, all_weights: bool) -> None:
        """Give the ranks of a team its first member's buffers, and the weights that the user's code may have edited."""
        particles = self.particles
        spanning = [place for place, team in enumerate(particles.teams) if team.world.size > 1]
        if not spanning:
            return
        parameters = set(self.main.table.names)
        names = [
            name
            for name in particles.storage.stacked
            if name != SEARCH and (all_weights or name not in parameters or name in self.edited_by_model)
        ]
        if names:
            self.collect()
            for place in spanning:
                team = particles.teams[place]
                team.world.share([particles.storage.stacked[name][place] for name in names], team.owner)

    # Reading and writing particles

    @contextmanager
    def as_particles(self) -> Iterator[None]:
        """Let the block treat every particle as a whole model, with its own optimizer state, gradients and metrics."""
        self._sync_to_particles()
        self.execution.release()
        yield
        self.particles.storage.collect()
        self._sync_to_main()
        if self.together and len(self.particles) > 1:
            differing = differences(self.particles.modules, self.space.holders)
            if differing - self.records:
                self.execution.loop(f"the particles differ in self.{min(differing - self.records)}")
            elif differing - self.particles.differing:
                self.particles.kept.clear()  # a compiled step may have used them
            self.particles.differing = differing

    def collect(self) -> None:
        """Bring the storage up to date. Only looped particles can have rebound a tensor."""
        if not self.together:
            self.particles.storage.collect()

    def distinct_rows(self, rows: slice = slice(None)) -> list[int]:
        """The leads of those of these local teams that can differ in more than their tensors and searched values."""
        everyone = self.particles.leads[rows]
        return everyone[:1] if self.together and not self.particles.differing else everyone

    def fetch(self, row: int, among: World | None = None) -> dict[str, Tensor]:
        """Copies of the tensors of one team of the group, on every rank or on those of another world."""
        owner, storage = self.shard.owner(row), self.particles.storage
        if owner == self.world.rank:
            local = row - self.shard.rows.start
            tensors = {name: stack[local].clone() for name, stack in storage.stacked.items()}
        else:
            tensors = {name: stack.new_zeros(stack.shape[1:]) for name, stack in storage.stacked.items()}
        (among or self.world).share(list(tensors.values()), owner)
        return tensors | {name: tensor.clone() for name, tensor in storage.shared.items()}

    def ask(self, row: int, question: Callable[[Any, Optimization], Any], among: World | None = None) -> Any:
        """`question(module, optimization)` for a team's first member, likewise. The backend stays open."""
        owner, answer, trainer = self.shard.owner(row), None, self.particles.trainer
        # What a validation edits is passed on, or repeated, at its end.
        if not (trainer.validating or trainer.sanity_checking):
            self._sync_to_particles()
        if owner == self.world.rank:
            local = self.particles.leads[row - self.shard.rows.start]
            optimization = self.particles.optimizations[local]
            if self.execution.backend and self.together:
                optimization.load_schedule_state(self.particles.optimizations[0].schedule_state())
            answer = question(self.particles.modules[local], optimization)
        return (among or self.world).share_object(answer, owner)

    def reached_names(self) -> set[str]:
        """The parameters that the latest step gave a gradient or, under manual optimization, could have."""
        held = self.execution.backend.held_gradients() if self.execution.backend else None
        if held is not None:
            return held
        manual, names = not self.main.module.automatic_optimization, set()
        with self.as_particles():
            for row in self.distinct_rows():
                named = self.particles.modules[row].named_parameters()
                names |= {name for name, each in named if each.requires_grad and (manual or each.grad is not None)}
        return names

    def flush_metrics(self) -> None:
        if self.execution.backend:
            self.execution.backend.flush_metrics()

    def follow(self, row: int) -> None:
        self.leader = row

    def adopt(self, particles: Particles | None, shard: Teams) -> None:
        """Go on with other particles on the same backend or, with None, with none."""
        self.execution.release()
        self._log.forget(self.particles.modules)
        self.shard, self.outputs = shard, Batches()
        if particles is not None:
            self.particles, self.shared = particles, SharedParameters(particles)
            self.faults = Faults(self.main.title, self.world, shard.members.total)
            self.execution.adopt(particles, shard)

    def set_teams(self, shard: Teams) -> None:
        """Every particle must be written afterwards. Call this inside `as_particles`."""
        self.shard = shard
        self.particles.set_teams(shard.local(self.world), shard.is_pooled)
        self.execution.adopt(self.particles, shard)

    def state_dict(self) -> dict[str, Any]:
        """What the group keeps beside its particles. The keys are those of the checkpoint."""
        return {
            "followed": self.leader,
            "maintained": sorted(self.edited_by_model),
            "hooks_apart": sorted(self._hooks_apart),
            "records": sorted(self.records),
            "shared": dict(self.particles.storage.shared),
            "shared_optimizer": self.shared.state_dict(),
            "schedule": self.shown.schedule_state(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], with_optimizers: bool) -> None:
        """Call this inside `as_particles`."""
        self.leader = min(saved["followed"], self.shard.total - 1)  # a second fit may have fewer teams
        self.edited_by_model = set(saved["maintained"])
        self._hooks_apart = set(saved["hooks_apart"])
        self.records = set(saved.get("records", ()))
        for name, tensor in self.particles.storage.shared.items():
            tensor.copy_(saved["shared"][name])
        if with_optimizers:
            self.shown.load_schedule_state(saved["schedule"])
            self.shared.load_state_dict(saved["shared_optimizer"])

    def _note_losses(self, outcome: Outcome) -> None:
        self.outputs = outcome.outputs
        rows, losses = outcome.losses(self.particles.device)
        if losses is None:
            return
        self._log.put(LOSS, losses, {}, len(losses))
        if self.particles.loss_scales:  # an overflow only skips a step, and the next scoring finds a team that diverged
            return
        if rows is not None:
            losses = losses.new_zeros(len(self.particles)).index_put_((torch.tensor(rows),), losses)
        # Zero times a loss that is not finite is NaN. Unlike a test, this does not wait for the device.
        if len(self.particles.teams) < len(losses):
            counts = [len(team.rows) for team in self.particles.teams]
            losses = torch.stack([own.sum() for own in (losses * 0).split(counts)])
        self.particles.nan_if_dead.add_(losses, alpha=0)

    def _logged(self, outcome: Outcome) -> Outcome:
        size = len(self.particles) // len(outcome.entries)
        for place, entries in enumerate(outcome.entries):
            entries = self._with_real_rates(entries, slice(place * size, (place + 1) * size))
            self._log.add(entries, self.particles.modules, stepwise=True, rows=size)
        return outcome

    def _with_real_rates(self, entries: list[Entry], rows: slice) -> list[Entry]:
        if self.particles.searched.settings and entries:
            searched, optimizers = (
                self.particles.values_by_particle,
                self.particles.optimizations[rows.start].optimizers,
            )
            for place, entry in enumerate(entries):
                if rates := searched.logged_rates(optimizers, entry.name, entry.value):
                    entries[place] = replace(entry, value=torch.tensor(rates[rows]))
        return entries

    def _stepping(self) -> list[Optimization]:
        """While particles run together, the first one's optimizer and schedulers stand for all."""
        optimizations = self.particles.optimizations
        return optimizations[:1] if self.execution.backend and self.together else optimizations

    def _sync_to_particles(self) -> None:
        self.optimizer_sync.to_particles(self._stepping())

    def _sync_to_main(self) -> None:
        if len(self.particles):
            is_apart = not self.together and self.leader in self.shard.rows
            row = self.particles.leads[self.leader - self.shard.rows.start] if is_apart else 0
            self.optimizer_sync.to_main(self.particles.optimizations[row])
        else:
            self.optimizer_sync.ignore_edits()
