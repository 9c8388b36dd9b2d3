"""Lightning's loop of validation or test, with its batches chosen from outside. All its private names are here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from torchmetrics import Metric

from lightning_particles.runtime import pytorch
from lightning_particles.runtime.lightning import CombinedLoader, Trainer, extract_batch_size
from lightning_particles.runtime.namespaces import as_new


@dataclass(frozen=True)
class Logged:
    """One call of `log`. For a metric, `metric` is its path in the model, and `value` its result on that batch."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    metric: str | None = None


class EvaluationLoop:
    def __init__(self, trainer: Trainer, loop: Any) -> None:
        self._trainer, self._loop = trainer, loop

    @classmethod
    def all_of(cls, trainer: Trainer) -> list["EvaluationLoop"]:
        loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        return [cls(trainer, loop) for loop in loops]

    @property
    def loaders(self) -> CombinedLoader:
        return as_new(self._loop._combined_loader)

    @contextmanager
    def driven_by(self, run: Callable[[], None]) -> Iterator[None]:
        """In the block, the loop calls `run` between its start and end hooks, in place of reading its loaders."""
        loop = self._loop

        def reset() -> None:
            combined = loop._combined_loader
            loaders = combined.flattened
            combined.flattened = [()] * len(loaders)  # or their workers would start for nothing
            try:
                type(loop).reset(loop)
                combined.reset()
            finally:
                combined.flattened = loaders
            loop._data_fetcher = _Fetcher(loop, run)

        loop.reset = reset
        try:
            yield
        finally:
            del loop.reset
            if isinstance(loop._data_fetcher, _Fetcher):
                loop._data_fetcher = None

    def step(self, batch: Any, batch_idx: int, loader: int) -> None:
        """Transfer a batch, and run the step with its hooks and callbacks."""
        self._loop._evaluation_step(batch, batch_idx, loader, None)

    def close_loader(self) -> None:
        """Compute what was logged for a loader. Lightning does that itself for the last."""
        self._loop._store_dataloader_outputs()

    @contextmanager
    def holding_logs(self, loader: int, paths: dict[int, str]) -> Iterator[list[Logged]]:
        """What the block logs goes to the list. `paths` has the model's metrics by id; any other is passed on."""
        loop, results = self._loop, self._loop._results
        held: list[Logged] = []

        def log(hook: str, name: str, value: Tensor | Metric, **options: Any) -> None:
            if isinstance(value, Metric) and id(value) not in paths:
                type(results).log(results, hook, name, value, **options)
                return
            options = {key: each for key, each in options.items() if not key.startswith("sync_dist")}
            if isinstance(value, Metric):
                held.append(Logged(hook, name, vars(value)[pytorch.FORWARD_CACHE], options, paths[id(value)]))
                return
            reduction = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
            if options["batch_size"] is None and options["on_epoch"] and reduction in ("mean", "avg"):
                options["batch_size"] = extract_batch_size(results.batch)
            held.append(Logged(hook, name, value.detach(), options))

        seen = loop._seen_batches_per_dataloader[loader]
        results.log = log
        try:
            yield held
        finally:
            del results.log
            loop._seen_batches_per_dataloader[loader] = seen

    def log_batch(self, calls: list[Logged], loader: int, shown: int | None, find: Callable[[str], Metric]) -> None:
        """Log as if this rank had run the batch. `shown` is the `dataloader_idx` that its hooks got."""
        loop, connector = self._loop, self._trainer._logger_connector
        connector.on_batch_start(None, shown)
        for call in calls:
            value = call.value
            if call.metric is not None:
                value = find(call.metric)
                vars(value)[pytorch.FORWARD_CACHE] = call.value
            loop._results.log(call.hook, call.name, value, **call.options)
        connector.on_batch_end()
        if not self._trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1


@dataclass
class _Fetcher:
    """The loop asks it for a first batch. By the time it says that there is none, all have run."""

    loop: Any
    run: Callable[[], None]

    def __next__(self) -> NoReturn:
        self.run()
        self.loop.batch_progress.is_last_batch = True
        raise StopIteration

    def teardown(self) -> None:
        pass
