"""What would go wrong on a GPU, shown by the kernels that a CPU is given."""

import itertools
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_particles import SwarmModule, Uniform
from lightning_particles.data.indexed import IndexedBatches
from lightning_particles.population import keys
from lightning_particles.runtime.pytorch import TorchDispatchMode
from tests.support.basics import (
    Augmented,
    Net,
    Noisy,
    assert_same,
    built,
    loader,
    particles,
    trainer,
    val_loader,
    val_loss,
)

aten = torch.ops.aten


class Kernels(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._watch(func.overloadpacket, args)
        return func(*args, **kwargs or {})


ASSERTING = {
    aten.binary_cross_entropy: lambda logits: nn.BCELoss()(logits.sigmoid(), logits.detach().sigmoid().round()),
    aten.multinomial: lambda logits: logits.softmax(1).multinomial(1).float().mean(),
    aten.bernoulli: lambda logits: torch.bernoulli(logits.detach().sigmoid()).mean(),
    aten.poisson: lambda logits: torch.poisson(logits.detach().exp()).mean(),
}


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
@pytest.mark.parametrize("kernel", ASSERTING, ids=str)
def test_a_diverged_particle_reaches_no_kernel_that_asserts_and_counts_as_dead(kernel, execution):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.sign = nn.Buffer(torch.ones(()))

        def loss(self, batch):  # its weights stay finite
            return super().loss(batch) + ASSERTING[kernel](self(batch[0]).detach() * self.sign.sqrt()).nan_to_num()

    def diverge(module, index):
        module.sign.fill_(-1 if index == 1 else 1)

    seen = []
    swarm = SwarmModule(built(Model), 3, rule=None, init=diverge, every_n_steps=2, execution=execution, seed=0)
    with Kernels(lambda func, args: seen.extend([bool(args[0].isfinite().all())] if func is kernel else [])):
        (run := trainer(max_steps=2, limit_val_batches=0)).fit(swarm, loader())
    assert seen and all(seen) and run.callback_metrics["swarm/restarts"] == 1


def test_the_stand_in_for_binary_cross_entropy_changes_no_bit():
    class Model(Net):
        def loss(self, batch):
            return F.binary_cross_entropy(self(batch[0])[:, 0].sigmoid(), (batch[1] > 0).float())

    swarm, plain = (
        SwarmModule(built(Model), 2, rule=None, init="copy", batches="shared", execution="loop"),
        built(Model),
    )
    for model in (swarm, plain):
        trainer(max_epochs=1).fit(model, loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()))


def fitted(model, particles_=8, accumulate=1, **options):
    swarm = SwarmModule(built(model), particles_, rule=None, seed=0, **options)
    trainer(max_steps=3, accumulate_grad_batches=accumulate).fit(swarm, loader(shuffle=True), val_loader())
    return [dict(each) for each in particles(swarm).values()], swarm.vectorized


@pytest.mark.parametrize("options", [{}, {"team_size": 4, "accumulate": 2}, {"chunk_size": 4}], ids=str)
def test_running_out_of_memory_gives_smaller_chunks_and_the_same_result(options, lines):
    calls = itertools.count()

    def watch(func, args):
        """From the second call on, only three particles fit. With chunks, that is in the middle of a step."""
        if func is aten.tanh and args[0].numel() > 3 * 8 * 7 and next(calls) > 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def fitness(module, batch):
        return module.loss(batch) if module.global_step else module.head.bias.sum()

    expected = fitted(Noisy, fitness=fitness, **options)
    with Kernels(watch):
        found = fitted(Noisy, fitness=fitness, **options)
    assert_same(found, expected, exact=False)
    assert found[1] and "chunk_size=2" in " ".join(lines) and not [line for line in lines if "because" in line]


def test_running_out_of_memory_in_the_loop_is_raised_and_kills_no_particle():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            if self.trainer.is_global_zero:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return self.loss(batch)

    with pytest.raises(torch.OutOfMemoryError):
        fitted(Model, 2)


class Attends(Net):
    length, rate = 1200, 0.0

    def forward(self, x):
        tokens = (self.body(x[:1]) * torch.linspace(0, 1, self.length)[:, None])[None, None]
        mixed = F.scaled_dot_product_attention(
            tokens, tokens, tokens, dropout_p=self.rate * self.training, is_causal=True
        )
        return self.head(mixed[0, 0, -len(x) :])


