"""Things that a step may start to do after the trial step. Each takes the module and an activation, and returns one.

`why` is in the line that sends it to the loop, or None if it stays vectorized.
"""

import contextlib
import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader

BEHAVIOURS = {}
WIDTH = 8


class Late(Net):
    """`behaviours` has pairs of a behaviour and the batch from which on it runs."""

    def __init__(self, behaviours, layers=(), optimizer=None):
        super().__init__(WIDTH)
        self.body = nn.Sequential(nn.Linear(6, WIDTH), *layers, nn.Linear(WIDTH, WIDTH))
        self.behaviours, self.optimizer = behaviours, optimizer or {"momentum": 0.9}
        for name, size in {"bank": 20_000, "new": WIDTH, "old": WIDTH}.items():
            self.register_buffer(name, torch.zeros(size))
        self.python_generator, self.numpy_generator = random.Random(0), np.random.default_rng(0)
        self.table, self.mask = torch.zeros(2), None
        self.head.weight.decays = True

    def training_step(self, batch, batch_idx):
        hidden = self.body(batch[0])
        for behaviour, start in self.behaviours:
            if 5 * self.current_epoch + batch_idx >= start:
                hidden = behaviour(self, hidden)
        return F.cross_entropy(self.head(hidden.tanh()), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD([*self.body.parameters(), self.head.weight], 0.1, **self.optimizer)


def _start(module, index):
    module.body[0].weight.mul_(1 + index / 2)


def plain_states(make, **options):
    states = []
    for index in range(2):
        plain = built(make)
        with torch.no_grad():
            _start(plain, index)
        trainer(**options).fit(plain, loader(), val_loader())
        states.append(dict(plain.state_dict()))
    return states


def assert_swarm_ends_at(states, make, execution, tolerance=2e-4, **options):
    swarm = SwarmModule(built(make), 2, rule=None, batches="shared", init=_start, execution=execution, seed=0)
    trainer(**options).fit(swarm, loader(), val_loader())
    assert_same([dict(swarm.particle(index).state_dict()) for index in range(2)], states, False, tolerance)
    return swarm


def behaviour(why, name=None):
    def register(function):
        BEHAVIOURS[name or function.__name__], function.why = function, why
        return function

    return register


def effects(why, **functions):
    """For functions whose result does not matter."""
    for name, function in functions.items():
        behaviour(why, name)(lambda module, hidden, function=function: (function(module, hidden), hidden)[1])


def values(why, **functions):
    for name, function in functions.items():
        behaviour(why, name)(function)


def then_fails(function):
    def both(module, hidden):
        with torch.no_grad():
            function(module, hidden)
        return hidden.sum().item()

    return both


effects(
    "sets requires_grad",
    freezes=lambda m, h: setattr(m.body[0].weight, "requires_grad", False),
    freezes_by_method=lambda m, h: m.body[0].requires_grad_(False),
    freezes_through_optimizer=lambda m, h: m.optimizers().param_groups[0]["params"][0].requires_grad_(False),
)
effects(None, keeps_training=lambda m, h: m.head.requires_grad_(True))
effects(
    "edits a tensor in place",
    edits_view=lambda m, h: h.view(-1)[::2].zero_(),
    edits_reshape=lambda m, h: F.relu(h.reshape(-1), inplace=True),
    edits_flatten=lambda m, h: torch.flatten(h).__setitem__(slice(5), 0),
    edits_contiguous=lambda m, h: h.contiguous().mul_(0.5),
    edits_the_loops_copy=lambda m, h: h.t().contiguous().mul_(0.5),
    edits_the_loops_flat_copy=lambda m, h: h.T.reshape(-1)[:9].zero_(),
)
values(
    None,
    edits_and_goes_on=lambda m, h: F.relu(h.view(-1, 2, 4).mul_(2).flatten(1), inplace=True),
    edits_a_slice=lambda m, h: (h[:, :2].zero_(), h)[1],
    finds_parameters_by_type=lambda m, h: h + m.head.weight.sum() * isinstance(m.head.weight, nn.Parameter),
    finds_parameters_by_exact_type=lambda m, h: h * (1 + (type(m.head.weight) is nn.Parameter)),
    finds_leaves=lambda m, h: h * (1 + m.head.weight.is_leaf + 2 * h.is_leaf + (m.head.bias.grad_fn is None)),
    reads_a_tag=lambda m, h: h * (1 + getattr(m.head.weight, "decays", False)),
    finds_parameters_by_identity=lambda m, h: (
        h + sum(each.mean() for each in m.optimizers().param_groups[0]["params"] if each in set(m.head.parameters()))
    ),
    reads_data=lambda m, h: h + m.head.weight.data.mean(),
)
effects(
    "edits the parameter",
    shrinks_weight=then_fails(lambda m, h: m.head.weight.mul_(0.9)),
    clamps_data=lambda m, h: m.head.weight.data.clamp_(-0.2, 0.2),
    edits_weight_row=lambda m, h: m.head.weight.detach()[0].zero_(),
    initialises=lambda m, h: nn.init.constant_(m.head.bias, 0.1),
    edits_many=lambda m, h: torch._foreach_mul_([each.detach() for each in m.head.parameters()], 0.9),
    renormalises=lambda m, h: F.embedding(torch.tensor([0]), m.head.weight, max_norm=0.3),
)
effects("assigns to .data", rebinds_data=lambda m, h: setattr(m.head.weight, "data", m.head.weight.data * 0.9))
effects(
    "reads a tensor's value",
    edits_a_large_buffer=then_fails(lambda m, h: m.bank.add_(1)),
    edits_a_buffers_view=then_fails(lambda m, h: m.bank.data.view(2, -1)[0].add_(h.mean())),
    updates_statistics=then_fails(lambda m, h: F.batch_norm(h, m.old, m.new, training=True)),
    rebinds_a_buffer=then_fails(lambda m, h: setattr(m, "old", m.old + 1)),
    switches_mode=then_fails(lambda m, h: m.body.train(not m.body.training)),
)
effects(None, counts_in_a_buffer=lambda m, h: m.bank.view(2, -1)[0].add_(1))
effects(
    "changes self",
    tags_a_parameter=lambda m, h: setattr(m.head.bias, "uses", getattr(m.head.bias, "uses", 0) + 1),
    switches_to_eval=lambda m, h: m.body.eval(),
    adds_a_forward_hook=lambda m, h: m.head.register_forward_hook(lambda layer, inputs, output: 0.9 * output),
)
values(
    "changes self",
    counts_in_an_attribute=lambda m, h: h * m.table.add_(0.5)[0].item(),
    draws_from_own_python_generator=lambda m, h: h * m.python_generator.random(),
    draws_from_own_numpy_generator=lambda m, h: h * m.numpy_generator.random(),
)
values("uses .grad", reads_gradient=lambda m, h: h if (grad := m.head.weight.grad) is None else h + grad.norm())
effects(
    ".grad",
    zeroes_gradients=lambda m, h: m.optimizers().zero_grad(),
    steps_the_optimizer=lambda m, h: torch.optim.SGD([m.head.weight], 0.1).step(),
)
effects("calls backward", calls_backward=lambda m, h: h.square().mean().backward(retain_graph=True))
effects(
    "gradient hook",
    hooks_an_activation=lambda m, h: h.register_hook(lambda gradient: -gradient),
    hooks_a_parameter=lambda m, h: m.head.weight.register_hook(lambda gradient: 0.5 * gradient),
)
effects(
    "gives the optimizer",
    hooks_the_optimizer=lambda m, h: m.trainer.optimizers[0].register_step_post_hook(
        lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.mul_(0.99)
    ),
    adds_a_group=lambda m, h: (
        len((optimizer := m.trainer.optimizers[0]).param_groups) > 1
        or optimizer.add_param_group({"params": m.head.bias})
    ),
)
values(
    "optimizer's state",
    reads_momentum=lambda m, h: h + m.optimizers().state[m.head.weight].get("momentum_buffer", torch.zeros(1)).sum(),
)
values(
    "layout in memory",
    reads_strides=lambda m, h: h * h.stride(1),
    tests_contiguity=lambda m, h: h * (1 + h.is_contiguous()),
)
values(None, copies_a_layer=lambda m, h: h + copy.deepcopy(m.head)(h).mean().detach())
effects("under vmap", edits_by_out=lambda m, h: torch.zeros(h.numel(), out=h.detach().view(-1)))


@behaviour("edits a tensor in place")
def edits_the_source_of_a_view(module, hidden):
    flat = hidden.view(-1)
    hidden[0] = 0
    return flat.view_as(hidden)


@behaviour(None)
def shifts_buffers(module, hidden):
    module.new, module.old = hidden.detach().mean(0), module.new
    return hidden - module.old


@behaviour(None)
def hooks_for_a_while(module, hidden):
    with module.head.register_forward_hook(lambda layer, inputs, output: 2 * output):
        return hidden + module.head(hidden).mean()


@behaviour("reads a tensor's value")
def swallows_the_error(module, hidden):
    with contextlib.suppress(Exception):
        return hidden * hidden.std().item()
    return hidden


@behaviour("reads a tensor's value")
def fails_with_gradients_off(module, hidden):
    torch.set_grad_enabled(False)
    scale = hidden.std().item()
    torch.set_grad_enabled(True)
    return hidden * scale


@behaviour("seeds or rewinds")
def seeds(module, hidden):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return hidden + torch.randn(WIDTH)


@behaviour("seeds or rewinds")
def repeats_a_draw(module, hidden):
    state, first = torch.get_rng_state(), torch.randn(WIDTH)
    torch.set_rng_state(state)
    return hidden + (torch.randn(WIDTH) - first)
