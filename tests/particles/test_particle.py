import copy
import gc
import operator
import pickle
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_particles.particles import Particle, Species


class Layer(Particle):
    def __init__(self, weight=0.0, bias=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([weight]))
        self.bias = nn.Parameter(torch.tensor([bias]))


class Net(Particle):
    def __init__(self, **config):
        super().__init__()
        self.layer0 = Layer(1.0, 2.0)
        if config:
            self.set_param_config(**config)
        self.layer1 = Layer(3.0, 4.0)


class Awkward(Particle):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.ones(2, 3).T)
        self.image = nn.Parameter(torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last))
        self.wide = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.narrow = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        self.inner = nn.Sequential(Layer())
        self.inner[0].weight = self.narrow
        self.register_buffer("count", torch.tensor(3))


def values(module):
    return [parameter.item() for parameter in module.parameters()]


def switches(module):
    return [config.operational for config in Species.from_module(module).configs]


OPERATORS = ["add", "sub", "mul", "truediv", "pow"]
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@quick
@given(
    rows=st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=5, max_size=5),
    name=st.sampled_from(OPERATORS),
    form=st.sampled_from(["particle", "number", "reflected", "in place", "in place number", "itself"]),
    number=st.floats(-3, 3) | st.integers(-3, 3),
    seed=st.integers(0, 1000),
)
def test_arithmetic_is_tensor_arithmetic(rows, name, form, number, seed):
    generator = torch.Generator().manual_seed(seed)
    a = Awkward().randn(generator)
    b = a.rand(generator)
    for (path, parameter), (operational, clone, requires_grad) in zip(a.named_parameters(), rows, strict=True):
        b.set_param_config(operational, clone, path)
        parameter.requires_grad_(requires_grad)
    objects = list(a.parameters())
    old_a, old_b = ([parameter.detach().clone() for parameter in x.parameters()] for x in (a, b))
    op, in_place = getattr(operator, name), form.startswith("in place")

    def operands(x, y):
        return {"particle": (x, y), "in place": (x, y), "reflected": (number, x), "itself": (x, x)}.get(
            form, (x, number)
        )

    result = getattr(operator, f"i{name}" if in_place else name)(*operands(a, b))

    assert type(result) is Awkward and (result is a) == in_place
    assert result.inner[0].weight is result.narrow
    assert result.count == 3 and (result.count is a.count) == in_place
    for got, own, x, y, row in zip(result.parameters(), objects, old_a, old_b, rows, strict=True):
        operational, clone, requires_grad = row
        torch.testing.assert_close(got, op(*operands(x, y)) if operational else x, rtol=0, atol=0, equal_nan=True)
        assert (got.stride(), got.requires_grad, got.is_leaf) == (x.stride(), requires_grad, True)
        shared = in_place or not (operational or clone)
        assert (got is own) == (got.data_ptr() == own.data_ptr()) == shared
        assert in_place or own.equal(x)
    assert all(map(torch.equal, b.parameters(), old_b))


@pytest.mark.parametrize("how", ["submodule", "name", "glob", "constructor"])
def test_two_layer_example(how):
    def configured(**config):
        net = Net(**config) if how == "constructor" else Net()
        if how == "submodule":
            net.layer0.set_param_config(**config)
        elif how != "constructor":
            net.set_param_config(**config, name="layer0" if how == "name" else "*0.*")
        return net

    net = configured(operational=False)
    assert values(2 * net) == [1, 2, 6, 8]
    assert net.layer0.weight is not (2 * net).layer0.weight
    net = configured(operational=False, clone=False)
    assert net.layer0.weight is (2 * net).layer0.weight


def test_unary_operators_sums_and_other_scalars():
    net = Net()
    assert (values(+net), values(-net)) == ([1, 2, 3, 4], [-1, -2, -3, -4])
    for doubled in (sum([net, net.clone()]), np.float32(2) * net, torch.tensor(2.0) * net, net * np.int64(2)):
        assert values(doubled) == [2, 4, 6, 8]
    assert values(2 * net.layer1 + net.layer1) == [9, 12]


