"""What a module, its callbacks and its loaders do happens once, and reaches the copies that train."""

import threading
from collections import Counter, deque
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader
from tests.support.ranks import succeeding
from tests.sync.comparing import Case, Ramp, assert_as_in_plain_fits, outcome, outcomes, twins

CASES = []


def case(kind):
    CASES.append(kind)
    return kind


def apart(self, module, index):
    module.head.weight.mul_(1 + index)


class Goals(IterableDataset):
    """Each goal lies one ahead of where the policy is when it is asked."""

    def __init__(self, policy):
        self.policy = policy

    def __iter__(self):
        for _ in range(4):
            yield self.policy.w.detach() + 1


class Chases(Ramp):
    validation_step = None

    def training_step(self, goal, batch_idx):
        return 2.5 * (self.w - goal).square().mean()


@case
class LoaderActsInEachBatch(Case):
    class model(Chases):
        def train_dataloader(self):
            return DataLoader(Goals(self))

    def data(self, model):
        return ()


@case
class DataSetFromTheConstructorActs(LoaderActsInEachBatch):
    class model(Chases):
        def __init__(self):
            super().__init__()
            self.goals = Goals(self)

        def train_dataloader(self):
            return DataLoader(self.goals)


@case
class OutsideLoaderHoldsTheModel(Case):
    model = Chases

    def data(self, model):
        self.goals, self.original = Goals(model), model
        return (DataLoader(self.goals),)

    def after(self, run):
        return self.goals.policy is self.original


class Calls(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


@case
class LoaderKeepsScoreOnTheModule(LoaderActsInEachBatch):
    class model(Chases):
        def __init__(self):
            super().__init__()
            self.rewards = []

        def rollouts(self):
            for _ in range(4):
                self.rewards.append(float(self.w.detach()))
                yield self.w.detach() + 1

        def training_step(self, goal, batch_idx):
            return super().training_step(goal, batch_idx) + 0.01 * len(self.rewards) * self.w

        def train_dataloader(self):
            return DataLoader(Calls(self.rollouts))

    def read(self, module):
        return module.rewards


class Recent(IterableDataset):
    def __init__(self, memory):
        self.memory = memory

    def __iter__(self):
        return (self.memory[-1].copy() for _ in range(4))


@case
class StepFillsAReplayBuffer(LoaderActsInEachBatch):
    vectorized = False

    class model(Chases):
        def __init__(self):
            super().__init__()
            self.memory = deque([np.ones(1, np.float32)], maxlen=3)

        def training_step(self, goal, batch_idx):
            self.memory.append(self.w.detach().numpy().reshape(1) + 1)
            return super().training_step(goal, batch_idx)

        def train_dataloader(self):
            return DataLoader(Recent(self.memory))


class Stage:
    level = 1


@case
class CurriculumInAHelperMadeLate(LoaderActsInEachBatch):
    options = {"reload_dataloaders_every_n_epochs": 1}  # noqa: RUF012

    class model(Chases):
        def on_fit_start(self):
            self.stage = Stage()

        def on_train_epoch_end(self):
            self.stage.level += 1

        def train_dataloader(self):
            return DataLoader(torch.full((2,), float(self.stage.level)))


@case
class TransferHookReadsASchedule(Case):
    class model(Net):
        strength = 0.0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.strength += 0.1

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + self.strength, batch[1]]


@case
class ValidationSeesAllKindsOfState(Case):
    class model(Net):
        def __init__(self):
            super().__init__()
            self.rows, self.counts, self.scale, self.doomed = tm.SumMetric(), Counter(), np.ones(2), 1
            self.found = []

        def on_train_start(self):
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
            del self.doomed

        def on_train_epoch_start(self):
            self.counts["epochs"] += 1
            self.scale *= 2
            self.body[1] = nn.GELU() if self.current_epoch % 2 else nn.Tanh()

        def loss(self, batch):
            return self.criterion(self(batch[0]), batch[1])

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.rows.update(len(batch[0]))

        def on_validation_epoch_end(self):
            rate = self.optimizers().param_groups[0]["lr"]
            kinds = [type(self.body[1]).__name__, hasattr(self, "doomed")]
            self.found.append([float(self.rows.compute()), self.counts["epochs"], float(self.scale[0]), rate, *kinds])
            self.rows.reset()

    def read(self, module):
        return module.found


