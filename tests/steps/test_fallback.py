"""A step that vmap gets wrong, or gives up on halfway, still ends where a plain fit ends."""

import inspect
from functools import partial

import pytest
import torch
import torchmetrics as tm

from lightning_particles import SwarmModule
from lightning_particles.population.storage import checksums
from lightning_particles.vmap.lowerings import LOWERINGS
from lightning_particles.vmap.mode import _is_ordinary
from tests.support import late
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader


def assert_looped_like_plain_fits(kind):
    def scale(module, index):
        module.head.weight.mul_(1 + index)

    swarm = SwarmModule(built(kind), 2, rule=None, init=scale, seed=0)
    trainer().fit(swarm, loader())
    for index in range(2):
        plain = built(kind)
        with torch.no_grad():
            scale(plain, index)
        trainer().fit(plain, loader())
        assert_same(dict(swarm.particle(index).state_dict()), dict(plain.state_dict()), exact=False)
    assert not swarm.vectorized


def test_a_kernel_that_is_silently_wrong_under_vmap_is_looped_over(lines, monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.tanh, lambda level, input: input.sigmoid())
    _is_ordinary.cache_clear()
    assert_looped_like_plain_fits(Net)
    assert any("Looping" in line and "did not reproduce" in line for line in lines)


def test_a_step_that_fails_under_vmap_changes_the_rate_and_attributes_only_once():
    class FailsLate(Net):
        weight = 1.0

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 3:
                self.optimizers().param_groups[0]["lr"] *= 0.5
                self.weight *= 2
                self.log("item", loss.item())
            return loss + 0.1 * self.weight * self.head.bias.sum()

    assert_looped_like_plain_fits(FailsLate)


def test_a_step_that_fails_under_vmap_counts_only_once_in_the_epochs_metrics():
    class FailsLate(Net):
        def __init__(self):
            super().__init__()
            self.summed = tm.MeanSquaredError()
            self.listed = tm.SpearmanCorrCoef()

        def training_step(self, batch, batch_idx):
            for name in ("summed", "listed"):
                getattr(self, name).update(self(batch[0])[:, 0].detach(), batch[0][:, 0])
                self.log(name, getattr(self, name), on_step=False, on_epoch=True)
            loss = self.loss(batch)
            return 2 * loss if batch_idx == 3 and loss.item() > 0 else loss

    swarm, logs = SwarmModule(built(FailsLate), 2, rule=None, init="copy", seed=0), []
    for model in (swarm, built(FailsLate)):
        run = trainer(max_epochs=1)
        run.fit(model, loader())
        logs.append([run.callback_metrics[name] for name in ("summed", "listed")])
    assert_same(*logs, exact=False)
    assert not swarm.vectorized


@pytest.mark.parametrize("name", late.BEHAVIOURS)
def test_code_that_starts_after_the_trial_step_means_what_it_means_in_a_plain_fit(name, lines):
    behaviour = late.BEHAVIOURS[name]
    make = partial(late.Late, [(behaviour, 2)])
    swarm = late.assert_swarm_ends_at(late.plain_states(make, max_epochs=1), make, "auto", max_epochs=1)
    said = [line for line in lines if line.startswith("Looping")]
    assert swarm.vectorized == (behaviour.why is None), said
    assert all(behaviour.why in line and "late.py:" in line for line in said), said


def test_the_line_names_the_users_file_and_line_and_a_remedy(lines):
    class Reads(Net):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss / loss.item()

    trainer(max_epochs=1).fit(SwarmModule(Reads(), 2), loader())
    (line,) = [each for each in lines if each.startswith("Looping")]
    assert f"{__file__}:{inspect.getsourcelines(Reads.loss)[1] + 2}; log or compute with the tensor" in line


@pytest.mark.parametrize("step", ["training_step", "validation_step"])
def test_a_tensor_that_is_kept_in_a_global_stays_usable_and_each_particle_adds_its_own(step, lines):
    def keeping(self, batch, batch_idx):
        if self.current_epoch:
            KEPT.append({"bias": self.head.bias.detach().sum()})
        return getattr(Net, step)(self, batch, batch_idx)

    KEPT.clear()
    swarm = SwarmModule(built(type("Keeps", (Net,), {step: keeping})), 3, rule=None, init="reset", seed=0)
    trainer().fit(swarm, loader(8), val_loader())
    assert len({float(each["bias"]) for each in KEPT}) >= 3
    assert any("outside the module" in line for line in lines)


KEPT = []


def test_a_fitness_that_later_edits_a_weight_leaves_the_particles_alone():
    def fitness(module, batch):
        if module.current_epoch:
            module.head.weight.zero_()
        return module.loss(batch)

    swarm, plain = SwarmModule(built(Net), 2, rule=None, init="copy", batches="shared", fitness=fitness), built(Net)
    for model in (swarm, plain):
        trainer().fit(model, loader(), val_loader())
    assert_same(dict(swarm.particle(1).state_dict()), dict(plain.state_dict()), exact=False)


def test_forward_hooks_that_differ_between_particles_are_looped_over():
    class Scales(Net):
        def on_train_epoch_end(self):
            scale = float(self.head.weight.detach().norm())
            self.body.register_forward_hook(lambda layer, inputs, output: output * scale)

    assert_looped_like_plain_fits(Scales)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex64])
def test_a_checksum_sees_order_and_signs(dtype):
    module, values = torch.nn.Module(), torch.arange(1, 1 + (1 << 17)).remainder(251).to(dtype)
    variants = [values, values.roll(1), values.roll(1 << 16), values.flip(0), -values]
    for number, variant in enumerate([*variants, values.clone()]):
        module.register_buffer(f"b{number}", variant)
    sums = checksums(module, list(dict(module.named_buffers()))).tolist()
    assert len(set(sums)) == len(variants) and sums[0] == sums[-1]


def test_buffers_that_the_loop_rebinds_to_each_other_keep_their_values():
    make = partial(late.Late, [(late.BEHAVIOURS["shifts_buffers"], 4)])
    late.assert_swarm_ends_at(late.plain_states(make, max_epochs=1), make, "loop", max_epochs=1)
