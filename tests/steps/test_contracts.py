"""Each walks a registry and compares every entry with the loop, so a new entry needs no edit here."""

from itertools import product

import pytest
import torch
from torch import nn

from lightning_particles import LogUniform, SwarmModule
from lightning_particles.runtime import pytorch
from lightning_particles.steps.compiled import Compiled
from lightning_particles.steps.execution import BACKENDS
from lightning_particles.steps.loop import Loop
from lightning_particles.steps.stacked import STACKINGS
from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.lowerings import LOWERINGS, SAMPLES
from lightning_particles.vmap.reasons import NotVectorizable
from tests.support import zoo
from tests.support.basics import Net, assert_same, built, loader, particles, trainer, val_loader

ALL_BACKENDS = list(dict.fromkeys(each for kinds in BACKENDS.values() for each in kinds))
ROWS = 3


def name_of(entry):
    return getattr(entry, "__qualname__", repr(entry))


def sample_on(operator, tensors):
    supply = iter(tensors)
    return SAMPLES[operator](operator, lambda *shape: next(supply))


def with_gradients(result, leaves):
    if not result.requires_grad:
        return [result]
    weights = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).view(result.shape)
    return [result, torch.autograd.grad((result * weights).sum(), leaves, materialize_grads=True)]


@pytest.mark.parametrize("operator", LOWERINGS, ids=name_of)
def test_a_lowering_gives_the_loops_values_and_gradients(operator, monkeypatch):
    """Each input either differs between the particles or is shared, in every combination."""
    kernel, handled, shapes = LOWERINGS[operator], [], []

    def watched(*args, **kwargs):
        result = kernel(*args, **kwargs)
        handled.append(result is not NotImplemented)
        return result

    monkeypatch.setitem(LOWERINGS, operator, watched)
    SAMPLES[operator](operator, lambda *shape: shapes.append(shape) or torch.randn(shape))
    torch.manual_seed(0)
    for own in product([True, False], repeat=len(shapes)):
        leaves = [torch.randn((ROWS,) * mine + shape).requires_grad_() for mine, shape in zip(own, shapes, strict=True)]

        def inputs(row, own=own, leaves=leaves):
            rows = iter(row)
            return [next(rows) if mine else leaf for mine, leaf in zip(own, leaves, strict=True)]

        stacks = [leaf for mine, leaf in zip(own, leaves, strict=True) if mine]
        looped = torch.stack([sample_on(operator, inputs([each[row] for each in stacks])) for row in range(ROWS)])
        batched = BatchedModule(nn.Module(), ROWS, lambda path: [], torch.device("cpu"))
        together, _ = batched.call(lambda row, inputs=inputs: sample_on(operator, inputs(row)), stacks, {}, int)
        assert_same(with_gradients(together, leaves), with_gradients(looped, leaves), exact=False, tolerance=1e-4)
    assert any(handled), "the sample never reaches the kernel"


def fitted(model, execution, accumulate=1, **options):
    swarm = SwarmModule(model, ROWS, every_n_steps=3, execution=execution, seed=0, **options)
    run = trainer(accumulate_grad_batches=accumulate, gradient_clip_val=1.0)
    run.fit(swarm, loader(shuffle=True), val_loader())
    states = {index: dict(state) for index, state in particles(swarm).items()}
    return [states, dict(run.callback_metrics), swarm.best_hyperparameters]


@pytest.mark.parametrize("kind", STACKINGS, ids=name_of)
def test_a_stacked_optimizer_gives_the_loops_weights(kind):
    class Model(Net):
        def configure_optimizers(self):
            return kind(self.parameters(), lr=0.02)

        def on_train_epoch_end(self):
            """A hook makes the stacked state go to the particles and back."""

    searches = [{}, {"lr": LogUniform(5e-3, 5e-2), "weight_decay": LogUniform(1e-2, 1)}]
    if kind is torch.optim.Rprop:
        del searches[1]["weight_decay"]
    if kind in (torch.optim.SGD, torch.optim.RMSprop):
        searches.append({"momentum": LogUniform(0.3, 0.9), "lr": LogUniform(5e-3, 5e-2)})
    for search in searches:
        results = [fitted(built(Model), execution, search=search) for execution in ("vectorized", "loop")]
        assert_same(*results, exact=False)


