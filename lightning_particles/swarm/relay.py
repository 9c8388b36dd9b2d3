"""The hooks that a swarm passes to a face: set-up, loaders, validation, test and predict."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_particles.fit.face import Lineage
from lightning_particles.replica.seat import Entry, Seat, alone, never_distributed, overrides, takes_batch_idx
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.swarm.refusals import TRANSFER_HOOKS

# Lightning does other things when a module lacks these, so the swarm has each only if the user's model does.
_DATA_HOOKS = ("val_dataloader", "test_dataloader", "predict_dataloader", *TRANSFER_HOOKS)
_OPTIONAL_HOOKS = (
    *("validation_step", "test_step", "on_validation_model_train", "on_test_model_train"),
    *("prepare_data", "configure_model"),
)


def _to_shown(hook: str) -> Callable[..., Any]:
    # Lightning looks for `dataloader_idx` in the signature, and then passes it by position.
    def relayed(self: Relay, *args: Any, dataloader_idx: None = None) -> Any:
        return self._on_face(hook, *args)

    return relayed


class Relay(LightningModule):
    """Every rank runs all batches on the same weights, so every rank logs the same values."""

    _lineages: dict[str, Lineage]
    _evaluated: Lineage | None = None

    def _enter_evaluation(self) -> Lineage:
        """Load the weights to evaluate into their species' face."""
        raise NotImplementedError

    def _leave_evaluation(self, lineage: Lineage) -> None:
        raise NotImplementedError

    def _mirror_hooks(self) -> None:
        faces = [lineage.face for lineage in self._lineages.values()]
        for hook in _DATA_HOOKS:
            if overrides(faces[0], hook):
                vars(self)[hook] = partial(Relay._on_first_face, self, hook)
        for hook in _OPTIONAL_HOOKS:
            if not any(overrides(face, hook) for face in faces):
                vars(self)[hook] = None

    def _on_first_face(self, hook: str, *args: Any) -> Any:
        """Data comes from the first species."""
        with alone(self.trainer):
            return getattr(next(iter(self._lineages.values())).face, hook)(*args)

    def _seat_faces(self) -> None:
        for lineage in self._lineages.values():
            Seat(self.trainer, lineage.face, self.trainer.is_global_zero).publish = self._log_entry

    def _log_entry(self, entry: Entry) -> None:
        if entry.metric is None:
            self.log(entry.name, entry.value, **entry.options)
        else:
            # Lightning computes it later, outside `alone`.
            for part in entry.metric.modules():
                if hasattr(part, "distributed_available_fn"):
                    vars(part)["distributed_available_fn"] = never_distributed
            self.log(entry.name, entry.metric, metric_attribute=entry.metric_path, **entry.options)

    def _on_face(self, hook: str, *args: Any) -> Any:
        self._evaluated = self._evaluated or self._enter_evaluation()
        with alone(self.trainer):
            return getattr(self._evaluated.face, hook)(*args)

    def _on_all_faces(self, hook: str, *args: Any) -> None:
        with alone(self.trainer):
            for lineage in self._lineages.values():
                getattr(lineage.face, hook)(*args)

    def _step(self, hook: str, batch: Any, batch_idx: int, dataloader_idx: int | None) -> Any:
        assert self._evaluated is not None
        index = (batch_idx,) if takes_batch_idx(getattr(self._evaluated.face, hook)) else ()
        return self._on_face(hook, batch, *index, *(() if dataloader_idx is None else (dataloader_idx,)))

    def _begin(self, hook: str) -> None:
        self._evaluated = self._enter_evaluation()
        self.eval()
        self._on_face(hook)

    def _end(self, hook: str) -> None:
        self._on_face(hook)
        assert self._evaluated is not None
        self._leave_evaluation(self._evaluated)
        self._evaluated = None

    def prepare_data(self) -> None:
        self._seat_faces()
        self._on_all_faces("prepare_data")

    def configure_model(self) -> None:
        self._on_all_faces("configure_model")

    def on_validation_model_eval(self) -> None:
        self._begin("on_validation_model_eval")

    def on_test_model_eval(self) -> None:
        self._begin("on_test_model_eval")

    def on_predict_model_eval(self) -> None:
        self._begin("on_predict_model_eval")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Any:
        return self._step("validation_step", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Any:
        return self._step("test_step", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Any:
        return self._step("predict_step", batch, batch_idx, dataloader_idx)

    def on_test_end(self) -> None:
        self._end("on_test_end")

    def on_predict_end(self) -> None:
        self._end("on_predict_end")

    def on_validation_model_train(self) -> None:
        self.train()
        self._on_all_faces("on_validation_model_train")

    def on_test_model_train(self) -> None:
        self.train()
        self._on_all_faces("on_test_model_train")


for _stage in ("validation", "test", "predict"):
    for _event in ("start", "epoch_start", "epoch_end", "batch_start", "batch_end"):
        setattr(Relay, f"on_{_stage}_{_event}", _to_shown(f"on_{_stage}_{_event}"))