class AttendsWithHeads(Attends):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(7, 1)

    def forward(self, x):
        tokens = (self.body(x[:1]) * torch.linspace(0, 1, self.length)[:, None])[:, None]
        padding = (torch.arange(self.length) > 1000 + 100 * x[0, 0])[None]
        return self.head(self.attention(tokens, tokens, tokens, padding, need_weights=False)[0][-len(x) :, 0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", [Attends, AttendsWithHeads])
def test_long_attention_holds_no_table_of_scores(kind):
    sizes = []
    with Kernels(lambda func, args: sizes.extend(each.numel() for each in args if torch.is_tensor(each))):
        found, vectorized = fitted(kind, 2)
    assert vectorized and max(sizes) < kind.length**2
    assert_same(found, fitted(kind, 2, execution="loop")[0], exact=False)


def test_long_attention_drops_what_it_drops_in_the_loop():
    kind = type("Drops", (Attends,), {"rate": 0.3, "length": 1030})
    assert_same(fitted(kind, 2, execution="vectorized")[0], fitted(kind, 2, execution="loop")[0], exact=False)


@pytest.mark.parametrize("options", [{}, {"team_size": 2}], ids=["lone", "one team"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_few_particles_run_a_long_sequence_through_the_native_kernel(options, batch_first):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(1, 3, 2, batch_first=batch_first, bidirectional=True)

        def forward(self, x):
            output, (hidden, cell) = self.lstm(x[..., None] if batch_first else x.T[..., None])
            return super().forward(output.mean(int(batch_first)) + (hidden * cell).sum(0).repeat(1, 2))

    kernels = []
    with Kernels(lambda func, args: kernels.append(func)):
        found, vectorized = fitted(Model, 2, **options)
    assert vectorized and aten.sigmoid not in kernels
    assert_same(found, fitted(Model, 2, execution="loop", **options)[0], exact=False)


def test_a_device_draws_all_rows_in_a_few_kernels_and_alike_however_they_are_split():
    kernels, device = [], torch.device("meta")
    with Kernels(lambda func, args: kernels.append(func)):
        keys.uniform_rows(0, range(1024), 1024, (2, 20), device)
    assert len(kernels) < 25
    whole = keys._hashed(1234567, 1, 100_001, torch.device("cpu"))
    assert whole[0] == (6457827717110365317 >> 40) / 2**24, "SplitMix64's first number for this seed"
    assert whole[500:700].equal(keys._hashed(1234567, 501, 701, torch.device("cpu")))
    assert whole.histc(10, 0, 1).sub(10_000).abs().max() < 400


def test_workers_load_as_many_steps_ahead_as_for_one_model():
    batches = IndexedBatches(DataLoader(Augmented(), 8, num_workers=1, multiprocessing_context="fork"), 0)
    next(batches.epoch(0, 0, range(4)))
    assert batches._workers.prefetch_factor == 2 * 4


def test_a_scripted_layer_is_looped_over_and_ends_where_a_plain_fit_ends(lines):
    def make():
        model = built(Net)
        model.body = nn.Sequential(torch.jit.script(nn.Sequential(model.body, nn.BatchNorm1d(7))), nn.BatchNorm1d(7))
        return model

    swarm, plain = SwarmModule(make(), 2, rule=None, init="copy", batches="shared"), make()
    for model in (swarm, plain):
        trainer().fit(model, loader(), val_loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()))
    assert swarm.best_fitness == pytest.approx(val_loss(swarm.best_module().eval()), rel=1e-5)
    assert any("'body.0' is a TorchScript module" in line for line in lines)


@pytest.mark.filterwarnings("ignore:The fitness.*depends directly")
def test_a_config_that_takes_only_numbers_gives_each_particle_its_own():
    class Numbers(UserDict):
        def __setitem__(self, key, value):
            if not isinstance(value, float):
                raise TypeError(f"{key} must be a number")
            super().__setitem__(key, value)

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.config = Numbers(penalty=0.1)

        def loss(self, batch):
            return super().loss(batch) + self.config["penalty"] * self.head.weight.square().sum()

    search = {"config.penalty": Uniform(0, 1)}
    results = [fitted(Model, 3, search=search, execution=each)[0] for each in ("vectorized", "loop")]
    assert_same(*results, exact=False)


def test_a_shared_target_reaches_mse_loss_in_the_shape_of_the_input():
    class Model(Net):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]), batch[0][:, :3])

    alike = []
    with Kernels(lambda func, args: alike.extend([args[0].shape == args[1].shape] if func is aten.mse_loss else [])):
        assert fitted(Model, 2, batches="shared")[1]
    assert alike and all(alike)


def test_rounding_that_differs_between_calls_is_no_dependence(recwarn):
    calls = itertools.count()

    def jittery(module, batch):
        return module.loss(batch) * (1 + 2e-7 * (next(calls) % 2))

    swarm = SwarmModule(Noisy(), 2, fitness=jittery, search={"body.3.p": Uniform(0, 0.5)}, seed=0)
    trainer(max_steps=1).fit(swarm, loader(), val_loader())
    assert not [each for each in recwarn if "depends directly" in str(each.message)]