@pytest.mark.parametrize("model", [zoo.MetricObjects, zoo.BatchNormConv, zoo.EditsFromHooks, zoo.LateItem], ids=name_of)
@pytest.mark.parametrize("backend", [each for each in ALL_BACKENDS if each is not Loop], ids=name_of)
def test_a_backend_gives_the_loops_result_or_hands_over_to_it(backend, model, monkeypatch, without_inductor):
    """Hooks release it in the middle of an accumulation, and moves change its searched values."""
    options, steps, step = {"accumulate": 2, "search": {"lr": LogUniform(5e-3, 5e-2)}}, [], backend.compute_gradients
    expected = fitted(built(model), "loop", **options)

    def counted(self, *args):
        steps.append(len(self.particles))
        return step(self, *args)

    monkeypatch.setitem(BACKENDS, "auto", (backend, Loop))
    monkeypatch.setattr(backend, "compute_gradients", counted)
    assert_same(fitted(built(model), "auto", **options), expected, exact=False)
    last = 1 if backend is Compiled else 4  # LateItem also reads batch_idx, which a trace cannot follow
    assert steps.count(ROWS) == (last if model is zoo.LateItem else 10)


class Drops(zoo.PlainSGD):
    def __init__(self):
        super().__init__()
        self.attention, self.drop = nn.MultiheadAttention(2, 1, dropout=0.3), nn.Dropout(0.5)

    def forward(self, x):
        tokens = x.view(-1, 3, 2).transpose(0, 1)
        hidden = self.drop(self.body(self.attention(tokens, tokens, tokens)[0].transpose(0, 1).flatten(1)))
        return self.head(torch.distributions.Normal(hidden, 0.1).rsample())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN], ids=name_of)
def test_a_recurrent_layer_drops_what_it_drops_in_the_loop(kind):
    layers, x, expected = (
        [kind(2, 3, 3, dropout=0.4, bidirectional=True) for _ in range(ROWS)],
        torch.randn(4, 5, 2),
        [],
    )
    for row, layer in enumerate(layers):
        torch.manual_seed(row)
        expected.append(layer(x)[0])
    batched = BatchedModule(layers[0], ROWS, lambda path: [], torch.device("cpu"))
    found, _ = batched.call(lambda _: layers[0](x)[0], None, torch.func.stack_module_state(layers)[0], int)
    assert_same(found, torch.stack(expected), exact=False, tolerance=1e-5)


def test_random_layers_draw_what_the_loop_draws_also_with_a_searched_probability():
    search = dict.fromkeys(["drop.p", "attention.dropout"], LogUniform(0.1, 0.6))
    assert_same(*(fitted(built(Drops), each, search=search) for each in ("vectorized", "loop")), exact=False)


def test_a_distribution_still_checks_its_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile turns it off for good
    batched = BatchedModule(nn.Module(), ROWS, lambda path: [], torch.device("cpu"))
    with pytest.raises(NotVectorizable, match="reads a tensor's value"):
        batched.call(lambda scale: torch.distributions.Normal(0, scale).mean, torch.tensor([1.0, -1, 1]), {}, int)


def test_batch_norm_is_vectorized_in_mixed_precision():
    swarm = SwarmModule(built(zoo.BatchNormConv), ROWS, execution="vectorized", seed=0)
    trainer(precision="bf16-mixed", max_epochs=1).fit(swarm, loader(), val_loader())
    assert swarm.particle(1).first[1].running_mean.abs().sum() > 0


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW], ids=name_of)
@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.5, 0.9)}, {"amsgrad": True}], ids=str)
def test_the_short_way_through_a_fused_adam_gives_its_bits(kind, options, monkeypatch):
    def trained(step):
        net = built(Net)
        groups = [{"params": net.body.parameters(), "eps": 0.1}, {"params": net.head.parameters()}]
        optimizer = kind(groups, 0.1, weight_decay=0.3, fused=True, **options)
        for index in range(4):
            optimizer.zero_grad()
            net.head.requires_grad_(index > 1)  # its state begins late
            step(optimizer, lambda: net(torch.ones(1, 6)).square().sum().backward())
        return [net.state_dict(), optimizer.state_dict()["state"]]

    expected, whole, step = trained(lambda optimizer, closure: optimizer.step(closure)), [], kind.step
    monkeypatch.setattr(kind, "step", lambda self: whole.append(step(self)))
    assert_same(trained(pytorch.step), expected)
    assert len(whole) == (4 if "amsgrad" in options else 2)
