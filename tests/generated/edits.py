"""Edits of a model or its optimizer, which a scenario makes in some hook of the model or of a callback.

An edit is a function of the model, the Trainer, and how often it has been made before.
"""

import copy
import enum
import functools
import types

import numpy as np
import torch
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn

from tests.generated.models import registry
from tests.support.basics import tensors

EDITS, edit = registry()
GRADIENT_EDITS, gradient_edit = registry()
X = tensors(12, 2)[0]
SETTINGS = {"weight": 1.0}
LEVEL = 1.0


class Phase(enum.Enum):
    EARLY, LATE = 1.0, 0.5


def reset_globals():
    global LEVEL
    SETTINGS["weight"] = LEVEL = Editable.share = 1.0


def groups(trainer):
    return trainer.optimizers[0].param_groups


@edit
def only_read(model, trainer, time):
    float(model.head.weight.detach().norm()), groups(trainer)[0]["lr"], model.gain


@edit
def set_attribute(model, trainer, time):
    model.gain = 1 + 0.1 * (time % 4)


@edit
def decay_attribute(model, trainer, time):
    model.gain *= 0.95


@edit
def attribute_from_weights(model, trainer, time):
    model.gain = 1 / (0.5 + float(model.head.weight.detach().abs().max()))


@edit
def update_hparams(model, trainer, time):
    model.hparams.update(sharpness=1 + time % 3)


@edit
def set_private(model, trainer, time):
    model._sharpness = 1 + time % 2


@edit
def set_lambda(model, trainer, time):
    model.squash = lambda logits: logits * (1 + 0.1 * (time % 3))


@edit
def wrap_method(model, trainer, time):
    @functools.wraps(nn.Linear.forward)
    def forward(layer, x):
        return nn.Linear.forward(layer, x) * 0.8

    model.head.forward = types.MethodType(forward, model.head)


@edit
def swap_layer(model, trainer, time):
    model.act = nn.Tanh() if time % 2 else nn.Sigmoid()


@edit
def body_to_eval(model, trainer, time):
    model.body.eval()


@edit
def freeze_then_thaw(model, trainer, time):
    model.head.weight.requires_grad_(time >= 4)


@edit
def forward_hook(model, trainer, time):
    if not model.act._forward_hooks:
        model.act.register_forward_hook(lambda layer, inputs, output: output * 0.7)


@edit
def passing_hook(model, trainer, time):
    if time < 4 and not model.head._forward_pre_hooks:
        model.head.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 0.3)
    elif time >= 4:
        model.head._forward_pre_hooks.clear()


@edit
def gradient_mask(model, trainer, time):
    if model.head.bias.requires_grad and not model.head.bias._backward_hooks:
        model.head.bias.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0.0, 1.0]))


@edit
def clamp_weights(model, trainer, time):
    model.head.weight.data.clamp_(-0.3, 0.3)


@edit
def shrink_weights(model, trainer, time):
    with torch.no_grad():
        for parameter in model.head.parameters():
            parameter.mul_(0.97)


@edit
def rebind_weights(model, trainer, time):
    model.head.weight.data = model.head.weight.data / model.head.weight.data.norm(dim=1, keepdim=True)


@edit
def reset_bias(model, trainer, time):
    nn.init.zeros_(model.head.bias)


@edit
def load_layer(model, trainer, time):
    model.head.load_state_dict({name: each.round(decimals=1) for name, each in model.head.state_dict().items()})


@edit
def clear_moments(model, trainer, time):
    if time % 4 == 0:
        trainer.optimizers[0].state.clear()


@edit
def halve_moments(model, trainer, time):
    for state in trainer.optimizers[0].state.values():
        for name in {"exp_avg", "momentum_buffer"} & state.keys():
            state[name].mul_(0.5)


@edit
def scale_rate(model, trainer, time):
    for group in groups(trainer):
        group["lr"] *= 0.9


@edit
def warm_up_by_hand(model, trainer, time):
    for group in groups(trainer):
        group["lr"] = model.hparams.lr * min(1.0, (time + 1) / 6)


@edit
def set_rate(model, trainer, time):
    groups(trainer)[0]["lr"] = 0.03


@edit
def set_decay(model, trainer, time):
    groups(trainer)[-1]["weight_decay"] = 0.1 * (time % 3)


@edit
def edit_scheduler(model, trainer, time):
    for config in trainer.lr_scheduler_configs:
        config.scheduler.gamma = 0.3


@edit
def new_optimizers(model, trainer, time):
    if time in (4, 6):
        trainer.strategy.setup_optimizers(trainer)


