"""The copy of a model that Lightning sees."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from lightning_particles.particles import Species, share_table
from lightning_particles.particles.species import as_written, describe
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.replica import attributes, items
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.state import State
from lightning_particles.replica.table import SwarmSpecies, check_structure
from lightning_particles.replica.trainer_proxy import detach_proxy, plain_copy
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import LightningModule, overrides
from lightning_particles.runtime.pytorch import copy_lazily

# A copy counts as written more often than any constructor writes, so that another swarm takes its weights for trained.
_MANY_WRITES = 16
# From this size on, a weight shares its memory with the one that it was shown.
_LARGE_BYTES = 1 << 16
_SMALL = 1 << 16


class MainModel:
    """A group's one registered module. It takes no steps, and runs all else with the state that it is shown.

    Attributes:
        title: How messages name it, with the values of its architecture.
        baseline: During a fit, its state when it last agreed with the particles.
        vectorized: Whether the group's particles ran together in the latest fit.
        from_arguments: The searched attributes that its constructor sets.
        copied_callbacks: During a fit, the `UserCallback`s of which each of its particles has a copy.
        frozen_for_now: The weights that the rule leaves alone until a callback puts them to training.
    """

    def __init__(self, name: str, model: LightningModule) -> None:
        self.name, self.title = name, repr(name)
        self.module: Any = plain_copy(model)
        self.table = SwarmSpecies.from_module(model)
        self.table.modules = weakref.ref(self.module), weakref.ref(model)
        self.vectorized: bool | None = None
        self.from_arguments: list[str] = []
        self._start: Mapping[str, Any] | None = None
        self.copied_callbacks: list[Any] = []
        self.frozen_for_now: set[str] = set()
        self.baseline = State()
        self._sums: dict[str, int] = {}
        self._result: Candidate | None = None
        # The paths at which it differs from the start, and the objects with which it entered the fit.
        self._held: set[str] = set()
        self._own: dict[int, Any] = {}
        self._trainable: set[str] = set()
        share_table(self.module, self.table)

    @property
    def optimization(self) -> Optimization:
        """During a fit: the optimizers whose settings Lightning and callbacks see."""
        return self.module.trainer.optimization

    @property
    def builds_late(self) -> bool:
        return overrides(self.module, "setup") or overrides(self.module, "configure_model")

    def follow_structure(self) -> None:
        """Extend the table to layers that `setup` or `configure_model` built."""
        now = describe(self.module)
        if (now.names, now.shapes, now.aliases) != (self.table.names, self.table.shapes, self.table.aliases):
            new = Species.from_module(self.module)
            old = dict(zip(map(as_written, self.table.names), self.table.configs, strict=True))
            new.configs = [
                old.get(as_written(name), config) for name, config in zip(new.names, new.configs, strict=True)
            ]
            vars(self.table).update(vars(new))
            share_table(self.module, self.table)

    def start(self) -> Mapping[str, Any]:
        """The attributes before any training, against which candidates record theirs."""
        if self._start is None:
            self._start = attributes.changes(self.module, {})
        return self._start

    def show_result(self, candidate: Candidate | None) -> None:
        """Outside a fit. What else was set on the main model since then stays."""
        if candidate is not None and candidate is not self._result:
            State(candidate.tensors, self.attributes_for(candidate.attributes)).write(self.module)
            self._result, self._held = candidate, set(candidate.attributes)

    @property
    def shown_changes(self) -> set[str]:
        """The attributes in which what it was last shown differs from the start."""
        return {items.split(path)[0] for path in attributes.without_modes(dict.fromkeys(self._held))}

    def show_start(self) -> None:
        """Outside a fit: take back the attributes of the result on display."""
        State(attributes=self.attributes_for({})).write(self.module)
        self._result, self._held = None, set()

    def show(self, state: State) -> None:
        """During a fit: take on a particle's state, and measure changes from there."""
        taken = self._take_large(state.tensors)
        rest = {name: each for name, each in state.tensors.items() if name not in taken}
        whole = replace(state, tensors=rest, attributes=self.attributes_for(state.attributes))
        whole.write(self.module, self.optimization, self._own)
        self.mark(state.tensors)

    def rest_on(self, tensors: Mapping[str, Tensor]) -> None:
        """While nobody looks at it: take these large weights, so that it needs no others.

        A weight that somebody has edited stays, for `changes` to find.
        """
        if not (names := self._large_weights().keys() & tensors.keys()):
            return
        names -= self.changes().tensors.keys()
        self.accept(State(self._take_large({name: tensors[name] for name in names})))

    def _large_weights(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.module.named_parameters() if each.nbytes >= _LARGE_BYTES}

    def _take_large(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        taken: dict[str, Tensor] = {}
        for name, weight in self._large_weights().items():
            if name in tensors:
                copy_lazily(weight, taken.setdefault(name, tensors[name]))
        return taken

    def mark(self, tensors: Collection[str]) -> None:
        """Make the state as it is the baseline. `tensors` names those that changed since the last one."""
        start = self.start()
        now = State.read(self.module, start, Optimization())
        self.baseline = replace(now, tensors=self._noted(tensors), attributes={**start, **now.attributes})
        self._result, self._held = None, set(now.attributes)

    def accept(self, changes: State) -> None:
        """Make these of its changes part of the baseline."""
        baseline = self.baseline
        self.baseline = replace(
            baseline,
            tensors=self._noted(changes.tensors),
            attributes={**baseline.attributes, **changes.attributes},
            trainable=baseline.trainable if changes.trainable is None else changes.trainable,
        )
        self._held |= set(changes.attributes)

    def changes(self) -> State:
        changes, own = self.baseline.difference(self.module), dict(named_tensors(self.module))
        large = {name: own[name].detach().to("cpu", copy=True) for name in self._changed_sums(self.module)}
        return replace(changes, tensors={**changes.tensors, **large})

    def has_baseline_weights(self, module: LightningModule) -> bool:
        """Whether a copy has the weights with which this last agreed with the particles."""
        small = [(each.detach(), self.baseline.tensors.get(name)) for name, each in module.named_parameters()]
        return not self._changed_sums(module) and all(old is None or attributes.same(new, old) for new, old in small)

    def _noted(self, names: Collection[str]) -> dict[str, Tensor]:
        """The baseline's tensors with these as they are now. Of a large weight, a checksum spares a second copy."""
        own = {name: each for name, each in named_tensors(self.module) if name in names}
        large = [name for name, each in own.items() if each.numel() > _SMALL and isinstance(each, nn.Parameter)]
        self._sums |= dict(zip(large, checksums(self.module, large).tolist(), strict=True))
        return {**self.baseline.tensors, **{name: own[name].detach().clone() for name in own.keys() - large}}

    def _changed_sums(self, module: LightningModule) -> list[str]:
        now = checksums(module, list(self._sums)).tolist() if self._sums else []
        return [name for name, new in zip(self._sums, now, strict=True) if new != self._sums[name]]

    def attributes_for(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """What to assign to the main model, or a copy of it, to give it these changes and no others."""
        start, changed = self.start(), {items.split(path)[0] for path in changes}
        # The start knows a container only as a whole.
        held = self._held | ({items.split(path)[0] for path in self._held} - changed)
        return attributes.without_modes({path: start.get(path, ABSENT) for path in held} | dict(changes))

    def enter_fit(self) -> None:
        self._trainable = {name for name, each in self.module.named_parameters() if each.requires_grad}
        self._own = {id(value): value for value in attributes.entries(self.module).values()}
        self.start()

    def thaw(self) -> None:
        """What hooks froze is the particles' business. It would otherwise decide how new ones are made."""
        State(trainable=list(self._trainable)).write(self.module)

    def leave_fit(self) -> None:
        if self._own:
            self.thaw()
        self.baseline, self._own, self.table.roles = State(), {}, None
        self.copied_callbacks, self.frozen_for_now, self._sums = [], set(), {}
        detach_proxy(self.module)

    def copy(self, tensors: Mapping[str, Tensor], changes: Mapping[str, Any], own: Any = None) -> Any:
        """An independent plain module, in eval mode."""
        module = plain_copy(self.module)
        State(tensors, self.attributes_for(changes), own).write(module)
        lightning.note_hyperparameters(module)
        for _ in range(_MANY_WRITES):
            increment_version(list(module.parameters()))
        return module.eval()

    def summary(self) -> dict[str, Any]:
        return self.table.summary() | {
            "dtype": self.module.dtype,
            "vectorized": self.vectorized,
            "from_arguments": self.from_arguments,
        }

    def load_summary(self, summary: Mapping[str, Any], keep_given: bool) -> None:
        self.follow_structure()
        check_structure(self.module, summary["parameters"], self.name)
        self.table.load_summary(summary, keep_given)
        self.from_arguments = summary.get("from_arguments", [])
        self.vectorized, self._result = summary["vectorized"], None
