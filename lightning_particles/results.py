"""The part of `SwarmModule` that outlives a fit: its configs, its results, and their saving and loading."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_particles import checkpoint as files
from lightning_particles import resume
from lightning_particles.execution.particle_state import load_own_checkpoint, on_cpu, own_checkpoint
from lightning_particles.lineage import Lineage, SwarmSpecies, build_layers
from lightning_particles.particles import ParamConfig
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.storage import named_tensors
from lightning_particles.relay import Relay
from lightning_particles.run import Run, world_of
from lightning_particles.settings import Settings, decode
from lightning_particles.support import ShardsParticles


class Results(Relay):
    _settings: Settings
    _run: Run | None = None
    _set_up = False
    # The population outside a fit, or on its way into one.
    _parked: resume.State | None = None
    # The population before the end hooks of an epoch that was cut short. A resumed run goes on with that epoch.
    _resume_point: resume.State | None = None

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

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        """Set switches and tags on the parameters under `name`, in every species that has such parameters."""
        changes = vars(ParamConfig(operational, clone, **tags))
        self.apply_param_config(lambda _, config: vars(config).update(changes), name)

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
        before = [(vars(config), dict(vars(config))) for table in tables for config in table.configs]
        try:
            for table in tables:
                table.apply_param_config(fn, name)
        except BaseException:
            for fields, saved in before:
                fields.clear()
                fields.update(saved)
            raise

    def get_param_id(self, parameter: nn.Parameter | str) -> int:
        """The id of a parameter in its species, given by its name or as the object in the model that was passed."""
        *others, last = self.species.values()
        for table in others:
            try:
                return table.get_param_id(parameter)
            except ValueError:
                continue
        return last.get_param_id(parameter)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Each species' best weights under `<species>.<key>`, whichever weights its face shows now."""
        state = super().state_dict(*args, **kwargs)
        for name, lineage in self._lineages.items():
            if (best := lineage.result) is not None:
                values = {
                    id(tensor): best.tensors[key] for key, tensor in named_tensors(lineage.face) if key in best.tensors
                }
                for key, tensor in lineage.face.state_dict(keep_vars=True).items():
                    if isinstance(tensor, Tensor) and id(tensor) in values:
                        state[f"{kwargs.get('prefix', '')}{name}.{key}"] = values[id(tensor)]
        return state

    def get_extra_state(self) -> dict[str, Any]:
        """This is how the result of a spawned fit reaches the launching process."""
        self._note_paths()
        scored = any(lineage.result for lineage in self._lineages.values())
        return {
            "mode": self._settings.mode,
            "best_species": self.best_species if scored else None,
            "best_fitness": self.best_fitness if scored else None,
            "species": {name: lineage.summary() for name, lineage in self._lineages.items()},
        }

    def set_extra_state(self, state: Any) -> None:
        if list(state["species"]) != list(self._lineages):
            raise ValueError(
                f"The checkpoint has the species {list(state['species'])}, but this swarm has {list(self._lineages)}; "
                "pass model= with the same names, in that order."
            )
        if state["mode"] != self._settings.mode:
            raise ValueError(f"The checkpoint was made with mode={state['mode']!r}; use the same mode.")
        # Inside a Trainer's run, the precision plugin sets the dtype and `on_load_checkpoint` the population.
        by_hand = not self._set_up
        for name, lineage in self._lineages.items():
            summary = state["species"][name]
            build_layers(lineage.face, summary["parameters"])
            lineage.load_summary(summary)
            if by_hand and summary["dtype"] != lineage.face.dtype:
                lineage.face.to(summary["dtype"])
        if by_hand:
            self._parked = self._resume_point = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """All ranks call this."""
        trainer, run = self.trainer, self._run
        if isinstance(trainer.strategy, ShardsParticles) and not trainer.strategy.ranks_are_together():
            return
        world = world_of(trainer)
        if run and run.started and not trainer.interrupted:
            run.refresh(scheduled=False)
            for each in run.species:
                each.colony.agree_on_path()
            checkpoint["state_dict"] = self.state_dict()
        population = None
        if "optimizer_states" in checkpoint:
            population = self._resume_point or (resume.export(run) if run and run.started else self._parked)
        if population is not None:
            population = resume.gather(population, world)
            resume.write_position(checkpoint, population)
        # The settings below take their place, and LightningCLI would mistake them for arguments.
        for key in (self.CHECKPOINT_HYPER_PARAMS_KEY, self.CHECKPOINT_HYPER_PARAMS_NAME):
            checkpoint.pop(key, None)
        faces = {name: own_checkpoint(lineage.face, trainer) for name, lineage in self._lineages.items()}
        checkpoint[files.KEY] = {
            "format": files.FORMAT,
            "settings": self._settings.encoded(),
            "faces": on_cpu(faces),
            "model_hyper_parameters": {name: each.hyperparameters() for name, each in self._lineages.items()},
            "population": population,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        files.check_format(checkpoint)
        saved = checkpoint[files.KEY]
        self.set_extra_state(checkpoint["state_dict"][files.SUMMARY])
        if self._run:
            resume.check_resumable(saved["population"], self._settings)
            resume.prepare(self._run, saved["population"])
        for name, lineage in self._lineages.items():
            load_own_checkpoint(lineage.face, None, saved["faces"][name])
        self._parked, self._resume_point = saved["population"], None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        *,
        model: LightningModule | Mapping[str, LightningModule] | None = None,
        weights_only: bool | None = True,
        strict: bool = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild a swarm, with its settings, its best and all its particles, on the CPU or on `map_location`.

        Args:
            model: A new instance of what was trained. A checkpoint is plain data, and holds no classes.
            overrides: Arguments of the constructor. To train on, pass your own functions and rules again.
        """
        if model is None:
            raise TypeError("load_from_checkpoint needs model=MyModel(...), because a checkpoint holds no classes.")
        checkpoint = files.read(checkpoint_path, weights_only)
        arguments = {name: decode(value) for name, value in checkpoint[files.KEY]["settings"].items()}
        if not isinstance(model, Mapping) and len(arguments["particles"]) == 1:
            model = dict.fromkeys(arguments["particles"], model)
        swarm = cls(model, **(arguments | overrides))
        swarm.load_state_dict(checkpoint["state_dict"], strict=strict)
        swarm.on_load_checkpoint(checkpoint)
        return swarm if map_location is None else swarm.to(map_location)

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
        scored = any(lineage.result for lineage in self._lineages.values())
        return self._best()[0] if scored else next(iter(self._lineages.values()))

    def _note_paths(self) -> None:
        for each in self._run.species if self._run and self._run.started else ():
            each.lineage.vectorized = each.colony.reason is None