def test_one_edit_reaches_every_particle():
    net = Net()
    other = net.clone()
    other.layer1.set_param_config(operational=False, name="bias")
    assert values(2 * net) == [2, 4, 6, 4]


def test_an_optimizer_survives_in_place_arithmetic():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    net *= 2
    sum(net.parameters()).backward()
    optimizer.step()
    assert values(net) == [1, 3, 5, 7]


def test_ids_are_the_roots_however_a_submodule_was_attached():
    net = Net()
    net.layers = nn.ModuleList()
    net.layers.append(Layer())
    assert net.layers[0].get_param_id(net.layers[0].bias) == 5
    other = net.clone()
    assert other.layer1.get_param_id(other.layer1.weight) == other.get_param_id(other.layer1.weight) == 2
    with pytest.raises(ValueError, match="not one of"):
        net.get_param_id(other.layer1.weight)


def test_apply_param_config_goes_in_id_order():
    net, seen = Net(), []
    net.layer1.bias = net.layer0.weight
    net.layer1.apply_param_config(lambda param_id, config: seen.append(param_id) or setattr(config, "id", param_id))
    assert seen == [0, 2]
    assert [config.tags for config in Species.from_module(net).configs] == [{"id": 0}, {}, {"id": 2}]


def test_cloned_submodules_are_separate_positions():
    net = Net()
    net.layer1 = net.layer0.clone()
    net.set_param_config(operational=False, name="layer1")
    assert values(2 * net) == [2, 4, 1, 2]


def test_a_swapped_in_submodule_keeps_the_species_and_brings_its_configs():
    net = Net()
    other = net.clone()
    layer = Layer(5.0, 6.0)
    layer.set_param_config(operational=False, name="bias")
    net.layer1 = layer
    assert values(net + other) == [2, 4, 8, 6]


def test_detach_shares_parameters_but_not_configs():
    net = Net(operational=False)
    other = net.detach()
    assert all(map(operator.is_, net.parameters(), other.parameters()))
    other.set_param_config(operational=False, name="layer1.bias")
    assert (switches(net), switches(other)) == ([False, False, True, True], [False, False, True, False])
    part = net.layer1.detach()
    assert part.get_param_id(part.weight) == 0


def test_clone_from_takes_values_and_buffers_but_leaves_shared_tensors():
    class Norm(Particle, nn.BatchNorm1d):
        pass

    net, source = Norm(1), nn.BatchNorm1d(1).double()
    net.set_param_config(operational=False, clone=False, name="bias")
    for tensor in source.state_dict().values():
        tensor.fill_(7)
    other = net.clone_from(source)
    assert values(other + net) == [8, 0] and other.bias is net.bias
    assert (other.running_mean, net.running_mean, other.weight.dtype) == (7, 0, torch.float32)
    with pytest.raises(ValueError, match=r"'weight' has the shape \(1,\)"):
        net.clone_from(nn.BatchNorm1d(2))


def test_random_particles_follow_the_generator():
    net = Net(operational=False)
    state = torch.get_rng_state()
    for draw, sample in ((net.randn, torch.randn), (net.rand, torch.rand)):
        generator = torch.Generator().manual_seed(1)
        expected = [sample(1, generator=generator).item() for _ in range(2)]
        assert values(draw(generator.manual_seed(1))) == [1, 2, *expected]
    assert state.equal(torch.get_rng_state())


def test_map_params_reads_tags_and_checks_results():
    net = Net(operational=False)
    net.set_param_config(name="*.weight", scale=10)
    result = net.map_params(lambda config, a, b: getattr(config, "scale", 1) * a + b, net.clone())
    assert values(result) == [1, 2, 33, 8]
    with pytest.raises(ValueError, match=r"layer1\.weight"):
        net.map_params(lambda _, a: a.sum())
    with pytest.raises(TypeError, match=r"layer1\.weight"):
        net.map_params(lambda *_: None)


