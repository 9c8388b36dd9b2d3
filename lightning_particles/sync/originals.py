"""The models that the user passed never train, but they share objects, such as a global config, with the program."""

from collections.abc import Iterable, Sequence

from lightning_particles.replica import attributes
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.state import State
from lightning_particles.sync.group_sync import GroupSync
from lightning_particles.vmap.snapshot import PartialSnapshot


class Originals:
    """What a callback changes in their attributes, by whichever way, changes in every copy."""

    def __init__(self, mains: Sequence[MainModel]) -> None:
        models = {id(each): each for main in mains for each in main.table.originals()[-1:]}.values()
        self._noted = {model: (PartialSnapshot(model), attributes.changes(model, {})) for model in models}

    def pass_on_edits(self, syncs: Iterable[GroupSync]) -> None:
        """Every rank runs the same callbacks, so this needs no collective."""
        for model, (snapshot, before) in self._noted.items():
            if snapshot.changed() is None:
                continue
            changes = State(attributes=attributes.without_modes(attributes.changes(model, before)))
            self._noted[model] = PartialSnapshot(model), attributes.changes(model, {})
            for group in (each.group for each in syncs if model in each.group.main.table.originals() and changes):
                with group.as_particles():
                    for module in (group.main.module, *group.particles.modules):
                        changes.write(module)
                group.main.accept(changes)
