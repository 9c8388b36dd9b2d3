"""A swarm's `hparams`."""

from collections.abc import Sequence
from typing import Any

from lightning_particles.runtime.lightning import AttributeDict, LightningModule


class Hyperparameters(AttributeDict):
    """Lists the swarm's arguments, for loggers. A callback that asks for one of the model's by name gets that."""

    def __init__(self, values: Any = (), modules: Sequence[LightningModule] = ()) -> None:
        super().__init__(values)
        vars(self)["_modules"] = modules

    def take_use(self) -> bool:
        """Whether one of the model's was read since the last call."""
        return vars(self).pop("_was_used", False)

    def __missing__(self, key: str) -> Any:
        if not (owners := self._owners(key)):
            raise KeyError(key)
        vars(self)["_was_used"] = True
        return owners[0][key]

    def __setitem__(self, key: str, value: Any) -> None:
        for owner in (owners := self._owners(key)):
            owner[key] = value
        if not owners:
            super().__setitem__(key, value)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or bool(self._owners(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def _owners(self, key: str) -> list[Any]:
        modules = () if super().__contains__(key) else vars(self).get("_modules", ())
        return [module.hparams for module in modules if key in module.hparams]
