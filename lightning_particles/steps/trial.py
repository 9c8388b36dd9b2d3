"""Try one step on throw-away particles, to see whether a backend gives the loop's result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import LBFGS
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_particles.data.batches import Batches
from lightning_particles.population.keys import kept_random_state
from lightning_particles.population.memory import PeakMeter
from lightning_particles.population.shard import spread
from lightning_particles.population.storage import is_inexact
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica.attributes import same
from lightning_particles.runtime.collector import collected
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.agreement import first_difference, numbers_in, tolerance
from lightning_particles.steps.backend import Backend
from lightning_particles.steps.loop import Loop, update_runs_user_code
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.batches import stacked
from lightning_particles.vmap.metrics import metric_at
from lightning_particles.vmap.reasons import NotVectorizable

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _WithoutDropout(TorchFunctionMode):
    """Dropout masks follow the memory layout, which differs between the backends."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if "training" in kwargs and ("dropout" in name or func is F.multi_head_attention_forward):
            kwargs["training"] = False
        elif name == "scaled_dot_product_attention" and "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        elif func in _RECURRENT and isinstance(args[3], bool):
            args = (*args[:5], 0.0, *args[6:])
        return func(*args, **kwargs)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A GPU may multiply in TF32, whose rounding would hide a wrong result.

    torch has older and newer switches for that, and reading an older one raises while they disagree.
    """
    with ExitStack() as stack:
        backends: Any = torch.backends
        if device.type == "cuda":
            newer = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
            for each in newer:
                stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            with suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            with suppress(RuntimeError):
                stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            for each in newer:
                each.fp32_precision = "ieee"
        yield


def jittered(stack: Tensor) -> Tensor:
    """Make the rows differ, so that a step which reads the wrong one shows. Zeros would hide what they multiply."""
    noise = torch.randn(stack.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(stack)
    return torch.where(stack == 0, 0.01 * noise.abs(), stack * (1 + 0.05 * noise))


def try_backend(backend: type[Backend], particles: Particles, batches: Batches, batch_idx: int) -> int:
    """Raise NotVectorizable if the backend and the loop disagree. Return the bytes of one particle's activations."""
    stacked(batches)
    row_bytes = _try_pair(backend, particles, batches, batch_idx, as_team=False)
    if particles.may_pool:
        _try_pair(backend, particles, batches, batch_idx, as_team=True)
    return row_bytes


def try_new_calls(
    backend: type[Backend], particles: Particles, calls: set[Any], batches: Batches, batch_idx: int
) -> None:
    """Repeat the trial if a step has called functions of torch that no trial has seen, as after a warm-up."""
    tried = particles.tried_calls
    new = {getattr(each, "__code__", each) for each in calls - tried} - tried
    if not new:
        return
    if not particles.is_trial:
        if not particles.healthy()[0]:  # its copies would show nothing
            return
        try:
            with kept_random_state(particles.device):
                try_backend(backend, particles, batches, batch_idx)
        except NotVectorizable:
            raise
        except Exception as error:
            raise NotVectorizable(f"a trial step raised {type(error).__name__}: {error}") from None
    tried |= new


@collected()
def updates_once(particles: Particles) -> bool:
    """Whether an update asks for one gradient, at the weights as they are. Only then can a team pool that."""
    if not len(particles) or not update_runs_user_code(particles.modules[0], particles.proxies[0].optimizers[0]):
        return True
    if isinstance(particles.proxies[0].optimizers[0], LBFGS):
        return False
    pair = _pair(particles, SearchedValues(), as_team=True)
    module, before, calls = pair.modules[0], on_cpu(pair.storage.stacked, copy=True), []

    def closure() -> Tensor:
        calls.append(same(on_cpu(pair.storage.stacked), before))
        for parameter in module.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        return torch.ones((), device=pair.device)

    # An update that raises here, without a real step before it, has not been shown to suit a team.
    with suppress(Exception), alone(pair.trainer), pair.isolated_call(0, "optimizer_step", watch_weights=False):
        module.optimizer_step(0, 0, pair.proxies[0].strategy.wrapped_optimizers()[0], closure)
        return calls == [True]
    return False


