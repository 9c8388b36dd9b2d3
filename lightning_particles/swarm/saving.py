"""Saving and loading a swarm."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from lightning_particles.fit import resume
from lightning_particles.fit.face import build_layers
from lightning_particles.fit.fit import world_of
from lightning_particles.fit.settings import decode
from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.seat import unseat
from lightning_particles.replica.state import load_own_checkpoint, on_cpu, own_checkpoint
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.swarm import checkpoint as files
from lightning_particles.swarm.refusals import ShardsParticles
from lightning_particles.swarm.results import Results


class Persistence(Results):
    # Whether a Trainer is between `setup` and `teardown`.
    _set_up = False
    # The population before the end hooks of an epoch that was cut short. A resumed run goes on with that epoch.
    _resume_point: resume.State | None = None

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
        scored = self._has_best()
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

    def _park(self) -> None:
        """Keep the population as plain data, and let go of everything that belongs to the Trainer."""
        if self._run and self._run.started:
            self._note_paths()
            self._parked = resume.export(self._run)
        if self._run:
            self._run.close()
        self._run, self._set_up = None, False
        for lineage in self._lineages.values():
            lineage.table.roles = None
            unseat(lineage.face)

    def __getstate__(self) -> dict[str, Any]:
        if self._set_up and self.trainer.state.status == "running":
            raise RuntimeError("A SwarmModule cannot be copied while it runs; use best_module() or particle(i).")
        self._park()
        return super().__getstate__()