@case
class ValidationEditsWhatAllShare(Case):
    start, options = apart, {"num_sanity_val_steps": 1}

    class model(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("temperature", torch.ones(()))
            self.weights = np.ones(3, np.float32)

        def forward(self, x):
            return super().forward(x) * self.temperature if self.training else super().forward(x)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * float(self.weights[0])

        def on_validation_epoch_end(self):
            self.temperature.mul_(0.9)
            self.weights *= 0.8
            self.body.requires_grad_(self.current_epoch != 1)
            if self.trainer.is_global_zero:
                self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


@case
class ValidationEditsWhatDiffers(Case):
    start, options = apart, {"limit_val_batches": 2}

    class model(Net):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.head.bias.data += 0.1 * self.loss(batch) * (batch_idx + 1)


@case
class ValidationReadsAndClearsTrainingOutputs(Case):
    start, vectorized = apart, False

    class model(Net):
        def __init__(self):
            super().__init__()
            self.losses = []

        def training_step(self, batch, batch_idx):
            self.losses.append((loss := self.loss(batch)).detach())
            return loss * len(self.losses)

        def on_validation_epoch_end(self):
            self.losses.clear()


@case
class CallbackUsesTheModel(Case):
    class model(Net):
        def __init__(self, gain=1.0):
            super().__init__()
            self.save_hyperparameters()
            self.penalty = 0.0

        def training_step(self, batch, batch_idx):
            return self.hparams.gain * self.loss(batch) + (self.penalty + self.extra) * self.head.bias.sum()

        def size(self):
            return float(self.head.weight.detach().norm())

    def callbacks(self):
        seen = self.seen

        class Anneals(L.Callback):
            def on_fit_start(self, trainer, pl_module):
                pl_module.extra = 0.01

            def on_train_epoch_start(self, trainer, pl_module):
                pl_module.hparams.gain *= 0.5
                pl_module.body.requires_grad_(trainer.current_epoch != 1)

            def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
                pl_module.penalty += 0.01

            def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
                seen.append([pl_module.size(), pl_module.hparams["gain"], pl_module.penalty])

        return [Anneals()]


@case
class CallbackCollectsOutputs(Case):
    vectorized = False
    model = ValidationReadsAndClearsTrainingOutputs.model

    def data(self, model):
        return (loader(),)

    def callbacks(self):
        def collect(trainer, pl_module):
            self.seen.append(torch.stack(pl_module.losses))
            pl_module.losses.clear()

        return [L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=collect)]


class Levels(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.level, self.visits, self.rows = 0, [], loader().dataset

    def train_dataloader(self):
        return DataLoader(self.rows, 8)

    def val_dataloader(self):
        return val_loader()


@case
class HooksEditTheDataModule(Case):
    class model(Net):
        def on_train_epoch_end(self):
            data = self.trainer.datamodule
            data.level += 1
            data.rows.tensors[0].mul_(0.9)
            data.visits.append(float(self.head.bias.detach()[0]))

        def on_validation_epoch_end(self):
            self.trainer.datamodule.level += 10

    def data(self, model):
        return (Levels(),)

    def after(self, run):
        return run.datamodule.level, run.datamodule.visits


@case
class StepEditsTheDataModule(HooksEditTheDataModule):
    vectorized = False

    class model(Net):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.level += self.current_epoch
            return self.loss(batch)


@case
class StepOnlyReadsTheDataModule(HooksEditTheDataModule):
    class model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1 + self.trainer.datamodule.level)


@case
class HookEditsADataSetOfTheModule(Case):
    class model(Net):
        def setup(self, stage):
            self.rows = loader().dataset

        def on_train_epoch_end(self):
            self.rows.tensors[0].add_(0.5)

        def train_dataloader(self):
            return DataLoader(self.rows, 8)

    def data(self, model):
        return None, val_loader()


@case
class StepEditsADataSetThroughAFunction(HookEditsADataSetOfTheModule):
    vectorized = False

    class model(HookEditsADataSetOfTheModule.model):
        def training_step(self, batch, batch_idx):
            shift_rows(self)
            return self.loss(batch)


def shift_rows(module):
    module.rows.tensors[0].add_(0.01)