def test_integer_parameters_are_carried_over():
    net = Layer()
    net.index = nn.Parameter(torch.tensor(3), requires_grad=False)
    assert (net.randn() / 2).index == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_tags_survive_in_an_independent_species(duplicate):
    net = Net(kind="first")
    other = duplicate(net.clone())
    other.layer0.set_param_config(operational=False)
    assert Species.from_module(other).configs[0].kind == "first"
    assert (values(2 * other), values(2 * net)) == ([1, 2, 6, 8], [2, 4, 6, 8])


def test_a_dropped_particle_is_freed_without_the_collector():
    gc.disable()
    try:
        net = Net(kind="first")
        net.layer1.get_param_id(net.layer1.bias)
        other = 2 * net + net
        references = [weakref.ref(item) for x in (net, other) for item in (*x.modules(), *x.parameters())]
        del net, other
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("op", [operator.add, operator.iadd])
def test_arithmetic_across_species_changes_nothing(op):
    net = Net()
    for stranger in (Net(), net.detach(), copy.deepcopy(net)):
        with pytest.raises(ValueError, match=r"different species.*'layer0\.weight'.*clone_from"):
            op(net, stranger)
    with pytest.raises(TypeError, match="clone_from"):
        op(net, nn.Linear(1, 1))
    with pytest.raises(ValueError, match="map_params"):
        op(net, torch.ones(2))
    with pytest.raises(TypeError, match="unsupported operand"):
        op(net, None)
    assert values(net) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net.layer1, "extra", nn.Parameter(torch.ones(1))), "'layer1.extra' is in the second"),
        (lambda net: delattr(net.layer1, "bias"), "'layer1.bias' is in the first"),
        (lambda net: setattr(net.layer1, "bias", nn.Parameter(torch.ones(2))), "'layer1.bias' has the shape"),
        (lambda net: setattr(net.layer1, "bias", net.layer0.bias), "'layer1.bias' is tied"),
        (lambda net: setattr(net, "layer2", net._modules.pop("layer1")), "'layer1.weight'.*has 'layer2.weight'"),
    ],
)
def test_a_changed_structure_is_named_and_changes_nothing(change, message):
    net = Net()
    other = net.clone()
    change(other)
    with pytest.raises(ValueError, match=message):
        net += other
    assert values(net) == [1, 2, 3, 4]


def test_a_changed_particle_founds_a_species_unless_the_change_is_undone():
    net = Net(operational=False)
    other = net.clone()
    other.head = Layer(5.0, 6.0)
    with pytest.raises(ValueError, match="structure"):
        net + other
    del other.head
    assert values(net + other) == [1, 2, 6, 8]
    other.head = Layer(5.0, 6.0)
    other.set_param_config(operational=False, name="layer1")
    assert (values(other + other.clone()), values(2 * net)) == ([1, 2, 3, 4, 10, 12], [1, 2, 6, 8])


def test_lazy_parameters_can_be_configured_before_they_exist():
    net = Layer()
    net.lazy = nn.LazyLinear(1)
    net.set_param_config(operational=False, name="lazy")
    with pytest.raises(ValueError, match="run one batch"):
        net.clone()
    net.lazy(torch.ones(1))
    assert (2 * net).lazy.weight.equal(net.lazy.weight)


class Lit(Particle, L.LightningModule):
    def __init__(self, lr=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.layer = Layer(1.0, 2.0)
        self.seen = torchmetrics.SumMetric()
        self.set_param_config(operational=False, name="layer.bias")

    def training_step(self, batch):
        self.seen.update(1.0)
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


@pytest.mark.filterwarnings("ignore")
def test_mixes_with_a_lightning_module(tmp_path):
    start = Lit(lr=0.25)
    model = 2 * start
    trainer = L.Trainer(max_steps=1, barebones=True, accelerator="cpu")
    trainer.fit(model, [torch.zeros(1)])
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert values(model - start) == [0.75, 2]
    assert model.seen.update_called and not start.seen.update_called
    assert values(2 * Lit.load_from_checkpoint(tmp_path / "model.ckpt")) == [3.5, 2]
