import copy
import functools
import threading
import types
import weakref

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles.particles import copy_module

X = torch.tensor([[1.0, 2.0]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)


class OwnDeepcopy(Net):
    def __deepcopy__(self, memo):
        result = memo[id(self)] = type(self).__new__(type(self))
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


def zeroed(module):
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


def through(holder, key):
    return lambda x: holder[key](x)


def recursive(net):
    def call(x, depth=1):
        return call(x, 0) if depth else net(x)

    return call


def compiled_in_place(net):
    net.layer.compile(backend="eager")
    return net.layer


CALLERS = {
    "closure": lambda net: lambda x: net.layer(x),
    "closure over tensors": lambda net: (lambda w, b: lambda x: x @ w.T + b)(net.layer.weight, net.layer.bias),
    "closure over a local list": lambda net: through([net.layer], 0),
    "closure over a helper": lambda net: (lambda h: lambda x: h.net(x))(types.SimpleNamespace(net=net)),
    "recursive closure": recursive,
    "default": lambda net: lambda x, layer=net.layer: layer(x),
    "keyword default": lambda net: lambda x, *, layer=net.layer: layer(x),
    "global": lambda net: eval("lambda x: model(x)", {"model": net}),
    "partial": lambda net: functools.partial(nn.functional.linear, weight=net.layer.weight, bias=net.layer.bias),
    "partial of a closure": lambda net: functools.partial(lambda x: net(x)),
    "method": lambda net: net.forward,
    "method of a closure": lambda net: types.MethodType(lambda _, x: net(x), net),
    "builtin method": lambda net: net.layer.bias.mul,
    "cached method": lambda net: functools.lru_cache(net.forward),
    "weak reference": lambda net: (lambda ref: lambda x: ref()(x))(weakref.ref(net)),
    "weak proxy": lambda net: (lambda proxy: lambda x: proxy(x))(weakref.proxy(net)),
    "compiled wrapper": lambda net: torch.compile(net.layer, backend="eager"),
    "compiled root": lambda net: torch.compile(net, backend="eager").forward,
    "compiled method": lambda net: torch.compile(net.forward, backend="eager"),
    "compiled in place": compiled_in_place,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_the_copy_computes_with_its_own_weights(caller):
    net = Net()
    net.call = CALLERS[caller](net)
    expected = net.call(X).detach()
    other = copy_module(copy_module(net))
    assert copy_module(net).call(X).equal(expected)
    assert not zeroed(other).call(X).any()
    assert net.call(X).equal(expected)


def test_compiled_modules_stay_compiled():
    calls = []

    def backend(graph, _):
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    in_place = Net()
    in_place.compile(backend=backend)
    for module in (in_place, torch.compile(Net(), backend=backend)):
        calls.clear()
        assert not zeroed(copy_module(module))(X).any()
        assert calls


def test_a_copied_compiled_function_knows_its_own_id():
    net = Net()
    net.call = torch.compile(net.forward, backend="eager")
    other = copy_module(net)
    assert torch._dynamo.eval_frame.innermost_fn(other.call).__self__ is other


def test_hooks_write_to_the_copy_and_to_shared_outside_objects():
    net, outside = Net(), []
    net.seen = seen = []
    net.handle = net.layer.register_forward_hook(lambda *_: seen.append(1) or outside.append(1))
    other = copy_module(net)
    other(X)
    other.handle.remove()
    other(X)
    assert (net.seen, other.seen, outside) == ([], [1], [1])
    net(X)
    assert net.seen == [1]


@pytest.mark.parametrize("replaced", [False, True])
def test_gradient_hooks_and_attributes_of_parameters_are_kept(replaced):
    net = Net()
    net.scale, net.steps = 1.0, []
    net.layer.bias.register_hook(lambda grad: grad * net.scale)
    net.layer.bias.register_post_accumulate_grad_hook(lambda _: net.steps.append(1))
    net.layer.bias.no_decay = True
    other = copy_module(net, {id(net.layer.bias): nn.Parameter(torch.ones(2))} if replaced else None)
    other.scale = 3.0
    other(X).sum().backward()
    assert other.layer.bias.grad.tolist() == [3.0, 3.0]
    assert (net.steps, other.steps, other.layer.bias.no_decay) == ([], [1], True)


@pytest.mark.parametrize("kind", [Net, OwnDeepcopy])
def test_replacements_reach_ties_aliases_and_closures(kind):
    net = kind()
    weight = net.tied = net.layer.weight
    net.aliases, net.get, net.last = [weight], lambda: weight, net(X)
    view = nn.Parameter(torch.zeros(3, 2, 2)[1])
    other = copy_module(net, {id(weight): view, id(net.layer.bias): net.layer.bias})
    assert other.layer.weight is other.tied is other.aliases[0] is other.get() is view
    assert other.layer.bias is net.layer.bias
    assert other.last.equal(net.last) and not other.last.requires_grad


def test_a_view_is_copied_without_the_storage_behind_it():
    net = Net()
    net.register_buffer("row", torch.zeros(100, 2)[3])
    assert copy_module(net).row.untyped_storage().nbytes() == 8


def test_a_copy_made_in_inference_mode_trains():
    net = Net()
    with torch.inference_mode():
        other = copy_module(net)
    other(X).sum().backward()
    assert other.layer.weight.grad is not None


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(2, 2),
        lambda: parametrizations.weight_norm(nn.LSTM(2, 2), "weight_hh_l0"),
        lambda: parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: parametrizations.spectral_norm(nn.Linear(2, 2)).eval(),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.TransformerEncoderLayer(2, 1, 4, dropout=0.0),
        pytest.param(
            lambda: torch.jit.script(nn.Linear(2, 2)),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
        ),
    ],
)
def test_layers_with_derived_weights_train_the_replacements(make):
    def run(module):
        output = module(X)
        return output[0] if isinstance(output, tuple) else output

    module = make()
    expected = run(module)
    originals = list(module.parameters())
    replace = {id(parameter): nn.Parameter(parameter.detach().clone()) for parameter in originals}
    output = run(copy_module(module, replace))
    output.sum().backward()
    torch.testing.assert_close(output, expected)
    assert all(parameter.grad is not None for parameter in replace.values())
    assert all(parameter.grad is None for parameter in originals)