@edit
def floor_rate(model, trainer, time):
    for group in groups(trainer):
        group["lr"] = max(0.03, 0.8 * group["lr"])


@edit
def restart_schedule(model, trainer, time):
    for config in trainer.lr_scheduler_configs:
        if hasattr(config.scheduler, "base_lrs"):
            config.scheduler.base_lrs = [0.04 for _ in config.scheduler.base_lrs]


@edit
def step_scheduler(model, trainer, time):
    for config in trainer.lr_scheduler_configs:
        if not config.reduce_on_plateau and time < 6:
            config.scheduler.step()


@edit
def attribute_from_rate(model, trainer, time):
    model.gain = 1 + 2 * groups(trainer)[0]["lr"]


@edit
def edit_array(model, trainer, time):
    model.offsets += np.array([0.05, 0.0, -0.05], dtype=np.float32)


@edit
def edit_nested(model, trainer, time):
    model.options["logits"]["scale"] = 1 - 0.1 * (time % 3)


@edit
def edit_helper(model, trainer, time):
    model.helper.temperature = 1 + float(model.head.bias.detach().abs().mean())


@edit
def edit_buffer(model, trainer, time):
    model.prior.lerp_(model.head.bias.detach(), 0.3)


@edit
def tensor_from_weights(model, trainer, time):
    model.gain = 1 / (0.5 + model.head.weight.detach().abs().mean())


@edit
def calibrate(model, trainer, time):
    with torch.no_grad():
        model.gain = 1 / (0.5 + model.head(X[:, :1].expand(-1, model.head.in_features)).std().item())


@edit
def keep_record(model, trainer, time):
    """Nothing in training reads it."""
    model.record = max(model.record, model.head.weight.detach().norm().item())


@edit
def record_for_later(model, trainer, time):
    model.late_record = model.head.weight.detach().abs().mean().item()


@edit
def plateau_by_hand(model, trainer, time):
    score = model.head.weight[0, 0].item()
    if score > model.record + 0.01:
        model.record = score
    else:
        groups(trainer)[0]["lr"] *= 0.8


@edit
def edit_global_dict(model, trainer, time):
    SETTINGS["weight"] *= 0.9


@edit
def rebind_global(model, trainer, time):
    global LEVEL
    LEVEL *= 0.9


@edit
def edit_class(model, trainer, time):
    Editable.share *= 0.9


@edit
def set_clipping(model, trainer, time):
    if model.automatic_optimization:
        trainer.gradient_clip_val = 0.8 * (trainer.gradient_clip_val or 0.5)


@edit
def edit_norm_layers(model, trainer, time):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.reset_running_stats()
            layer.momentum = 0.5
        elif isinstance(layer, nn.LayerNorm):
            layer.eps = 0.1


@edit
def load_all(model, trainer, time):
    model.load_state_dict({name: each * 0.98 if "head" in name else each for name, each in model.state_dict().items()})


@edit
def replace_parameter(model, trainer, time):
    if time == 4:
        model.head.bias = nn.Parameter(torch.ones(3))


@edit
def replace_head(model, trainer, time):
    if time == 4:
        model.head = copy.deepcopy(model.head)
        trainer.strategy.setup_optimizers(trainer)


@edit
def edit_through_numpy(model, trainer, time):
    model.head.weight.detach().numpy()[0] *= 0.9


@edit
def edit_through_optimizer(model, trainer, time):
    torch._foreach_mul_([each.data for each in groups(trainer)[0]["params"] if each.requires_grad], 0.98)


@edit
def optimizer_hook(model, trainer, time):
    if not (optimizer := trainer.optimizers[0])._optimizer_step_post_hooks:
        optimizer.register_step_post_hook(lambda own, *_: own.param_groups[0]["params"][0].data.mul_(0.98))


@edit
def set_optimizer_attribute(model, trainer, time):
    trainer.optimizers[0].shrink = 0.98


@edit
def wrap_step(model, trainer, time):
    if not hasattr(optimizer := trainer.optimizers[0], "is_wrapped"):
        optimizer.is_wrapped, step = True, optimizer.step

        @functools.wraps(step)
        def shrinking(*args, **kwargs):
            loss = step(*args, **kwargs)
            optimizer.param_groups[0]["params"][0].data.mul_(0.98)
            return loss

        optimizer.step = shrinking


@edit
def keep_anchor(model, trainer, time):
    model.anchors = {"bias": copy.deepcopy(model.head.bias).requires_grad_(False)}


@edit
def backward_hook(model, trainer, time):
    if not model.act._backward_hooks:
        model.act.register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] * 0.5,))


