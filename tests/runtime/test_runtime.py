"""Pins the private names of PyTorch, Lightning and torchmetrics in `runtime/`.

The loop state that a resume rewrites is pinned by `test_resume.py`.
"""

import warnings

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler

from lightning_particles.runtime import lightning, pytorch
from tests.support import zoo
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader


def test_a_level_opened_by_hand_is_vmap():
    x = torch.randn(3, 4, 2)
    with pytorch.vmap_level(4) as level:
        inside = pytorch.add_batch_dim(x, 1, level)
        assert pytorch.is_batched(inside) and not pytorch.is_batched(x) and inside.shape == (3, 2)
        result = pytorch.remove_batch_dim(inside.softmax(0), level, 4, 0)
        assert pytorch.remove_batch_dim(x, level, 4, 0).shape == (4, 3, 4, 2)
    assert_same(result, torch.vmap(lambda each: each.softmax(0), 1)(x))


def test_a_dispatch_mode_sees_the_particle_axis_first():
    class Shapes(pytorch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.Tag.nondeterministic_seeded in func.tags:
                self.shape = result.shape
            return result

    with pytorch.vmap_level(5), Shapes() as mode:
        torch.rand(2)
    assert mode.shape == (5, 2)


def test_a_parameter_can_stand_for_a_stack_for_a_while():
    parameter, stack = torch.nn.Parameter(torch.ones(2)), torch.randn(2, 3)
    view = parameter[:1]
    with pytorch.vmap_level(3) as level:
        pytorch.swap_tensors(parameter, other := pytorch.add_batch_dim(stack, 1, level))
        assert type(parameter) is torch.nn.Parameter and pytorch.batch_dim(parameter) == 1
        assert pytorch.physical(parameter) is stack
        with pytorch.outside_vmap():
            stack.requires_grad_()
        pytorch.swap_tensors(parameter, other)
    view.sum().backward()
    assert parameter.grad.tolist() == [1, 0] and pytorch.has_aliases(view) and not pytorch.has_aliases(torch.ones(1))


def test_hook_tables():
    layer = torch.nn.Sequential(torch.nn.Tanh())
    layer.register_forward_pre_hook(print), layer.register_forward_hook(repr)
    layer.register_full_backward_pre_hook(min), layer.register_full_backward_hook(max)
    tables = (*pytorch.forward_hooks(layer), *pytorch.backward_hooks(layer), pytorch.children_table(layer))
    assert [list(table.values()) for table in tables] == [[print], [repr], [min], [max], [layer[0]]]


def test_tensors_and_trees():
    layer = torch.nn.BatchNorm1d(2)
    parameters, buffers = pytorch.tensor_tables(layer)
    assert parameters["weight"] is layer.weight and buffers["running_mean"] is layer.running_mean
    before = pytorch.version(layer.running_mean)
    assert pytorch.version(layer.running_mean.add_(1)) > before
    leaves, structure = pytorch.tree_flatten({"a": (1, [2.0])})
    assert pytorch.tree_map_only(int, str, pytorch.tree_unflatten(leaves, structure)) == {"a": ("1", [2.0])}


def test_optimizers():
    optimizer = torch.optim.SGD(Net().parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    pytorch.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    assert not pytorch.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert pytorch.has_step_hooks(optimizer)


def test_a_relabelled_seed_is_saved_with_the_state_and_leaves_the_stream_alone():
    torch.manual_seed(1)
    state, expected = torch.get_rng_state(), torch.rand(3)
    torch.set_rng_state(state)
    pytorch.relabel_seed(2**64 - 1)
    assert torch.initial_seed() == 2**64 - 1 and torch.equal(torch.rand(3), expected)
    torch.set_rng_state(state)
    assert torch.initial_seed() == 1 and pytorch.state_bytes(torch.default_generator) == state.numpy().tobytes()


def test_metrics():
    metric = tm.MeanSquaredError()
    assert set(pytorch.metric_defaults(metric)) == {"sum_squared_error", "total"}
    assert pytorch.states_are_sums(metric) and not pytorch.states_are_sums(tm.MaxMetric())
    assert metric(torch.ones(1), torch.zeros(1)) == vars(metric)[pytorch.FORWARD_CACHE] == metric.compute() == 1
    metric.total = metric.total + 1
    pytorch.count_updates(metric, 1)
    assert (metric.update_count, metric.compute()) == (2, 0.5)


def test_module_attributes():
    module = zoo.Net()
    lightning.set_hyperparameters(module, {"a": 1})
    assert vars(module)[lightning.HPARAMS] == module.hparams == module.hparams_initial == {"a": 1}
    assert {lightning.TRAINER, lightning.CURRENT_HOOK} <= lightning.FRAMEWORK_ATTRIBUTES
    module.trainer = run = trainer()
    assert vars(module)[lightning.TRAINER] is run


def test_loaders():
    combined = CombinedLoader([loader(), loader(8)], "max_size_cycle")
    assert lightning.combined_length(combined) == 5 and not lightning.is_sequential(combined)
    assert lightning.is_sequential(CombinedLoader([loader()], "sequential"))
    sampled = loader(sampler=DistributedSampler(range(40), 1, 0))
    lightning.set_sampler_epoch(sampled, 7)
    L.seed_everything(0, workers=True, verbose=False)
    lightning.seed_workers_as_rank_zero(sampled)
    assert (sampled.sampler.epoch, sampled.worker_init_fn.keywords) == (7, {"rank": 0})


def test_the_fit_loop():
    class Asks(zoo.TransfersBatches):
        def training_step(self, batch, batch_idx):
            run = self.trainer
            seen.append((lightning.is_accumulating(run), lightning.validation_is_due(run)))
            assert lightning.transfer_batch(run, [torch.zeros(1)]) == [torch.ones(1)]
            again = lightning.log_again(self, "index", torch.tensor(float(batch_idx)), None)
            assert again == (batch_idx > 0)
            if not again:
                self.log("index", float(batch_idx), on_epoch=True)
            return self.loss(batch)

    seen, train, validation = [], loader(), val_loader()
    run, model = trainer(max_epochs=1, accumulate_grad_batches=2), built(Asks)
    run.fit(model, train, validation)
    assert seen == [(True, False), (False, False), (True, False), (False, False), (False, True)]
    assert (lightning.latest_metrics(run)["index_step"], lightning.latest_metrics(run)["index_epoch"]) == (4, 2)
    assert lightning.train_source(run).dataloader() is train and lightning.validation_source(run).instance is validation
    assert [type(each) for each in lightning.configured_optimizers(model)[0]] == [torch.optim.AdamW]


def test_manual_steps_are_counted():
    class Counts(zoo.TwoOptimizers):
        def training_step(self, batch, batch_idx):
            lightning.count_manual_step(self.trainer)

    run = trainer(max_epochs=1)
    run.fit(Counts(), loader())
    assert run.global_step == 5


@pytest.mark.parametrize("synced", [False, True])
def test_sync_batchnorm_is_noticed(synced):
    assert lightning.syncs_batchnorm(trainer(sync_batchnorm=synced)) == synced


def test_a_lazy_copy_shares_its_memory_until_either_is_written():
    for written in range(2):
        pair = target, source = torch.zeros(2, 3), torch.ones(2, 3)
        version = target._version
        pytorch.copy_lazily(target, source)
        assert target._version > version
        assert torch._C._data_address(target) == torch._C._data_address(source)
        pair[written].add_(1)
        assert (pair[written].sum(), pair[1 - written].sum()) == (12, 6)
    view = (target := torch.zeros(2, 3))[1].detach()
    pytorch.copy_lazily(target, torch.ones(2, 3))
    assert view.tolist() == [1, 1, 1]
    exported = (target := torch.zeros(3)).numpy()
    pytorch.copy_lazily(target, torch.ones(3))
    assert exported.tolist() == [1, 1, 1]
