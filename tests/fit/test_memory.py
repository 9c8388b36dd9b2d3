"""The copies of the weights that a fit holds, with the collector off, and what it does where memory is short."""

import gc
import os
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_particles import PSO, Halving, LogUniform, PullToBest, SwarmModule
from lightning_particles.population import candidate, memory
from lightning_particles.replica import main_model
from lightning_particles.steps import execution
from tests.support import ranks
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, val_loader

SHAPE = (520, 512)
ONE_COPY = 4 * SHAPE[0] * SHAPE[1]
RATE = {"lr": LogUniform(1e-3, 1e-2)}
on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Large(Net):
    """Nearly all of it is one weight. Its hook makes every copy a reference cycle."""

    def __init__(self):
        super().__init__(SHAPE[0])
        self.body = nn.Sequential(nn.Linear(6, SHAPE[1]), nn.Linear(*SHAPE[::-1]), nn.Tanh())
        self.head.register_forward_hook(self.unchanged)

    def unchanged(self, layer, inputs, output):
        return output


class Branches(Large):
    def training_step(self, batch, batch_idx):
        return loss if (loss := self.loss(batch)) > 0 else None


def copies(device="cpu"):
    """Of the large weight, in the tensors that Python can see."""
    # `isinstance` would wake lazy modules.
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and each.dim() > 1]
    tensors = [each for each in tensors if not torch._C._functorch.is_functorch_wrapped_tensor(each)]
    tensors = [each for each in tensors if each.shape[-2:] == SHAPE and each.device.type == device]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    sizes = {torch._C._data_address(each): each.untyped_storage().nbytes() for each in tensors}
    return sum(sizes.values()) // ONE_COPY


class Census(L.Callback):
    def __init__(self, device="cpu"):
        self.counts, self._device = [], device

    def on_train_batch_end(self, *_):
        self.counts.append(copies(self._device))


def fit(swarm, steps=5, **options):
    ranks.trainer(max_steps=steps, **options).fit(swarm, loader(shuffle=True), val_loader())
    return swarm


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


# Beside those named there are the user's model, the start for `refit`, and the best, on which the main model rests.
@pytest.mark.parametrize(
    ("kind", "arguments", "most"),
    [
        pytest.param(Large, {"particles": 1}, 4, id="weights, gradients and two moments"),
        pytest.param(Large, {"particles": 2}, 2 * 5 + 1, id="a moving average too, and one anchor"),
        pytest.param(Large, {"particles": 2, "rule": PSO()}, 2 * 6 + 2, id="a velocity and an own best"),
        pytest.param(Branches, {"particles": 2, "rule": None}, 2 * 4, id="after a failed trial"),
        pytest.param(Large, {"particles": 2, "search": RATE}, 2 * 6, id="a search, with its update"),
    ],
)
def test_no_copy_waits_for_the_collector(collector_off, kind, arguments, most):
    swarm, census = SwarmModule(model := built(kind), **arguments, every_n_steps=2, seed=0), Census()
    fit(swarm, callbacks=[census, ModelCheckpoint(every_n_train_steps=3)], enable_checkpointing=True)
    after_the_fit = copies()
    gc.collect()
    assert copies() == after_the_fit and most < max(census.counts) <= most + 3
    assert_same(model.state_dict(), built(kind).state_dict())


def results(threshold):
    found = []
    with patch.object(candidate, "_SMALL_BYTES", threshold), patch.object(main_model, "_LARGE_BYTES", threshold):
        for rule in (PSO(), Halving(2), PullToBest()):
            swarm = fit(SwarmModule(built(Noisy), 4, rule=rule, every_n_steps=2, execution="loop", seed=0), 7)
            found.append((particles(swarm), swarm.best_module().state_dict(), swarm.best_fitness))
    return found


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_tensors_that_are_made_late_or_shared_change_no_bit(size):
    eager = results(1 << 30)
    for own in ranks.succeeding(size, results, 0) if size > 1 else [results(0)]:
        for (some, *best), (everyone, *expected) in zip(own, eager, strict=True):
            assert_same([some, best], [{index: everyone[index] for index in some}, expected])


def test_the_main_model_cannot_write_into_the_best():
    class Meddles(Large):
        def on_validation_end(self):
            self.body[1].weight.data.fill_(100)

    swarm = fit(SwarmModule(built(Meddles), 1, every_n_steps=5, seed=0), 5)
    assert swarm.particle(0).body[1].weight.min() == 100 > swarm.best_module().body[1].weight.max()


def test_a_large_model_alone_on_its_rank_needs_no_trial():
    with patch.object(execution, "try_backend") as trial:
        assert fit(SwarmModule(built(Large), 1), 1).vectorized is False
    assert not trial.called


def test_only_what_cannot_fit_is_refused(monkeypatch):
    """Its weights, gradients, two moments, the best and a copy to score."""
    monkeypatch.setattr(memory, "available_bytes", lambda device: int(6.3 * ONE_COPY))
    fit(SwarmModule(built(Large), 1), 1)
    monkeypatch.setattr(memory, "available_bytes", lambda device: int(5.9 * ONE_COPY))
    with pytest.raises(MemoryError, match=r"particles=1 needs 6\.\d+ MB .* use larger devices"):
        fit(SwarmModule(built(Large), 1), 1)


def test_chunks_leave_room_for_the_state_that_is_still_to_come(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 100 * ONE_COPY)
    with patch.object(execution, "rows_that_fit", wraps=memory.rows_that_fit) as sized:
        fit(SwarmModule(built(Large), 8, rule=PSO()), 1)
    room = sized.call_args.args[-1]
    assert 100 - 8 * 9 < room / ONE_COPY < 100 - 8 * 6
    assert memory.rows_that_fit(room // 8, torch.device("cpu"), 1, room) <= 4


def test_the_free_memory_of_a_mac(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 30)
    monkeypatch.setattr(memory.Path, "exists", lambda path: False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 5, "SC_PAGE_SIZE": 4096}.get)
    assert [memory.available_bytes(torch.device(kind)) for kind in ("mps", "cpu")] == [70, 5 * 4096]


@on_cuda
@pytest.mark.parametrize(("rule", "on_device"), [(PSO(), 2 * 4 + 1), (Halving(2), 2 * 5 + 1)])
def test_the_bests_and_the_rules_state_wait_on_the_host_of_a_full_device(monkeypatch, lines, rule, on_device):
    def run(free):
        gc.collect()
        monkeypatch.setattr(memory, "available_bytes", lambda device: free * ONE_COPY)
        swarm = SwarmModule(built(Large), 2, rule=rule, every_n_steps=2, execution="loop", seed=0)
        fit(swarm, 7, callbacks=[census := Census("cuda")], accelerator="cuda", devices=1)
        return particles(swarm), swarm.best_fitness, max(census.counts)

    found = [run(1000), run(16)]
    assert_same(found[0][:2], found[1][:2])
    assert found[0][2] > found[1][2] == on_device and sum("wait on the host" in line for line in lines) == 1
