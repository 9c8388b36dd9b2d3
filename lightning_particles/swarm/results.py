"""What a user asks of a swarm: its results, its particles and its parameter configs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from torch import nn

from lightning_particles.fit import resume
from lightning_particles.fit.face import EditsConfigs, Lineage, SwarmSpecies
from lightning_particles.fit.fit import Run
from lightning_particles.fit.settings import Settings
from lightning_particles.particles import ParamConfig
from lightning_particles.particles.species import undone_on_error
from lightning_particles.population.candidate import Candidate
from lightning_particles.replica.state import load_own_checkpoint
from lightning_particles.swarm.relay import Relay


class Results(Relay, EditsConfigs):
    _settings: Settings
    _run: Run | None = None
    # The population outside a fit, or on its way into one.
    _parked: resume.State | None = None

    @property
    def species(self) -> Mapping[str, SwarmSpecies]:
        """Each species' table of parameter configs, by name. A single model is the species `"model"`."""
        return MappingProxyType({name: lineage.table for name, lineage in self._lineages.items()})

    @property
    def best_fitness(self) -> float:
        cost = self._best()[1].cost
        return cost if self._settings.mode == "min" else -cost

    @property
    def best_species(self) -> str:
        return self._best()[0].name

    @property
    def best_hyperparameters(self) -> dict[str, float]:
        """The searched values that the best candidate had when it was scored."""
        return dict(self._best()[1].hyperparameters)

    @property
    def local_particles(self) -> list[int]:
        """The global indices of the particles that this process holds."""
        if self._run and self._run.species:
            return [index for each in self._run.species for index in each.shard.indices]
        return sorted(self._parked["particles"]) if self._parked else []

    @property
    def vectorized(self) -> bool | None:
        """Whether every species runs on the vectorized path. None before the first fit."""
        self._note_paths()
        paths = [lineage.vectorized for lineage in self._lineages.values()]
        return None if None in paths else all(paths)

    def best_module(self, species: str | None = None) -> Any:
        """An independent module of the user's class, in eval mode, that reproduces `best_fitness`.

        It needs no collective. With `species`, it is the best of that species.
        """
        lineage, candidate = self._best(species)
        return lineage.module(candidate.tensors, candidate.attributes)

    def particle(self, index: int) -> Any:
        """A copy of one particle as a plain module in eval mode, by global index, on the rank that holds it."""
        if index not in self.local_particles:
            raise IndexError(
                f"index={index!r} is not among this process's particles, {self.local_particles}; use one of "
                "local_particles during or after a fit, or load a checkpoint, which has them all."
            )
        if self._run and self._run.species:
            each = next(each for each in self._run.species if index in each.shard.indices)
            with each.colony.as_particles():
                lineage, state, shared = (
                    each.lineage,
                    each.export(index - each.shard.indices.start, False),
                    each.storage.shared,
                )
        else:
            assert self._parked is not None
            owners = [name for name, saved in self._parked["species"].items() for _ in range(saved["count"])]
            lineage, state = self._lineages[owners[index]], self._parked["particles"][index]
            shared = self._parked["species"][lineage.name]["shared"]
        module = lineage.module(state["tensors"] | shared, state["attributes"])
        load_own_checkpoint(module, None, state["module"])
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The best's `forward`; during a validation, that of the weights being validated."""
        return (self._evaluated or self._show_best()).face(*args, **kwargs)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        """Call `fn(param_id, config)` under `name`, in each species that has such parameters. An error undoes it."""
        tables, errors = [], []
        for lineage in self._lineages.values():
            try:
                lineage.table.select(name)
                tables.append(lineage.table)
            except ValueError as error:
                errors.append(error)
        if not tables:
            raise errors[0]
        with undone_on_error([config for table in tables for config in table.configs]):
            for table in tables:
                table.apply_param_config(fn, name)

    def get_param_id(self, parameter: nn.Parameter | str) -> int:
        """The id of a parameter in its species, given by its name or as the object in the model that was passed."""
        *others, last = self.species.values()
        for table in others:
            try:
                return table.get_param_id(parameter)
            except ValueError:
                continue
        return last.get_param_id(parameter)

    def _has_best(self) -> bool:
        return any(lineage.result for lineage in self._lineages.values())

    def _best(self, species: str | None = None) -> tuple[Lineage, Candidate]:
        if species is not None and species not in self._lineages:
            raise ValueError(f"species={species!r} is not in this swarm; use one of {list(self._lineages)}.")
        results = [(each, each.result) for name, each in self._lineages.items() if species in (None, name)]
        scored = [(lineage, result) for lineage, result in results if result is not None]
        if not scored:
            raise RuntimeError("No particle has been scored yet; call Trainer.fit, or load a checkpoint, first.")
        return min(scored, key=lambda pair: pair[1].cost)

    def _show_best(self) -> Lineage:
        """Before any fit, that is the first species as it was passed."""
        for lineage in self._lineages.values():
            lineage.show(lineage.result)
        return self._best()[0] if self._has_best() else next(iter(self._lineages.values()))

    def _note_paths(self) -> None:
        for each in self._run.species if self._run and self._run.started else ():
            each.lineage.vectorized = each.colony.reason is None

    def _configure(self, configs: Mapping[str, Mapping[str, Any]], final: bool) -> dict[str, Mapping[str, Any]]:
        """Apply `param_config`, and return what must wait for layers that `setup` builds."""
        if not isinstance(configs, Mapping) or not all(isinstance(each, Mapping) for each in configs.values()):
            raise TypeError(f"param_config must look like {{'backbone.*': {{'operational': False}}}}, got {configs!r}.")
        late = not final and any(lineage.builds_late for lineage in self._lineages.values())
        for name, options in configs.items():
            ParamConfig(**options) if late else self.set_param_config(name=name, **options)
        return dict(configs) if late else {}
