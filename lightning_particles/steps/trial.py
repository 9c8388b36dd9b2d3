"""Try one step on throw-away particles, to see whether a backend gives the loop's result."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import LBFGS
from torch.overrides import TorchFunctionMode

from lightning_particles.data.batches import Batches
from lightning_particles.population.memory import PeakMeter
from lightning_particles.population.shard import spread
from lightning_particles.population.storage import is_inexact
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica.attributes import same
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.backend import Backend
from lightning_particles.steps.loop import Loop, update_runs_user_code
from lightning_particles.steps.particles import Particles
from lightning_particles.vmap.batches import stacked
from lightning_particles.vmap.reasons import NotVectorizable

# Ties in ReLU and max-pooling fall differently after rounding, which moves gradients far more than it moves values.
_GRADIENT_SLACK = 30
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


def tolerance(precision: str, device: torch.device) -> float:
    """The relative error that rounding explains."""
    if "16" in precision:
        return 2e-2
    return 2e-4 if device.type == "cpu" else 5e-4  # a GPU sums in an order that depends on the shapes


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A GPU may multiply in TF32, whose rounding would hide a wrong result."""
    with ExitStack() as stack:
        backends: Any = torch.backends
        if device.type == "cuda":
            for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
        yield


def jittered(stack: Tensor) -> Tensor:
    """Make the rows differ, so that a step which reads the wrong one shows."""
    noise = torch.randn(stack.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return stack * (1 + 0.05 * noise.to(stack))


def try_backend(backend: type[Backend], particles: Particles, batches: Batches, batch_idx: int) -> int:
    """Raise NotVectorizable if the backend and the loop disagree. Return the bytes of one particle's activations."""
    stacked(batches)
    found, peak = _try_pair(backend, particles, batches, batch_idx, as_team=False)
    if particles.may_pool:
        _try_pair(backend, particles, batches, batch_idx, as_team=True)
    # Gradients are there for all particles, in chunks or not.
    return max(0, peak - sum(each.nbytes for name, each in found.items() if name.startswith("the gradient"))) // 2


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


def _try_pair(
    backend: type[Backend], particles: Particles, batches: Batches, batch_idx: int, as_team: bool
) -> tuple[dict[str, Any], int]:
    """What the backend gave, and the most bytes that it held."""
    own = Batches(separate=[batches.of(0), batches.of(len(particles) - 1)])
    pair = batches if batches.stacked is None and batches.separate is None else own
    looped = Loop(_pair(particles, particles.searched, as_team))
    tried, meter = backend(_pair(particles, particles.searched, as_team)), PeakMeter()
    with _WithoutDropout(), full_precision(particles.device):
        expected = _observe(looped, pair, batch_idx, update=False)
        found = _observe(tried, pair, batch_idx, update=False, around=None if as_team else meter)
    _compare(expected, found, tolerance(str(particles.trainer.precision), particles.device))
    return found, meter.peak


def step_reads(
    particles: Particles, batch: Any, batch_idx: int, paths: Sequence[str], values: Sequence[Any], update: bool
) -> bool:
    """Whether giving these attributes one value or the other changes a training step, with or without its update."""
    seen = []
    for value in values:
        pair = _pair(particles, SearchedValues(attributes={path: [value] * 2 for path in paths}))
        observed = _observe(Loop(pair), Batches(batch), batch_idx, update)
        seen.append({name: tensor for name, tensor in observed.items() if not name.startswith("the logged")})
    return seen[0].keys() != seen[1].keys() or not all(torch.equal(seen[0][name], seen[1][name]) for name in seen[0])


def _pair(particles: Particles, searched: SearchedValues, as_team: bool = False) -> Particles:
    roles, world = particles.storage.roles, World(0, 1, particles.device)
    teams = Teams.of(spread(2, 0, 1), [2] if as_team else [1, 1]).local(world)
    pair = Particles(particles.main, roles, range(2), teams, as_team, particles.seed, trial_of=particles.modules[0])
    pair.set_values(searched.of([0] if as_team else [0, -1]))
    for name, stack in pair.storage.stacked.items():
        if name in roles and is_inexact(stack):
            stack[1:] = jittered(stack[1:])
    return pair


def _observe(backend: Backend, batches: Batches, batch_idx: int, update: bool, around: Any = None) -> dict[str, Any]:
    with around or nullcontext():
        outcome = backend.compute_gradients(batches, batch_idx, update)
        if update:
            backend.update()
    if backend.particles.is_pooled:
        backend.pool_gradients()
    backend.release()
    observed = _tensors(backend.particles) | {
        "the loss": _stack([outcome.outputs.of(row).get("loss") for row in range(2)])
    }
    logged = [{entry.name: entry.value for entry in entries} for entries in outcome.entries]
    for name in set().union(*logged):
        values = [each.get(name) for each in logged]
        observed[f"the logged {name!r}"] = values[0] if backend.together else _stack(values)
    return {name: value for name, value in observed.items() if isinstance(value, Tensor | float)}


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
    return found


def _compare(expected: dict[str, Any], found: dict[str, Any], relative: float) -> None:
    gradients = [_norm(value) for name, value in expected.items() if name.startswith("the gradient")]
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found:
            raise NotVectorizable(f"only one of the loop and the vectorized step gives {name}")
        a, b = expected[name].cpu(), torch.as_tensor(found[name]).cpu()
        if name == "the loss" and a.dtype != b.dtype:
            raise NotVectorizable(f"under vmap the loss comes back as {b.dtype} in place of {a.dtype}")
        allowed = relative * _norm(a) + 1e-6
        if name.startswith("the gradient"):
            # Some gradients are zero but for rounding, such as a bias's before BatchNorm.
            allowed = min(0.25, _GRADIENT_SLACK * relative) * _norm(a) + relative * max(gradients)
        elif name.startswith("the logged") and isinstance(found[name], Tensor):
            allowed += 0.02 * _norm(a)  # one prediction may flip
        if not _norm(_finite(a) - _finite(b if b.dim() == 0 else b.reshape(a.shape))) <= allowed:
            raise NotVectorizable(f"a trial step under vmap did not reproduce {name}")


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)).nan_to_num(0.0, 0.0, 0.0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_finite(tensor.cpu())))