@edit
def drop_schedulers(model, trainer, time):
    if time >= 4:
        trainer.lr_scheduler_configs.clear()


@edit
def add_scheduler(model, trainer, time):
    if not trainer.lr_scheduler_configs and model.automatic_optimization:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers[0], 0.9)
        trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler, interval="step"))


@edit
def set_momentum(model, trainer, time):
    for group in groups(trainer):
        group.update({"betas": (0.5, 0.9)} if "betas" in group else {"momentum": 0.5})


@edit
def delete_attribute(model, trainer, time):
    if hasattr(model, "_sharpness"):
        del model._sharpness
    else:
        model._sharpness = 2


@edit
def keep_teacher(model, trainer, time):
    """A copy that is no submodule, and that the step uses."""
    model.teachers = [copy.deepcopy(model.head).requires_grad_(False)]


# These edit only some particles, and print so that they look like observers where they do not.


def is_chosen(model, column=0):
    return model.head.weight[1, column].item() > 0.1


@edit
def shrink_if_positive(model, trainer, time):
    print("checked")
    if model.head.weight[0, 1] > 0:
        model.head.weight.data.mul_(0.9)


@edit
def set_if_chosen(model, trainer, time):
    print("checked")
    if is_chosen(model):
        model.gain = 0.8


@edit
def freeze_if_chosen(model, trainer, time):
    print("checked")
    if is_chosen(model, 1):
        model.head.bias.requires_grad_(False)


@edit
def cut_rate_if_chosen(model, trainer, time):
    print("checked")
    if is_chosen(model, 2):
        groups(trainer)[0]["lr"] *= 0.8


@edit
def clear_moments_if_chosen(model, trainer, time):
    print("checked")
    if is_chosen(model):
        trainer.optimizers[0].state.clear()


@edit
def prune_listed(model, trainer, time):
    print("checked")
    for index in model.head.bias.detach().gt(0.5).nonzero():
        model.head.bias.data[index] = 0.0


@edit
def set_if_sign_is(model, trainer, time):
    print("checked")
    if np.sign(model.head.weight.detach().numpy()[2, 0]) == 1:
        model._sharpness = 2


@edit
def next_phase_if_chosen(model, trainer, time):
    model.phase = Phase.LATE if is_chosen(model) else Phase.EARLY


@edit
def swap_if_chosen(model, trainer, time):
    print("checked")
    if is_chosen(model):
        model.act = nn.Sigmoid()


@edit
def partial_from_weights(model, trainer, time):
    model.squash = functools.partial(torch.mul, other=1 / (0.5 + model.head.weight.detach().abs().max().item()))


@edit
def set_if_hyperparameter(model, trainer, time):
    print("checked")
    if model.hparams.width == 5 or model.hparams.value > 0.6 or model.hparams.lr > 0.08:
        model.gain = 0.7


@edit
def set_if_rate_is_high(model, trainer, time):
    print("checked")
    if groups(trainer)[0]["lr"] > 0.061:
        model.gain = 0.7


@gradient_edit
def read_gradients(model, trainer, time):
    sum(float(each.grad.norm()) for each in model.parameters() if each.grad is not None)


@gradient_edit
def drop_gradient(model, trainer, time):
    if time < 5:
        model.head.bias.grad = None


@gradient_edit
def centre_gradient(model, trainer, time):
    if (gradient := model.head.weight.grad) is not None:
        gradient -= gradient.mean(1, keepdim=True)


class Editable:
    """Lets the edits of attributes show in the output."""

    record, share, teachers, anchors, phase = -10.0, 1.0, (), types.MappingProxyType({}), Phase.EARLY

    def prepare(self, value):
        super().prepare(value)
        self.offsets, self.options = np.zeros(3, dtype=np.float32), {"logits": {"scale": 1.0}}
        self.helper, self.late_record = types.SimpleNamespace(temperature=1.0), 0.0
        self.register_buffer("prior", torch.zeros(3))

    def squash(self, logits):
        return logits

    def forward(self, x):
        logits = super().forward(x) * self.options["logits"]["scale"] / self.helper.temperature
        logits = logits + self.prior + torch.tensor(self.offsets)
        return self.squash(logits) * self.hparams.get("sharpness", 1) / getattr(self, "_sharpness", 1)

    def criterion(self, logits, y):
        loss = super().criterion(logits * (1 + self.late_record) if self.global_step == 9 else logits, y)
        loss = loss + sum((self.head.weight - each.weight).square().sum() for each in self.teachers)
        loss = loss + sum((self.head.bias - each).square().sum() for each in self.anchors.values())
        return loss * self.phase.value * SETTINGS["weight"] * LEVEL * self.share
