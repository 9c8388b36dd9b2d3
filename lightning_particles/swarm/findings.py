"""What users ask of a swarm after a search. None of it needs a collective."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from lightning_particles.fit.lineage import generations
from lightning_particles.fit.settings import check_count
from lightning_particles.fit.state import SwarmState
from lightning_particles.fit.table import over_time
from lightning_particles.runtime.lightning import TRAINER, Trainer, overrides
from lightning_particles.search.distributions import as_given
from lightning_particles.swarm.ensemble import Combine, Ensemble
from lightning_particles.swarm.greedy import greedy_counts
from lightning_particles.swarm.out_of_fold import out_of_fold
from lightning_particles.swarm.refit import refit
from lightning_particles.swarm.starts import Untrained
from lightning_particles.swarm.study import study_of

if TYPE_CHECKING:
    import optuna


class Findings:
    """A part of `SwarmModule`."""

    _state: SwarmState
    _untrained: dict[str, Untrained]
    _validation_data: Any = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each team at the start, at each swarm step and at the end. A long fit keeps fewer steps.

        Example:
            `pandas.DataFrame(swarm.history).groupby("step").fitness.min()`
        """
        state = self._state
        state.best()
        return [as_given(state.settings.search, row, type(state.modules[0])) for row in over_time(state.results)]

    @property
    def best_step(self) -> int | None:
        """The optimizer step at which the best was scored. None if it comes from a checkpoint that did not keep it.

        Example:
            `[row for row in swarm.history if row["step"] == swarm.best_step]`
        """
        return self._state.best()[1].step

    def to_optuna(self) -> "optuna.Study":
        """An in-memory study, with a trial for each setting at the last step at which all had trained by themselves.

        Example:
            `optuna.importance.get_param_importances(swarm.to_optuna())`
        """
        state = self._state
        if not state.settings.search:
            raise ValueError("to_optuna gives the settings of a search, and this swarm has none; pass search=.")
        state.best()
        if not (steps := generations(state.results)):
            raise ValueError("The checkpoint of this swarm is from before histories were kept; use results.")
        return study_of(steps, state.settings.search, state.settings.mode)

    def refit(self, data: Any, trainer: Trainer | None = None) -> Any:
        """A plain model, in eval mode, that is trained anew with the winner's arguments, rates, team and steps.

        Args:
            data: Training loaders with the fit's batch size, a data module, or None for the model's own loader.
            trainer: A new Trainer, for its devices, loggers and callbacks. Its length and its accumulation are set
                to the winner's. The default uses one device, and neither validates nor writes a file.

        Example:
            `model = swarm.refit(DataLoader(train_set + val_set, batch_size=32, shuffle=True))`
        """
        return refit(self._state, self._untrained, data, trainer, vars(self)[TRAINER])

    def ensemble(
        self,
        combine: Combine | None = None,
        *,
        size: int | None = None,
        weights: Literal["equal", "greedy"] = "equal",
        data: Any = None,
    ) -> Ensemble:
        """An independent LightningModule, in eval mode, that averages the outputs of the islands' bests.

        Under folds, its members are the winner's model from each fold, in their order.

        Args:
            combine: `combine(outputs)` takes the place of the mean. A member's weight repeats its output in that list.
            size: Only this many members, the fittest.
            weights: "greedy" finds the weights that give the best fitness.
            data: The validation loaders or the data module for that. The default is that of the fit, which a
                checkpoint does not hold.

        Example:
            `Trainer().test(swarm.ensemble(size=4, weights="greedy"), test_loader)`
        """
        state = self._state
        if size is not None:
            check_count("size", size)
        if weights not in ("equal", "greedy"):
            raise ValueError(f"weights must be 'equal' or 'greedy', got {weights!r}.")
        if weights == "greedy" and state.settings.folds and data is None:
            raise ValueError(
                "weights='greedy' needs rows on which no member has trained, and under folds there are none; use "
                "weights='equal', or pass data= with other rows."
            )
        members = [main.copy(best.tensors, best.attributes) for main, best in state.members()[:size]]
        if weights == "equal" or len(members) == 1:
            return Ensemble(members, combine)
        data = self._validation_data if data is None else data
        if data is None and not overrides(members[0], "val_dataloader"):
            raise ValueError(
                "weights='greedy' needs validation data, and this swarm was loaded or fitted without any; pass "
                "data=val_loader, or your data module."
            )
        return Ensemble(
            members, combine, greedy_counts(members, combine, state.settings, state.results[0].training, data)
        )

    def to_torchscript(self, *args: Any, **kwargs: Any) -> Any:
        """That of the best model."""
        return self.ensemble(size=1).members[0].to_torchscript(*args, **kwargs)

    def to_onnx(self, *args: Any, **kwargs: Any) -> Any:
        """That of the best model."""
        return self.ensemble(size=1).members[0].to_onnx(*args, **kwargs)

    def _keep_untrained(self, models: Mapping[str, Any]) -> None:
        vars(self)["_untrained"] = {name: Untrained(each, models[name]) for name, each in self._state.sources.items()}

    def out_of_fold(self, data: Any = None) -> Any:
        """For each training row, in order, what the winner's `predict_step` gives in the fold that held it out.

        A row that no fold held out is NaN, and one that several did has their mean.

        Args:
            data: The training loader or the data module. The default is that of the fit, which a checkpoint does
                not hold.

        Example:
            `roc_auc_score(labels, swarm.out_of_fold())`
        """
        folds = self._state.settings.folds
        if folds is None:
            raise ValueError("out_of_fold() needs a cross-validation; pass folds= to SwarmModule, and fit it.")
        models = [main.copy(best.tensors, best.attributes) for main, best in self._state.members()]
        return out_of_fold(models, folds, data, vars(self)[TRAINER])

    def _keep_validation_data(self, data: Any) -> None:
        vars(self)["_validation_data"] = None if data is self else data


class _UnlessTheModelHasIt:
    """Callbacks reach a model's own `history` through the swarm, as they did before the swarm had one."""

    def __init__(self, name: str, member: Any) -> None:
        self._name, self._member = name, member

    def __get__(self, swarm: Findings | None, kind: type) -> Any:
        state = None if swarm is None else vars(swarm).get("_state")
        if state and (self._name in state.sources or any(hasattr(each, self._name) for each in state.modules)):
            raise AttributeError(self._name)  # so `SwarmModule.__getattr__` answers
        return self._member.__get__(swarm, kind)


# A model's member or a species of one of these names wins over the swarm's.
YIELDING_NAMES = ("history", "best_step", "out_of_fold", "to_optuna", "refit")
for _name in YIELDING_NAMES:
    setattr(Findings, _name, _UnlessTheModelHasIt(_name, vars(Findings)[_name]))
