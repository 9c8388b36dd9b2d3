"""What a swarm holds between fits, and what it can tell from that without a collective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_particles.fit.fit import Fit
from lightning_particles.fit.layout import Record, arrange
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.particles.config import ParamConfig
from lightning_particles.particles.species import undone_on_error
from lightning_particles.population.candidate import Candidate
from lightning_particles.replica.main_model import Face
from lightning_particles.replica.table import setting
from lightning_particles.search.origin import Origin, Variant


class Results:
    """The faces and the islands' records, and the particles wherever they are.

    Args:
        registry: The swarm's submodules, which are the faces' modules.

    Attributes:
        faces: By name, which is that of the species unless it has `variants`.
        modules: Theirs.
        fit: The one that is running.
        parked: The population outside a fit, or on its way into one.
        resume_point: See `Fit`.
        fits: How many have begun to train. Each has random numbers of its own.
    """

    def __init__(self, models: Mapping[str, Any], settings: Settings, registry: dict[str, Any]) -> None:
        self.settings, self._registry = settings, registry
        self.origins = {name: Origin(name, model, settings.search) for name, model in models.items()}
        self.faces: dict[str, Face] = {}
        self.variants: dict[str, Variant] = {}
        self.modules: list[Any] = []
        self.records: list[Record] = []
        for name, origin in self.origins.items():
            self.set_faces(name, [origin.face], [])
            self.set_records(name, arrange(name, [name], settings.particles[name], settings.islands))
        self.fit: Fit | None = None
        self.parked: Saved | None = None
        self.resume_point: Saved | None = None
        self.fits = 0
        self.why_unscored = "call Trainer.fit, or load a checkpoint, first"
        self._copy: tuple[Candidate, Any] | None = None

    def species_of(self, face: str) -> str:
        return self.variants[face].species if face in self.variants else face

    def faces_of(self, species: str) -> list[str]:
        return [name for name in self.faces if self.species_of(name) == species]

    def records_of(self, species: str) -> list[Record]:
        return [each for each in self.records if each.species == species]

    @property
    def every_face(self) -> list[Face]:
        """With those that only serve to build others."""
        return list(dict.fromkeys([*self.faces.values(), *(each.face for each in self.origins.values())]))

    def set_faces(self, species: str, faces: Sequence[Face], variants: Sequence[Variant]) -> None:
        for name in self.faces_of(species):
            self.retire(name)
        if variants:
            self.origins[species].face.module.cpu()
        self.variants |= {face.name: variant for face, variant in zip(faces, variants, strict=False)}
        joined = sorted(
            [*self.faces.values(), *faces], key=lambda each: list(self.origins).index(self.species_of(each.name))
        )
        self.faces = {face.name: face for face in joined}
        self.modules[:] = [face.module for face in joined]
        for name in [each for each in self._registry if each.partition("#")[0] in self.origins]:
            del self._registry[name]
        self._registry.update({face.name: face.module for face in joined})

    def retire(self, face: str) -> None:
        """It stays a submodule until the fit ends, since callbacks may count on the swarm's parameters."""
        del self.faces[face]
        self.variants.pop(face, None)
        self.modules[:] = [each.module for each in self.faces.values()]

    @property
    def retired(self) -> list[str]:
        return [name for name in self._registry if name not in self.faces and name.partition("#")[0] in self.origins]

    def set_records(self, species: str, records: Sequence[Record]) -> None:
        others = [each for each in self.records if each.species != species]
        self.records[:] = sorted([*others, *records], key=lambda each: list(self.origins).index(each.species))

    @property
    def started(self) -> Fit | None:
        """The running fit, once its particles have been scored."""
        return self.fit if self.fit and self.fit.started else None

    @property
    def scored(self) -> bool:
        return bool(self.bests())

    def bests(self, where: Callable[[Record], bool] = bool) -> list[tuple[Face, Candidate]]:
        """Each island's, the fittest first."""
        results = [(each.face, each.champion.result) for each in self.records if each.count and where(each)]
        return sorted(((self.faces[face], best) for face, best in results if best), key=lambda pair: pair[1].cost)

    def best_of(self, face: str) -> Candidate | None:
        return next((best for _, best in self.bests(lambda record: record.face == face)), None)

    def best(self, species: str | None = None) -> tuple[Face, Candidate]:
        if species is not None and species not in self.origins:
            raise ValueError(f"species={species!r} is not in this swarm; use one of {list(self.origins)}.")
        if not (scored := self.bests(lambda record: species in (None, record.species))):
            raise RuntimeError(f"No particle has been scored yet; {self.why_unscored}.")
        return scored[0]

    def leading_face(self, species: str) -> Face:
        """That of the species' best shape so far."""
        scored = self.bests(lambda record: record.species == species)
        return scored[0][0] if scored else self.faces[self.faces_of(species)[0]]

    def show_best(self) -> Face:
        """Outside a fit. Before any, that is the first species as it was passed."""
        for name, face in self.faces.items():
            face.show_result(self.best_of(name))
        return self.best()[0] if self.scored else next(iter(self.faces.values()))

    def predictor(self) -> Any:
        """A module that holds the best. During a fit the faces are busy, so it is a copy."""
        if not self.fit:
            return self.show_best().module
        if not self.scored:
            return self.modules[0]
        face, best = self.best()
        if self._copy is None or self._copy[0] is not best:
            self._copy = best, face.copy(best.tensors, best.attributes)
        return self._copy[1].train(face.module.training)

    def local_particles(self) -> list[int]:
        if self.fit:
            return [index for stepper in self.fit.steppers for index in stepper.group.indices]
        return sorted(self.parked["particles"]) if self.parked else []

    def particle(self, index: int) -> Any:
        if index not in self.local_particles():
            raise IndexError(
                f"index={index!r} is not among this process's particles, {self.local_particles()}; use one of "
                "local_particles during or after a fit, or load a checkpoint, which has them all."
            )
        if self.fit:
            stepper = next(each for each in self.fit.steppers if index in each.group.indices)
            name, group = stepper.name, stepper.group
            with stepper.as_particles():
                saved, shared = group.read(index - group.indices.start), group.storage.shared
        else:
            assert self.parked is not None
            name = [name for name, each in self.parked["species"].items() for _ in range(each["count"])][index]
            saved, shared = self.parked["particles"][index], self.parked["species"][name]["shared"]
        changes = saved["attributes"] | saved.get("reported", {})
        return self.faces[name].copy(saved["tensors"] | shared, changes, saved["module"])

    def note_paths(self) -> None:
        for stepper in self.started.steppers if self.started else ():
            stepper.group.face.vectorized = stepper.together

    def population(self) -> Saved | None:
        """What a checkpoint holds of this rank's particles."""
        if fit := self.started:
            return fit.resume_point or fit.export()
        return self.resume_point or self.parked

    def park(self) -> None:
        """Keep the population as plain data, and let go of everything that belongs to the Trainer."""
        if fit := self.started:
            self.note_paths()
            self.parked, self.resume_point = fit.export(), fit.resume_point
        if self.fit:
            self.fit.close()
        self.fit = self._copy = None
        for name in self.retired:
            del self._registry[name]
        for face in self.every_face:
            face.leave_fit()

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None) -> None:
        tables, errors = [], []
        for face in self.faces.values():
            try:
                face.table.select(name)
                tables.append(face.table)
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
        late = not final and any(face.builds_late for face in self.faces.values())
        for name, options in configs.items():
            edit = setting(**options)
            if not late:
                self.apply_param_config(edit, name)
        return dict(configs) if late else {}