def test_parametrized_copies_share_no_cache_or_class():
    layer = parametrizations.weight_norm(nn.Linear(2, 2))
    other = copy_module(layer)
    other.parametrizations.weight.original0.data.zero_()
    with parametrize.cached():
        assert layer.weight.any() and not other.weight.any()
    parametrize.remove_parametrizations(other, "weight")
    assert layer.weight.any()


def test_a_lightning_module_gets_its_own_metrics_and_shares_its_data():
    class Model(L.LightningModule):
        def __init__(self, width=2):
            super().__init__()
            self.save_hyperparameters()
            self.norm = nn.BatchNorm1d(width)
            self.metrics = torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])
            self.doubled = torchmetrics.SumMetric() * 2
            self.data = TensorDataset(X)
            self.loaders = [DataLoader(self.data)]

    model = Model()
    model.trainer = L.Trainer(logger=False, accelerator="cpu")
    other = copy_module(model)
    other.metrics.update(torch.tensor([1.0, 3.0]))
    other.doubled.update(torch.tensor(2.0))
    other.norm(torch.randn(4, 2))
    other.hparams.width = 5
    assert (other.metrics.compute()["MeanMetric"], other.doubled.compute()) == (2, 4)
    assert not model.metrics["MeanMetric"].update_called and not model.metrics["CatMetric"].value
    assert (model.norm.num_batches_tracked, model.hparams.width) == (0, 2)
    assert other.data is model.data and other.loaders[0] is model.loaders[0]
    assert other._trainer is None


def test_an_error_names_the_attribute():
    net = Net()
    net.layer.tools = [{"lock": threading.Lock()}]
    with pytest.raises(TypeError, match=r"Net\.layer\.tools\[0\]\.lock, a lock"):
        copy_module(net)


def test_a_lazy_module_must_run_first():
    net = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(ValueError, match=r"'0\.weight'.*run one batch"):
        copy_module(net)
    assert net(X).equal(copy_module(net)(X))
