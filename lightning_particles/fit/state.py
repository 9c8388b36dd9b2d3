"""What a swarm holds between fits, and what it can tell from that without a collective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_particles.fit.fit import Fit
from lightning_particles.fit.layout import arrange, in_folds
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.saved import Saved, whole
from lightning_particles.fit.settings import Settings
from lightning_particles.particles.config import ParamConfig
from lightning_particles.particles.species import undone_on_error
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.memory import free_garbage
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.table import setting
from lightning_particles.search.source import Architecture, SourceModel


class SwarmState:
    """The main models and the islands' results, and the particles wherever they are.

    Args:
        registry: The swarm's submodules, which are the main models' modules.

    Attributes:
        mains: By name, which is that of the species unless it has `architectures`.
        modules: Theirs.
        results: Each island's, in the order of their particles.
        fit: The one that is running.
        saved: The population outside a fit, or on its way into one.
        resume_point: See `Fit`.
        fits: How many have begun to train. Each has random numbers of its own.
    """

    def __init__(self, models: Mapping[str, Any], settings: Settings, registry: dict[str, Any]) -> None:
        self.settings, self._registry = settings, registry
        self.sources = {name: SourceModel(name, model, settings.search) for name, model in models.items()}
        self.mains: dict[str, MainModel] = {}
        self.architectures: dict[str, Architecture] = {}
        self.modules: list[Any] = []
        self.results: list[IslandResult] = []
        for name, source in self.sources.items():
            self.set_mains(name, [source.main], [])
            arranged = arrange(name, [name], settings.particles[name], settings.islands)
            self.set_results(name, in_folds(arranged, settings.folds))
        self.fit: Fit | None = None
        self.saved: Saved | None = None
        self.resume_point: Saved | None = None
        self.fits = 0
        self.why_unscored = "call Trainer.fit, or load a checkpoint, first"
        self._copy: tuple[Candidate, Any] | None = None

    def species_of(self, group: str) -> str:
        return self.architectures[group].species if group in self.architectures else group

    def groups_of(self, species: str) -> list[str]:
        return [name for name in self.mains if self.species_of(name) == species]

    def results_of(self, species: str) -> list[IslandResult]:
        return [each for each in self.results if each.species == species]

    @property
    def every_main(self) -> list[MainModel]:
        """With those that only serve to build others."""
        return list(dict.fromkeys([*self.mains.values(), *(each.main for each in self.sources.values())]))

    def set_mains(self, species: str, mains: Sequence[MainModel], architectures: Sequence[Architecture]) -> None:
        for name in self.groups_of(species):
            self.retire(name)
        if architectures:
            self.sources[species].main.module.cpu()
        self.architectures |= {
            main.name: architecture for main, architecture in zip(mains, architectures, strict=False)
        }
        joined = sorted(
            [*self.mains.values(), *mains], key=lambda each: list(self.sources).index(self.species_of(each.name))
        )
        self.mains = {main.name: main for main in joined}
        self.modules[:] = [main.module for main in joined]
        for name in [each for each in self._registry if each.partition("#")[0] in self.sources]:
            del self._registry[name]
        self._registry.update({main.name: main.module for main in joined})

    def retire(self, group: str) -> None:
        """It stays a submodule until the fit ends, since callbacks may count on the swarm's parameters."""
        del self.mains[group]
        self.architectures.pop(group, None)
        self.modules[:] = [each.module for each in self.mains.values()]

    @property
    def retired(self) -> list[str]:
        return [name for name in self._registry if name not in self.mains and name.partition("#")[0] in self.sources]

    def set_results(self, species: str, results: Sequence[IslandResult]) -> None:
        others = [each for each in self.results if each.species != species]
        self.results[:] = sorted([*others, *results], key=lambda each: list(self.sources).index(each.species))

    @contextmanager
    def showing(self, results: Mapping[str, IslandResult]) -> Iterator[None]:
        """Answer from these results for the block, in place of those with the same names."""
        own, self.results = self.results, [results.get(each.name, each) for each in self.results]
        try:
            yield
        finally:
            self.results = own

    @property
    def started(self) -> Fit | None:
        """The running fit, once its particles have been scored."""
        return self.fit if self.fit and self.fit.started else None

    @property
    def scored(self) -> bool:
        return bool(self.bests())

    def bests(self, where: Callable[[IslandResult], bool] = bool) -> list[tuple[MainModel, Candidate]]:
        """Each island's, the fittest first."""
        live = [each for each in self.results if each.count and where(each)]
        pairs = [(self.mains[each.group], each.winner) for each in live if each.winner]
        return sorted(pairs, key=lambda pair: pair[1].cost)

    def members(self) -> list[tuple[MainModel, Candidate]]:
        """Those of an ensemble: each island's best or, under folds, the winner's model in each of those."""
        winner, _ = self.best()
        return self.bests(lambda result: result.fold is None or result.group == winner.name)

    def best_of(self, group: str) -> Candidate | None:
        return next((best for _, best in self.bests(lambda result: result.group == group)), None)

    def best(self, species: str | None = None) -> tuple[MainModel, Candidate]:
        if species is not None and species not in self.sources:
            raise ValueError(f"species={species!r} is not in this swarm; use one of {list(self.sources)}.")
        if not (scored := self.bests(lambda result: species in (None, result.species))):
            raise RuntimeError(f"No particle has been scored yet; {self.why_unscored}.")
        return scored[0]

    def leading_main(self, species: str) -> MainModel:
        """That of the species' best architecture so far."""
        scored = self.bests(lambda result: result.species == species)
        return scored[0][0] if scored else self.mains[self.groups_of(species)[0]]

    def show_best(self) -> MainModel:
        """Outside a fit. Before any, that is the first species as it was passed."""
        for name, main in self.mains.items():
            main.show_result(self.best_of(name))
        return self.best()[0] if self.scored else next(iter(self.mains.values()))

    def predictor(self) -> Any:
        """A module that holds the best. During a fit the main models are busy, so it is a copy."""
        if not self.fit:
            return self.show_best().module
        if not self.scored:
            return self.modules[0]
        main, best = self.best()
        if self._copy is None or self._copy[0] is not best:
            self._copy = best, main.copy(best.tensors, best.attributes)
        return self._copy[1].train(main.module.training)

    def local_particles(self) -> list[int]:
        if self.fit:
            return [index for group in self.fit.groups for index in group.particles.indices]
        return sorted(self.saved["particles"]) if self.saved else []

    def particle(self, index: int) -> Any:
        if index not in self.local_particles():
            raise IndexError(
                f"index={index!r} is not among this process's particles, {self.local_particles()}; use one of "
                "local_particles during or after a fit, or load a checkpoint, which has them all."
            )
        if self.fit:
            group = next(each for each in self.fit.groups if index in each.particles.indices)
            name, particles = group.name, group.particles
            row = index - particles.indices.start
            rows = {row, particles.leads[particles.team_of[row]]}
            with group.as_particles():
                read = {particles.indices[each]: particles.read(each) for each in rows}
            saved, shared = whole({"particles": read}, index), particles.storage.shared
        else:
            assert self.saved is not None
            name = [name for name, each in self.saved["species"].items() for _ in range(each["count"])][index]
            saved, shared = whole(self.saved, index), self.saved["species"][name]["shared"]
        changes = saved["attributes"] | saved.get("reported", {})
        return self.mains[name].copy(saved["tensors"] | shared, changes, saved["module"])

    def note_backends(self) -> None:
        if self.started:
            for group in self.started.groups:
                group.main.vectorized = group.together

    def population(self) -> Saved | None:
        """What a checkpoint holds of this rank's particles."""
        if fit := self.started:
            return fit.resume_point or fit.export()
        return self.resume_point or self.saved

    def leave_fit(self) -> None:
        """Keep the population as plain data, and let go of everything that belongs to the Trainer."""
        if fit := self.started:
            self.note_backends()
            self.saved, self.resume_point = fit.export(), fit.resume_point
        sizes = [(group.main.module, len(group.particles)) for group in self.fit.groups] if self.fit else []
        if self.fit:
            self.fit.close()
        self.fit = self._copy = fit = None
        for name in self.retired:
            del self._registry[name]
        for main in self.every_main:
            main.leave_fit()
        free_garbage(*sizes)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None) -> None:
        tables, errors = [], []
        for main in self.mains.values():
            try:
                main.table.select(name)
                tables.append(main.table)
            except ValueError as error:
                errors.append(error)
        if not tables:
            raise errors[0]
        with undone_on_error([config for table in tables for config in table.configs]):
            for table in tables:
                table.apply_param_config(fn, name)

    def configure(self, configs: Mapping[str, Mapping[str, Any]], final: bool) -> dict[str, Mapping[str, Any]]:
        """Apply `param_config`, and return what must wait for layers that `setup` builds."""
        if not isinstance(configs, Mapping) or not all(isinstance(each, Mapping) for each in configs.values()):
            raise TypeError(f"param_config must look like {{'backbone.*': {{'operational': False}}}}, got {configs!r}.")
        late = not final and any(main.builds_late for main in self.mains.values())
        for name, options in configs.items():
            edit = setting(**options)
            if not late:
                self.apply_param_config(edit, name)
        return dict(configs) if late else {}
