"""`SwarmModule`: its arguments, what users ask of it, and Lightning's hooks, each of which passes the work on."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict

import torch
from torch import Tensor, nn

from lightning_particles.checkpoint import files, saving
from lightning_particles.checkpoint.best import saved_arguments
from lightning_particles.data.folds import Folds, FoldsArgument
from lightning_particles.data.ranks import as_real_rank, evaluating_on_all_data
from lightning_particles.fit import architectures
from lightning_particles.fit.beginning import AtTrainStart, begin
from lightning_particles.fit.feed import Feed, world_of
from lightning_particles.fit.fit import Fit
from lightning_particles.fit.fold_feed import FoldFeed
from lightning_particles.fit.settings import Settings, decode, default_interval, per_species, species_of
from lightning_particles.fit.start import Draws
from lightning_particles.fit.state import SwarmState
from lightning_particles.fit.table import ranked
from lightning_particles.particles.config import ParamConfig
from lightning_particles.population.keys import derive, kept_random_state
from lightning_particles.replica.loss_scale import scaled_by_teams
from lightning_particles.replica.table import SwarmSpecies, setting
from lightning_particles.rules import PSO, SwarmRule
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import Callback, LightningModule, TorchCheckpointIO, Trainer
from lightning_particles.runtime.namespaces import (
    CALLBACKS,
    EitherCallback,
    EitherModule,
    OldModule,
    both,
    inherit_hooks_from,
    let_wrapped_models_keep_their_hparams,
)
from lightning_particles.runtime.trees import as_python
from lightning_particles.search.distributions import Distribution, as_given
from lightning_particles.search.factory import Finish
from lightning_particles.search.history import schedule
from lightning_particles.search.written import Ends, search_of
from lightning_particles.swarm import refusals
from lightning_particles.swarm.dispatch import Dispatcher
from lightning_particles.swarm.facades import Facades
from lightning_particles.swarm.findings import YIELDING_NAMES, Findings
from lightning_particles.swarm.hyperparameters import Hyperparameters
from lightning_particles.swarm.relay import Relay, relays_evaluation
from lightning_particles.swarm.search_board import SearchBoard
from lightning_particles.swarm.split_evaluation import split_evaluation
from lightning_particles.swarm.terminal import Terminal
from lightning_particles.sync.frequency import ACTS

Builder = Callable[..., Any]
if TYPE_CHECKING:
    Models: TypeAlias = LightningModule | OldModule | Builder | Mapping[str, LightningModule | OldModule | Builder]
else:  # a config's parser would try every mistake as a function too
    Models: TypeAlias = LightningModule | OldModule | Mapping[str, LightningModule | OldModule]


class _PSOArguments(TypedDict):
    """What a config gives as the rule if it leaves out the class."""

    init_args: dict[str, Any]


# PSO is named so that a stock LightningCLI gives it the arguments that come without a class.
_Rule: TypeAlias = Literal["auto"] | SwarmRule | None
Rules: TypeAlias = _Rule | PSO | Mapping[str, _Rule] | _PSOArguments
# A species may be called so, since it could before the swarm had these members.
_LATER_NAMES = ("results", "best_schedule", "ensemble", *YIELDING_NAMES)
_NEVER_PASSED_ON = lightning.FRAMEWORK_ATTRIBUTES | {lightning.HPARAMS}
let_wrapped_models_keep_their_hparams()


@relays_evaluation
class SwarmModule(Findings, EitherModule):
    """Trains a population of copies of an unmodified LightningModule, with gradient steps and swarm steps in turn.

    Args:
        model: The module to train, or several by species name. It is copied, and left untouched. A class or
            function that takes the searched names and returns the module will do too.
        particles: The size of each species, or a size for each name.
        islands: Splits each species into that many parts, between which weights never mix.
        folds: Cross-validates on the training loader's data set: a number, a splitter of scikit-learn, or a list of
            (train rows, held-out rows). Each fold has `particles`, and a setting's fitness is its mean over them.
        team_size: How many consecutive particles pool their gradients at the start, and so are one model. None
            leaves that to ``rule="auto"``, and is 1 under any other rule.
        rule: How a swarm step moves the particles, or a rule for each name. "auto" picks `Halving` where gradients
            can be pooled, and otherwise `PSO`. None leaves the particles independent.
        every_n_steps: The optimizer steps between swarm steps. The default is 50; 1 with ``gradient=False``; and
            under `Halving` a twenty-fourth of the fit.
        fitness: A name that validation logs, or ``fn(module, batch)``. The default is the validation loss.
        mode: Whether a lower or a higher fitness is better.
        fitness_batches: How many batches a scoring uses; None for all.
        gradient: False takes swarm steps alone, which need no optimizer and no data.
        init: How particles start: "perturb", "copy", "reset", "uniform", or ``fn(module, index)`` editing in place.
        batches: "own" gives each particle its own shuffle of the training set, and "shared" gives all the same
            batches. With "split" they divide each epoch, and the ranks divide validation and test, as under DDP.
        search: Hyperparameters that each particle carries: the model's arguments or attributes, or settings of its
            optimizer. A list stands for a `Choice`.
        start: Values that are tried first, as in ``[{"lr": 1e-3}]``. A name that is left out is drawn. The model's own
            values are tried too, if they all lie in their ranges.
        architectures: How many combinations of the names that set the architecture are tried. None follows the
            number of particles.
        param_config: Switches and tags by parameter name or glob, as for ``set_param_config``.
        execution: "auto" vectorizes where a trial shows that this gives the loop's result. "compiled" also
            traces the step and compiles it.
        chunk_size: How many particles run at once, in steps and scoring. None picks from the memory that is free.
        seed: Keys all randomness. None follows ``seed_everything``.
    """

    def __init__(
        self,
        model: Models,
        particles: int | Mapping[str, int] = 8,
        *,
        islands: int = 1,
        folds: FoldsArgument = None,
        team_size: int | None = None,
        rule: Rules = "auto",
        every_n_steps: int | None = None,
        fitness: str | Callable[[Any, Any], Any] | None = None,
        mode: Literal["min", "max"] = "min",
        fitness_batches: int | None = 16,
        gradient: bool = True,
        init: Literal["perturb", "copy", "reset", "uniform"] | Callable[[Any, int], object] = "perturb",
        batches: Literal["own", "shared", "split"] = "own",
        search: Mapping[str, Distribution | list[Any] | Ends] | None = None,
        start: list[dict[str, Any]] | None = None,
        architectures: int | None = None,
        param_config: Mapping[str, Mapping[str, Any]] | None = None,
        execution: Literal["auto", "compiled", "vectorized", "loop"] = "auto",
        chunk_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        models = species_of(as_python(model))
        given = as_python(rule)
        if isinstance(given, dict) and list(given) == ["init_args"] != list(models):
            given = PSO(**given["init_args"])
        rules = per_species("rule", given, list(models))
        self._settings = Settings(
            particles=per_species("particles", as_python(particles), list(models)),
            rule=rules,
            every_n_steps=default_interval(rules, gradient) if every_n_steps is None else every_n_steps,
            fitness=fitness,
            mode=mode,
            fitness_batches=fitness_batches,
            gradient=gradient,
            init=init,
            batches=batches,
            search={} if search is None else search_of(as_python(search), models.values()),
            start=as_python(start),
            architectures=architectures,
            execution=execution,
            chunk_size=chunk_size,
            seed=seed,
            islands=islands,
            team_size=team_size,
            folds=None if folds is None else Folds(as_python(folds)),
        )
        for name in models:
            if isinstance(models[name], SwarmModule):
                raise TypeError("model is already a SwarmModule; pass the plain model, or its best_module().")
            if hasattr(self, name) and name not in _LATER_NAMES:
                raise ValueError(f"The species name {name!r} is an attribute of every SwarmModule; choose another.")
        self._state = state = SwarmState(models, self._settings, self._modules)
        if len({each.automatic_optimization for each in state.modules}) > 1:
            raise ValueError(
                "The species in model mix automatic and manual optimization; fit the two kinds separately."
            )
        self._keep_untrained(models)
        self._relay = Relay(self, state)
        self._seed = _global_seed() if seed is None else int(seed)
        self._on_leaving = ExitStack()  # undoes what a run did to the Trainer and the process
        self._feed: Feed | None = None
        self._dispatcher: Dispatcher | None = None
        self._stage = "fit"
        self._draws: Draws = {}
        self._at_train_start: AtTrainStart | None = None
        self._set_up = False  # whether a Trainer is between `setup` and `teardown`
        shown = self._settings.hyperparameters()
        for name, main in state.mains.items():
            own = {key: value for key, value in main.module.hparams.items() if isinstance(value, int | float | str)}
            shown |= {
                f"{name}/{key}": value
                for key, value in own.items()
                if key[:1] != "_" and key not in self._settings.search
            }
        self.automatic_optimization = state.modules[0].automatic_optimization or not gradient
        self.prepare_data_per_node = state.modules[0].prepare_data_per_node
        self._late_configs = state.configure(as_python(param_config) or {}, final=False)
        lightning.set_hyperparameters(self, shown)
        self.__dict__[lightning.HPARAMS] = Hyperparameters(shown, state.modules)

    @property
    def species(self) -> Mapping[str, SwarmSpecies]:
        """Each species' table of parameter configs, by name. A single model is the species `"model"`."""
        return MappingProxyType({name: self._state.leading_main(name).table for name in self._state.sources})

    @property
    def best_fitness(self) -> float:
        return self._settings.sign * self._state.best()[1].cost

    @property
    def best_species(self) -> str:
        return self._state.species_of(self._state.best()[0].name)

    @property
    def best_hyperparameters(self) -> dict[str, Any]:
        """The searched values that the best candidate had when it was scored."""
        return self._as_given(self._state.best()[1].hyperparameters)

    @property
    def best_schedule(self) -> list[tuple[int, dict[str, Any]]]:
        """The searched values along the best's ancestry, each with the optimizer step from which on it held."""
        best = self._state.best()[1]
        pairs = schedule(best.trail, best.hyperparameters, self._settings.search)
        return [(step, self._as_given(values)) for step, values in pairs]

    @property
    def results(self) -> list[dict[str, Any]]:
        """What was tried, the fittest first: each particle's latest fitness and values, and each island's best."""
        self._state.best()
        return list(map(self._as_given, ranked(self._state.results, self._settings.sign)))

    @property
    def local_particles(self) -> list[int]:
        """The global indices of the particles that this process holds."""
        return self._state.local_particles()

    @property
    def vectorized(self) -> bool | None:
        """Whether every species runs vectorized. None before the first fit."""
        self._state.note_backends()
        paths = [main.vectorized for main in self._state.mains.values()]
        return None if None in paths else all(paths)

    def best_module(self, species: str | None = None) -> Any:
        """An independent module of the user's class, in eval mode, that reproduces `best_fitness`.

        It needs no collective. With `species`, it is the best of that species.
        """
        main, candidate = self._state.best(species)
        return main.copy(candidate.tensors, candidate.attributes)

    def particle(self, index: int) -> Any:
        """A copy of one particle's model, which is its team's, in eval mode, by global index, on its rank."""
        return self._state.particle(index)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The best's `forward`; during a validation, that of the weights being validated."""
        return (self._relay.evaluated.module if self._relay.evaluated else self._state.predictor())(*args, **kwargs)

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        """Set switches and tags on the parameters under `name`. A switch left at None stays as it is."""
        self.apply_param_config(setting(operational, clone, **tags), name)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        """Call `fn(param_id, config)` under `name`, in each species that has such parameters. An error undoes it."""
        self._state.apply_param_config(fn, name)

    def get_param_id(self, parameter: nn.Parameter | str) -> int:
        """The id of a parameter in its species, given by its name or as the object in the model that was passed."""
        *others, last = self.species.values()
        for table in others:
            with suppress(ValueError):
                return table.get_param_id(parameter)
        return last.get_param_id(parameter)

    # A Trainer's run, in the order of its hooks

    def configure_callbacks(self) -> list[Callback]:
        if vars(self)[lightning.TRAINER] is not None:  # this is the one hook that precedes those of the callbacks
            self._leave_fit()
            self._close_dispatcher()
            self._dispatcher = Dispatcher(self, self._state, self._relay)
            self._take_use()
        if self._settings.folds and self.trainer.state.fn == "fit":
            self._relay.validate_on_folds()
        own = self._state.modules[0].configure_callbacks()
        board = [SearchBoard(self._settings.search)] if self._settings.search else []
        return [*([own] if isinstance(own, CALLBACKS) else own), *board, Terminal(self._state), _BeforeCheckpoints()]

    def prepare_data(self) -> None:
        self._relay.attach_proxies()
        self._relay.on_all("prepare_data")

    def setup(self, stage: str) -> None:
        trainer, relay = self.trainer, self._relay
        was_used = self._take_use()  # by the data module's `setup`, which has just run
        lightning.check_private_names(trainer)
        refusals.check_namespaces(trainer, self._state.modules)
        refusals.check_strategy(trainer)
        self._leave_fit()
        if type(trainer.strategy.checkpoint_io) in both(TorchCheckpointIO):
            trainer.strategy.checkpoint_io = files.SafeCheckpointIO()
        self._set_up, self._stage = True, stage
        self._on_leaving.enter_context(evaluating_on_all_data(trainer))
        lightning.uncompile(self)
        relay.attach_proxies()
        is_split = self._settings.batches == "split" and not (self._settings.folds and stage == "fit")
        if is_split:
            self._on_leaving.enter_context(split_evaluation(trainer, relay))
        with as_real_rank(trainer, self._state.modules if is_split and trainer.world_size > 1 else []):
            relay.on_all("setup", stage)
        if stage == "fit":
            self._keep_validation_data(lightning.validation_source(trainer).instance)
            seed = _global_seed() if self._seed is None else self._seed
            seed = world_of(trainer).share_object(int(torch.randint(2**62, ())) if seed is None else seed, 0)
            seed = derive(seed, "fit", self._state.fits) if self._state.fits else seed
            kind = FoldFeed if self._settings.folds else Feed
            self._feed = kind(self, self._state.modules[0], self._settings, seed)
            self._feed.setup_used_model = was_used

    def configure_model(self) -> None:
        self._relay.on_all("configure_model")

    def train_dataloader(self) -> Any:
        assert self._feed is not None, "this hook belongs to Trainer.fit"
        return self._feed.new_feed()

    def configure_optimizers(self) -> Any:
        state, feed = self._state, self._feed
        assert feed is not None, "this hook belongs to Trainer.fit"
        # The fit keys every draw, and puts the global generators back afterwards.
        self._on_leaving.enter_context(kept_random_state(feed.world.device))
        self._on_leaving.enter_context(scaled_by_teams(self.trainer))
        refusals.check_fit(self.trainer, state.modules, self._settings, feed.has_data)
        for main in state.mains.values():
            main.follow_structure()
        self._late_configs = state.configure(self._late_configs, final=True)
        assert self._dispatcher is not None
        if self._settings.search:
            self._dispatcher.setup.take_back()
        spaces = architectures.plan(state, feed)
        self._draws = architectures.new_weights(state, feed)
        self._relay.attach_proxies()
        feed.use(state.modules[0])
        state.show_best()
        self._dispatcher.setup.finish(list(state.mains.values()))
        state.fit = Fit(state.mains, spaces, state.results, self._settings, feed, state.retire)
        self._dispatcher.begin_fit(state.fit)
        return Facades(state.fit, self.automatic_optimization).configured()

    def on_fit_start(self) -> None:
        draws, self._draws = self._draws, {}
        self._at_train_start = begin(self._fit, self._state.saved, draws)

    def on_train_start(self) -> None:
        assert self._at_train_start is not None
        self._at_train_start()
        self._at_train_start = None
        self._state.saved = self._state.resume_point = None
        if not self._fit.feed.resumed:
            self._state.fits += 1

    def on_train_epoch_start(self) -> None:
        self._fit.start_epoch()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        return -1 if self._fit.start_batch(batch, batch_idx) else None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._fit.step(batch_idx) if self._settings.gradient else None
        return torch.zeros((), device=self.device) if loss is None else loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The particles run their own backward passes."""

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """The particles clip their own gradients."""

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        for name in scheduler.groups:
            self._fit.step_scheduler(name, scheduler.position, metric)

    def on_train_epoch_end(self) -> None:
        self._fit.end_epoch()

    def on_train_end(self) -> None:
        self._fit.end_training()

    def on_fit_end(self) -> None:
        if not self._fit.started:
            self._state.why_unscored = (
                f"the last fit trained nothing, with its Trainer at epoch {self.current_epoch}. "
                "Use a new Trainer for each fit, and check max_epochs, max_steps and limit_train_batches"
            )
        self._fit.end()

    def teardown(self, stage: str) -> None:
        self._relay.on_all("teardown", stage)
        self._leave_fit()
        self._close_dispatcher()
        self._state.show_best()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [each for each in callbacks if not isinstance(each, _BeforeCheckpoints | SearchBoard | Terminal)]

    # Saving and loading

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Each species' best weights under `<species>.<key>`."""
        state = super().state_dict(*args, **kwargs)
        saving.show_best_weights(self._state, state, kwargs.get("prefix", ""))
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        saving.remove_extras(state := copy.copy(state_dict))
        return super().load_state_dict(state, *args, **kwargs)

    def get_extra_state(self) -> dict[str, Any]:
        """This is how the result of a spawned fit reaches the launching process."""
        return saving.summary(self._state)

    def set_extra_state(self, state: Any) -> None:
        with self._loading() as finish:
            saving.load_summary(self._state, state, not self._set_up, finish)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.save(self._state, self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._feed:  # the layers exist by now, and the checkpoint's configs go on top
            for main in self._state.mains.values():
                main.follow_structure()
            self._late_configs = self._state.configure(self._late_configs, final=True)
        with self._loading() as finish:
            saving.load(self._state, checkpoint, self._feed, not self._set_up, finish)

    @contextmanager
    def _loading(self) -> Iterator[Finish]:
        """A checkpoint may bring other main models. This yields what sets one up."""
        mains = list(self._state.mains.values())
        yield partial(architectures.set_up, self.trainer if self._set_up else None, self._stage)
        if mains != list(self._state.mains.values()):
            self.to(self.device)
            if self._set_up:
                self._relay.attach_proxies()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        *,
        model: Models | None = None,
        weights_only: bool | None = True,
        strict: bool = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild a swarm, with its settings, its best and all its particles, on the CPU or on `map_location`.

        Args:
            model: A new instance of what was trained, or its class or function. A checkpoint holds no classes.
                A class gets the arguments that were saved.
            overrides: Arguments of the constructor. To train on, pass your own functions and rules again.
        """
        if model is None:
            raise TypeError("load_from_checkpoint needs model=MyModel(...), because a checkpoint holds no classes.")
        checkpoint = files.read(checkpoint_path, weights_only)
        arguments = {name: decode(value) for name, value in checkpoint[files.KEY]["settings"].items()}
        if not isinstance(model, Mapping) and len(arguments["particles"]) == 1:
            model = dict.fromkeys(arguments["particles"], model)
        given, saved = species_of(as_python(model)), saved_arguments(checkpoint, trusted=weights_only is False)
        models = {name: saved[name][1].bound_to(each) if name in saved else each for name, each in given.items()}
        swarm = cls(models, **(arguments | overrides))
        swarm.load_state_dict(checkpoint["state_dict"], strict=strict)
        swarm.on_load_checkpoint(checkpoint)
        swarm._state.show_best()
        for name, (group, own) in saved.items():
            own.check(swarm._state.mains[group].module, given[name])
        return swarm if map_location is None else swarm.to(map_location)

    def __getstate__(self) -> dict[str, Any]:
        if self._set_up and self.trainer.state.status == "running":
            raise RuntimeError("A SwarmModule cannot be copied while it runs; use best_module() or particle(i).")
        self._leave_fit()
        return super().__getstate__() | {"_validation_data": None, "_dispatcher": None}

    def __getattr__(self, name: str) -> Any:
        """A callback that was written for the model finds its members. The swarm's own names win."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_late_configs" in vars(self) and name in self._state.sources:
                self._note_use()
                return self._relay.main_of(name).module
            if not (owners := self._owners(name)):
                raise
        self._note_use()
        return getattr(owners[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == lightning.CURRENT_HOOK:  # Lightning sets this some 45 times in each step
            self.__dict__[name] = value
            return
        if name == "trainer":
            inherit_hooks_from(value, self)
        new = self._state.modules if vars(self).get("_feed") and self._is_foreign(name) and name[0] != "_" else []
        if owners := self._owners(name) or new:
            self._note_use()
        else:
            super().__setattr__(name, value)
        for module in owners:
            setattr(module, name, value)

    def _note_use(self) -> None:
        """A callback or a loader is about to use a main model."""
        self.__dict__["_was_used"] = True
        if self._dispatcher:
            self._dispatcher.reach_model()
        if self._state.fit and self._state.fit.sync.is_loading:
            self._state.fit.sync.learn(ACTS)

    def _take_use(self) -> bool:
        """Whether anything has asked the swarm for a member of the model since the last call."""
        return vars(self)[lightning.HPARAMS].take_use() | self.__dict__.pop("_was_used", False)

    def _close_dispatcher(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()
        self._dispatcher = None

    def _as_given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return as_given(self._state.settings.search, values, type(self._state.modules[0]))

    def _is_foreign(self, name: str) -> bool:
        own = name in vars(self) or (hasattr(type(self), name) and name not in YIELDING_NAMES)
        own = own or name in _NEVER_PASSED_ON
        return (
            "_late_configs" in vars(self) and not own and not name.startswith("__") and name not in self._state.sources
        )

    def _owners(self, name: str) -> list[LightningModule]:
        return self._relay.owners(name) if self._is_foreign(name) else []

    @property
    def _fit(self) -> Fit:
        assert self._state.fit is not None, "this hook belongs to Trainer.fit"
        return self._state.fit

    def _leave_fit(self) -> None:
        self._state.leave_fit()
        if self._feed:
            self._feed.close()
        self._feed = self._at_train_start = None
        self._set_up = False
        self._draws = {}
        self._on_leaving.close()


class _BeforeCheckpoints(EitherCallback):
    """Lightning runs this after the other callbacks but before `ModelCheckpoint`, and the module's hooks after it."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(pl_module, SwarmModule):
            pl_module._fit.end_batch(batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, SwarmModule):
            pl_module._relay.end("on_validation_end")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, SwarmModule):
            pl_module._on_leaving.close()
            lightning.unwrap_loader_classes()


def _global_seed() -> int | None:
    """What `seed_everything` was given."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)
