"""The hooks that a swarm passes to a main model: set-up, loaders, validation, test and predict."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torchmetrics import Metric

from lightning_particles.fit.fold_feed import FoldFeed
from lightning_particles.fit.fold_validation import as_mean, mean_logs
from lightning_particles.fit.state import SwarmState
from lightning_particles.fitness.batches import FitnessBatch, every_validation_batch
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.replica.main_model import MainModel
from lightning_particles.replica.trainer_proxy import Entry, TrainerProxy
from lightning_particles.replica.uses import StepEdits
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import (
    TRANSFER_HOOKS,
    VALIDATION_BATCH_HOOKS,
    VALIDATION_HOOKS,
    LightningModule,
    overrides,
    takes_batch_idx,
)
from lightning_particles.runtime.patches import alone, never_distributed
from lightning_particles.runtime.process import console
from lightning_particles.swarm.views import Spy
from lightning_particles.sync.frequency import READS

# Lightning does other things when a module lacks these, so the swarm has each only if the user's model does.
_DATA_HOOKS = ("val_dataloader", "test_dataloader", "predict_dataloader", *TRANSFER_HOOKS)
_OPTIONAL_HOOKS = (
    *("validation_step", "test_step", "on_validation_model_train", "on_test_model_train"),
    *("prepare_data", "configure_model"),
)

ModuleT = TypeVar("ModuleT", bound=LightningModule)


class Relay:
    """Every rank logs the same values: it runs all batches on the same weights, or `split_evaluation` joins them.

    Attributes:
        evaluated: The main model that is being validated, tested or asked for predictions.
    """

    def __init__(self, swarm: LightningModule, state: SwarmState) -> None:
        self._swarm, self._state = swarm, state
        # The batches of the running validation, by loader and index, and the metric objects that it logged.
        self._batches: set[tuple[int | None, int]] = set()
        self._metrics: list[Metric] = []
        self._fold_means: dict[str, float] | None = None
        self.evaluated: MainModel | None = None
        for hook in _DATA_HOOKS:
            if overrides(state.modules[0], hook):
                vars(swarm)[hook] = partial(self._on_first, hook)
        for hook in _OPTIONAL_HOOKS:
            if not any(overrides(module, hook) for module in state.modules):
                vars(swarm)[hook] = None

        if state.settings.folds and self._validates():
            vars(swarm)["val_dataloader"] = partial(self._held_out)

    def validate_on_folds(self) -> None:
        """Before Lightning checks what a fit has to validate on."""
        source, swarm = lightning.validation_source(self._swarm.trainer), self._swarm
        if self._validates():
            in_model = overrides(self._state.modules[0], "val_dataloader")
            if (in_model if source.instance is swarm else source.is_defined()) and swarm.trainer.is_global_zero:
                console.info("Each fold is validated on its held-out rows, so the validation loader is not used.")
            source.instance = swarm

    def attach_proxies(self) -> None:
        trainer, self.evaluated = self._swarm.trainer, None
        for main in self._state.every_main:
            TrainerProxy(
                trainer, main.module, trainer.is_global_zero and main.name in self._state.mains
            ).publish = self._log

    def main_of(self, species: str) -> MainModel:
        """Of its architectures, the one that is being evaluated, or else the best so far."""
        if self.evaluated and self._state.species_of(self.evaluated.name) == species:
            return self.evaluated
        return self._state.leading_main(species)

    def owners(self, name: str) -> list[LightningModule]:
        """The main models' modules that have such a member. The one that answers for them comes first."""
        found = [each for each in self._state.modules if hasattr(each, name)]
        if len(found) > 1:
            first = self.evaluated or self.main_of(next(iter(self._state.sources)))
            found.sort(key=lambda each: each is not first.module)
        return found

    def on_all(self, hook: str, *args: Any) -> None:
        with alone(self._swarm.trainer):
            for main in self._state.every_main:
                getattr(main.module, hook)(*args)

    def on_evaluated(self, hook: str, *args: Any) -> Any:
        self.evaluated = self.evaluated or self._enter()
        fit, module = self._state.fit, self.evaluated.module
        sync = fit.sync.of(self.evaluated) if fit and overrides(module, hook) else None
        # A watch of every step would be slow. One is enough, and none if scoring has shown what the step does.
        is_first_step = hook == "validation_step" and len(self._batches) == 1
        is_unknown = sync and is_first_step and sync.group.validation_step == StepEdits.UNKNOWN
        if hook not in (*VALIDATION_HOOKS, *VALIDATION_BATCH_HOOKS) and not is_unknown:
            sync = None
        with alone(self._swarm.trainer), sync.watching_hook(hook) if sync else nullcontext():
            return getattr(module, hook)(*args)

    def begin(self, hook: str) -> None:
        self.evaluated = self._enter()
        self._swarm.eval()
        self.on_evaluated(hook)

    def step(self, hook: str, batch: Any, batch_idx: int, *loader: int) -> Any:
        assert self.evaluated is not None
        self.note_batch(loader[0] if loader else None, batch_idx)
        index = (batch_idx,) if takes_batch_idx(getattr(self.evaluated.module, hook)) else ()
        return self.on_evaluated(hook, batch, *index, *loader)

    def note_batch(self, loader: int | None, batch_idx: int) -> None:
        self._batches.add((loader, batch_idx))

    def note_metric(self, metric: Metric) -> None:
        """It is being logged. Lightning computes it later, outside `alone`."""
        for part in metric.modules():
            if hasattr(part, "distributed_available_fn"):
                vars(part)["distributed_available_fn"] = never_distributed
        if not any(each is metric for each in self._metrics):
            self._metrics.append(metric)

    def end(self, hook: str) -> None:
        """What the hooks changed on the main model, such as a history or a loss weight, is for every particle."""
        self.on_evaluated(hook)
        self._fold_means = None
        main, fit, self.evaluated = self.evaluated, self._state.fit, None
        assert main is not None
        if fit:
            for metric in self._metrics:  # Lightning would do so only later
                metric.reset()
            fit.end_validation(main, self._validated_batches)

    def train(self, hook: str) -> None:
        self._swarm.train()
        self.on_all(hook)

    def _enter(self) -> MainModel:
        """During a fit the current leader is evaluated; otherwise the best."""
        self._batches, self._metrics, self._fold_means = set(), [], None
        if (fit := self._state.fit) is None:
            return self._state.show_best()
        main = fit.start_validation()
        if isinstance(fit.feed, FoldFeed):  # in the sanity check there are no islands yet
            self._fold_means = mean_logs([each for each in fit.islands if each.main is main], fit.feed)
        seed_all(derive(fit.feed.seed, "evaluation", fit.trainer.global_step), self._swarm.device)
        return main

    def _validated_batches(self) -> Iterator[FitnessBatch]:
        trainer = self._swarm.trainer
        batches = every_validation_batch(trainer, lightning.validation_loaders(trainer))
        return islice((each for each in batches if (each.loader, each.index) in self._batches), len(self._batches))

    def _validates(self) -> bool:
        return any(overrides(module, "validation_step") for module in self._state.modules)

    def _held_out(self) -> Any:
        fit = self._state.fit
        return fit.feed.held_out(0) if fit and isinstance(fit.feed, FoldFeed) else self._on_first("val_dataloader")

    def _on_first(self, hook: str, *args: Any) -> Any:
        """Data comes from the first species."""
        module, fit = self._state.modules[0], self._state.fit
        with alone(self._swarm.trainer):
            if fit and hook in TRANSFER_HOOKS and not self.evaluated and not fit.sync.has_learned(READS):
                if hook not in vars(module):
                    return getattr(type(module), hook)(Spy(module, partial(fit.sync.learn, READS)), *args)
                fit.sync.learn(READS)
            return getattr(module, hook)(*args)

    def _log(self, entry: Entry) -> None:
        if self._fold_means is not None:
            if entry.metric is not None:
                self.note_metric(entry.metric)
            entry = as_mean(entry, self._fold_means)
        if entry.metric is None:
            fit, main = self._state.fit, self.evaluated
            group = fit.group(main.name) if fit and main else None
            rates = group and group.followed.logged_rates(group.shown.optimizers, entry.name, entry.value)
            self._swarm.log(entry.name, rates[0] if rates else entry.value, **entry.options)
            return
        self.note_metric(entry.metric)
        self._swarm.log(entry.name, entry.metric, metric_attribute=entry.metric_path, **entry.options)


def relays_evaluation(kind: type[ModuleT]) -> type[ModuleT]:
    """Give a class the hooks of validation, test and predict, each as a call of its `_relay`."""

    def add(hook: str, method: Callable[..., Any]) -> None:
        # Lightning looks for `dataloader_idx` in the signature, and then passes it by position.
        def relayed(self: Any, *args: Any, dataloader_idx: None = None) -> Any:
            return method(self._relay, hook, *args)

        setattr(kind, hook, relayed)

    for stage in ("validation", "test", "predict"):
        add(f"on_{stage}_model_eval", Relay.begin)
        add(f"{stage}_step", Relay.step)
        for event in ("start", "epoch_start", "epoch_end", "batch_start", "batch_end"):
            add(f"on_{stage}_{event}", Relay.on_evaluated)
    for hook in ("on_test_end", "on_predict_end"):  # that of validation has to precede `ModelCheckpoint`
        add(hook, Relay.end)
    for hook in ("on_validation_model_train", "on_test_model_train"):
        add(hook, Relay.train)
    return kind