@case
class ValidationSetsABufferFromTheWeights(Case):
    start = apart

    class model(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("norm", torch.ones(()))

        def on_validation_end(self):
            self.norm.copy_(self.head.weight.norm())


@case
class HookEditsASharedWeight(Case):
    settings = {"param_config": {"head.*": {"operational": False, "clone": False}}}  # noqa: RUF012

    class model(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.head.weight.data.mul_(0.9)
            self.head.bias.data = self.head.bias.data + 0.01


@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_it_ends_as_a_plain_fit_does(kind):
    assert_as_in_plain_fits(kind, outcome(kind))


def test_two_ranks_end_as_one_does():
    expected = outcomes(CASES)
    for found in succeeding(2, outcomes, CASES):
        for name, (particles, *observed) in found.items():
            assert_same(
                [particles, observed], [{i: expected[name][0][i] for i in particles}, expected[name][1:]], False
            )


class Collects(Net):
    def __init__(self):
        super().__init__()
        self.losses = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.losses.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("worst", self.report(torch.stack(self.losses).max()))
        self.losses.clear()

    def report(self, loss):
        return loss


class Prints(Collects):
    def report(self, loss):
        print("worst", float(loss))
        return loss


@pytest.mark.parametrize(("kind", "teams", "repeats"), [(Collects, 3, False), (Prints, 3, True), (Prints, 1, False)])
def test_a_validation_is_repeated_only_if_it_may_decide_by_the_values_of_a_team(kind, teams, repeats, lines, capsys):
    trainer().fit(twins(built(kind), team_size=3 // teams), loader(), val_loader())
    assert sum("repeats the validation" in line for line in lines) == repeats
    assert capsys.readouterr().out.count("worst") == (2 if kind is Prints else 0)


class Remembers(Net):
    used_from = 100

    def on_validation_epoch_end(self):
        self.norm = float(self.head.weight.norm())

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (self.norm if self.global_step >= self.used_from else 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class UsesItLate(Remembers):
    used_from = 13


class SchedulesByIt(Remembers):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: self.norm if epoch > 1 else 1)]


@pytest.mark.parametrize("kind", [Remembers, UsesItLate, SchedulesByIt])
def test_each_particle_has_its_own_record_and_stays_vectorized_until_training_uses_it(kind):
    def scale(module, index):
        module.head.weight.data.mul_(1 + index)

    trainer(max_epochs=3).fit(swarm := twins(built(kind), init=scale), loader(), val_loader())
    assert swarm.vectorized == (kind is Remembers)
    for index in range(3):
        scale(plain := built(kind), index)
        trainer(max_epochs=3).fit(plain, loader(), val_loader())
        own = swarm.particle(index)
        assert_same([own.norm, dict(own.state_dict())], [plain.norm, dict(plain.state_dict())], exact=False)


def test_a_repeated_validation_keeps_the_files_of_the_real_one_and_finds_its_own(tmp_path):
    class Writes(Net):
        def on_validation_epoch_end(self):
            path = Path(self.logger.log_dir) / "norm.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_text(str(float(self.head.weight.norm())))
            self.norm = float(path.read_text())
            self.log("norm", self.norm)

    run = trainer(logger=CSVLogger(tmp_path))
    run.fit(swarm := twins(built(Writes), init="perturb"), loader(), val_loader())
    assert float((Path(run.log_dir) / "norm.txt").read_text()) == pytest.approx(float(run.callback_metrics["norm"]))
    for own in map(swarm.particle, range(3)):
        assert own.norm == pytest.approx(own.head.weight.norm().item())


def test_a_validation_that_only_the_main_model_can_finish_is_named_and_kills_no_particle(tmp_path):
    class NeedsItsLogger(Collects):
        def on_validation_end(self):
            self.norm = float(self.head.weight.norm())
            if not isinstance(self.logger, CSVLogger):
                raise LookupError("no CSVLogger")

    swarm = twins(built(NeedsItsLogger), init="perturb")
    with pytest.warns(UserWarning, match="validation of NeedsItsLogger, which raised LookupError"):
        trainer(logger=CSVLogger(tmp_path)).fit(swarm, loader(), val_loader())
    assert len({swarm.particle(index).norm for index in range(3)}) == 1
    assert all(row["fitness"] < 2 for row in swarm.results)


def test_a_data_set_that_a_step_edits_late_and_by_a_computed_name_is_edited_once():
    class Marks(Net):
        def __init__(self):
            super().__init__()
            self.rows = loader().dataset
            self.rows.marks = []

        def training_step(self, batch, batch_idx):
            if self.global_step == 7:
                getattr(self, "ROWS".lower()).marks.append(batch_idx)
            return self.loss(batch)

    trainer().fit(twins(model := built(Marks), execution="loop"), loader(), val_loader())
    assert model.rows.marks == [2]


def test_one_metric_for_training_and_validation_does_not_repeat_the_validation(lines):
    class Careless(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = tm.Accuracy("multiclass", num_classes=3)

        def loss(self, batch):
            self.log("accuracy", self.accuracy(self(batch[0]), batch[1]))
            return super().loss(batch)

    swarm = SwarmModule(built(Careless), 3, seed=0)
    trainer().fit(swarm, loader(shuffle=True), val_loader())
    assert swarm.vectorized and not [line for line in lines if "repeats" in line]


class AveragingSGD(torch.optim.SGD):
    """Trains one point and evaluates another, as a schedule-free optimizer does."""

    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["other"] = (self.state[weight].get("other", 0) + weight.detach()) / 2
        return loss

    def swap(self):
        for weight, state in self.state.items():
            state["other"], weight.data = weight.detach().clone(), state["other"].clone()


def test_an_optimizer_that_swaps_weights_for_evaluation_decides_the_fitness_too():
    class Averaged(Ramp):
        def configure_optimizers(self):
            return AveragingSGD(self.parameters(), lr=0.1)

        def on_validation_start(self):
            self.trainer.optimizers[0].swap()

        on_validation_end = on_validation_start

    (plain := trainer()).fit(Averaged(), loader(), val_loader())
    (run := trainer()).fit(swarm := SwarmModule(Averaged(), 3, init="copy"), loader(), val_loader())
    expected = float(plain.callback_metrics["val_loss"])
    assert [float(run.callback_metrics["val_loss"]), swarm.best_fitness] == pytest.approx([expected] * 2)


def test_what_is_guarded_by_the_rank_happens_once():
    calls = []

    class Guarded(Net):
        @rank_zero_only
        def announce(self):
            calls.append("decorated")

        def on_train_epoch_end(self):
            self.announce()
            calls.extend(["global_rank"] * (self.global_rank == 0) + ["is_global_zero"] * self.trainer.is_global_zero)

        def on_fit_start(self):
            self.announce()

    trainer(max_epochs=1).fit(twins(Guarded()), loader(), val_loader())
    assert calls == ["decorated", "decorated", "global_rank", "is_global_zero"]


def test_an_edit_of_large_data_that_cannot_be_undone_is_warned_of():
    class Scales(Net):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.tensors[0].mul_(2)

    with pytest.warns(UserWarning, match=r"on_train_epoch_end edits the large train_dataloader.dataset.tensors.0"):
        trainer(max_epochs=1).fit(twins(Scales()), loader(1000, batch_size=500))


def test_a_function_that_cannot_reach_the_validation_is_named():
    class Holds(Net):
        def on_train_epoch_end(self):
            lock = threading.Lock()
            self.activation = lambda x: lock and 2 * x

    with pytest.warns(UserWarning, match="self.activation to a function that holds something which cannot be pickled"):
        trainer().fit(twins(Holds()), loader(), val_loader())


def test_a_rebound_attribute_does_not_overwrite_the_data_that_it_viewed():
    class Remembers(Net):
        def loss(self, batch):
            self.last = batch[0]
            return super().loss(batch)

    batches = list(loader(16, 1))
    trainer().fit(twins(Remembers()), loader(), DataLoader(batches, None))
    assert_same(batches, list(loader(16, 1)))


def test_the_best_module_has_the_objects_that_were_scored():
    class Drifts(Ramp):
        def __init__(self):
            super().__init__()
            self.epochs = np.zeros(1)

        def on_train_epoch_start(self):
            self.epochs += 1
            self.late = self.current_epoch

    swarm = twins(Drifts(), fitness=lambda module, batch: (module.w - 0.5).abs())
    trainer(max_epochs=3).fit(swarm, loader(), DataLoader(TensorDataset(torch.zeros(1))))
    assert (swarm.best_module().epochs.tolist(), swarm.best_module().late) == ([1], 0)
    assert swarm.particle(0).epochs.tolist() == [3]


@pytest.mark.parametrize("where", ["swarm", "setup"])
def test_torch_compile_changes_nothing(where):
    class Compiles(Net):
        def setup(self, stage):
            self.body = torch.compile(self.body, backend="eager") if where == "setup" else self.body

    trainer().fit(plain := built(Net), loader())
    swarm = twins(built(Compiles))
    trainer().fit(torch.compile(swarm, backend="eager") if where == "swarm" else swarm, loader())
    assert_same(list(swarm.particle(1).parameters()), list(plain.parameters()), exact=False)