def _try_pair(backend: type[Backend], particles: Particles, batches: Batches, batch_idx: int, as_team: bool) -> int:
    """Return the most bytes that the backend held for one particle."""
    own = Batches(separate=[batches.of(0), batches.of(len(particles) - 1)])
    pair = batches if batches.stacked is None and batches.separate is None else own
    meter = PeakMeter()

    @collected()
    def observed(kind: type[Backend], around: Any = None) -> dict[str, Any]:
        trial = kind(_pair(particles, particles.searched, as_team))
        with _WithoutDropout(), full_precision(particles.device):
            return _observe(trial, pair, batch_idx, update=False, around=around)

    expected, found = observed(Loop), observed(backend, None if as_team else meter)
    _compare(expected, found, tolerance(str(particles.trainer.precision), particles.device))
    # Gradients are there for all particles, in chunks or not.
    return max(0, meter.peak - sum(each.nbytes for name, each in found.items() if name.startswith("the gradient"))) // 2


def _pair(particles: Particles, searched: SearchedValues, as_team: bool = False) -> Particles:
    roles, world = particles.storage.roles, World(0, 1, particles.device)
    teams = Teams.of(spread(2, 0, 1), [2] if as_team else [1, 1]).local(world)
    pair = Particles(particles.main, roles, range(2), teams, as_team, particles.seed, trial_of=particles.modules[0])
    pair.tried_calls = particles.tried_calls
    pair.set_values(searched.of([0] if as_team else [0, -1]))
    for name, stack in pair.storage.stacked.items():
        if name in roles and is_inexact(stack):
            stack[1:] = jittered(stack[1:])
    return pair


def _observe(backend: Backend, batches: Batches, batch_idx: int, update: bool, around: Any = None) -> dict[str, Any]:
    with around or nullcontext():
        has_hook = overrides(backend.particles.modules[0], "on_before_optimizer_step")
        outcome = backend.compute_gradients(batches, batch_idx, update or has_hook)
        if update:
            backend.update()
    if backend.particles.is_pooled:
        backend.pool_gradients()
    backend.release()
    observed = _tensors(backend.particles) | {
        "the loss": _stack([outcome.outputs.of(row).get("loss") for row in range(2)])
    }
    outputs = [numbers_in("", outcome.outputs.of(row)) for row in range(2)]
    logged = [{entry.name: entry.value for entry in entries} for entries in outcome.entries]
    for name in set().union(*logged):
        values = [each.get(name) for each in logged]
        observed[f"the logged {name!r}"] = values[0] if backend.together else _stack(values)
    for name in set().union(*outputs):
        observed[f"the output {name}"] = _stack([each.get(name) for each in outputs])
    return {name: torch.as_tensor(value) for name, value in observed.items() if isinstance(value, Tensor | float)}


def _stack(values: list[Any]) -> Tensor | None:
    if not all(isinstance(value, Tensor | float) for value in values):
        return None
    return torch.stack([torch.as_tensor(value) for value in values])


def _tensors(pair: Particles) -> dict[str, Any]:
    pair.storage.collect()
    found: dict[str, Any] = {f"the tensor {name!r}": stack for name, stack in pair.storage.stacked.items()}
    for name, _ in pair.modules[0].named_parameters():
        gradients = [module.get_parameter(name).grad for module in pair.modules]
        if (stack := _stack([each if each is None else each.to_dense() for each in gradients])) is not None:
            found[f"the gradient of {name!r}"] = stack
    for path, part in pair.modules[0].named_modules():
        if isinstance(part, Metric):
            states = [metric_at(module, path).metric_state for module in pair.modules]
            found |= {
                f"the logged state {key!r} of {path!r}": _stack([each[key] for each in states]) for key in states[0]
            }
    return found


def _compare(expected: dict[str, Any], found: dict[str, Any], relative: float) -> None:
    if lacking := expected.keys() ^ found.keys():
        raise NotVectorizable(f"only one of the loop and the vectorized step gives {min(lacking)}")
    if "the loss" in found and (ours := found["the loss"].dtype) != expected["the loss"].dtype:
        raise NotVectorizable(f"under vmap the loss comes back as {ours} in place of {expected['the loss'].dtype}")
    if name := first_difference(expected, found, relative):
        raise NotVectorizable(f"a trial step under vmap did not reproduce {name}")
