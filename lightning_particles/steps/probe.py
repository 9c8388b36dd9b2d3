"""Try one step on throw-away particles, to see whether the vectorized path gives the loop's result."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_particles.data.batches import Batches
from lightning_particles.population.storage import is_inexact
from lightning_particles.search.tuning import Tuning
from lightning_particles.steps.group import Cohort
from lightning_particles.steps.loop import loop_step
from lightning_particles.steps.vectorized import VectorizedSteps
from lightning_particles.vmap.axis import NotVectorizable

# Ties in ReLU and max-pooling fall differently after rounding, which moves gradients far more than it moves values.
_GRADIENT_SLACK = 30


class _WithoutDropout(TorchFunctionMode):
    """Dropout masks follow the memory layout, which differs between the paths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if "training" in kwargs and ("dropout" in name or func is F.multi_head_attention_forward):
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


def tolerance(precision: str, device: torch.device) -> float:
    """The relative error that rounding explains."""
    if "16" in precision:
        return 2e-2
    return 2e-4 if device.type == "cpu" else 5e-3  # GPUs may multiply in TF32


def jittered(stack: Tensor) -> Tensor:
    """Make the rows differ, so that a step which reads the wrong one shows."""
    noise = torch.randn(stack.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return stack * (1 + 0.05 * noise.to(stack))


def probe(cohort: Cohort, batches: Batches, batch_idx: int) -> frozenset[str]:
    """Return the buffers that a step changes. Raise NotVectorizable if the two paths disagree."""
    batches.stack()
    own = Batches(separate=[batches.of(0), batches.of(len(cohort) - 1)])
    pair = batches if batches.stacked is None and batches.separate is None else own
    looped, vectorized = _pair(cohort, cohort.tuning), _pair(cohort, cohort.tuning)
    steps = VectorizedSteps(vectorized, frozenset())
    with _WithoutDropout():
        expected = _observe(looped, loop_step(looped, pair, batch_idx, update=False))
        output, entries = steps.step(pair, batch_idx, update=False)
    steps.release()
    found = _tensors(vectorized) | {f"the logged {entry.name!r}": entry.value for entry in entries}
    if "loss" in output:
        found["the loss"] = output["loss"]
    _compare(expected, found, tolerance(str(cohort.trainer.precision), cohort.device))
    return frozenset(
        name
        for name, buffer in cohort.modules[0].named_buffers()
        if not torch.equal(looped.storage.stacked[name][0], buffer)
    )


def step_reads(cohort: Cohort, batch: Any, batch_idx: int, paths: list[str], values: tuple[float, float]) -> bool:
    """Whether giving these attributes one value or the other changes a training step."""
    seen = []
    for value in values:
        pair = _pair(cohort, Tuning(attributes={path: [value] * 2 for path in paths}))
        update = not pair.modules[0].automatic_optimization
        observed = _observe(pair, loop_step(pair, Batches(batch), batch_idx, update))
        seen.append({name: tensor for name, tensor in observed.items() if not name.startswith("the logged")})
    return seen[0].keys() != seen[1].keys() or not all(torch.equal(seen[0][name], seen[1][name]) for name in seen[0])


def _pair(cohort: Cohort, tuning: Tuning) -> Cohort:
    def ends(values: list[float]) -> list[float]:
        return [values[0], values[-1]]

    roles = cohort.storage.roles
    pair = Cohort(cohort.trainer, cohort.modules[0], roles, range(2), cohort.seed, optimize=True, rehearsal=True)
    settings, tuned = (
        {key: ends(values) for key, values in each.items()} for each in (tuning.settings, tuning.attributes)
    )
    pair.tune(Tuning(tuning.rate_factors and ends(tuning.rate_factors), settings, tuned))
    for name, stack in pair.storage.stacked.items():
        if name in roles and is_inexact(stack):
            stack[1:] = jittered(stack[1:])
    return pair


def _observe(pair: Cohort, outputs: list[dict[str, Any]]) -> dict[str, Any]:
    observed = _tensors(pair)
    logged = [{entry.name: entry.value for entry in seat.take_entries()} for seat in pair.seats]
    for name in logged[0].keys() | logged[1].keys():
        observed[f"the logged {name!r}"] = _stack([each.get(name) for each in logged])
    if any("loss" in output for output in outputs):
        observed["the loss"] = _stack([output.get("loss") for output in outputs])
    return {name: value for name, value in observed.items() if value is not None}


def _stack(values: list[Any]) -> Tensor | None:
    if not all(isinstance(value, Tensor | float) for value in values):
        return None
    return torch.stack([torch.as_tensor(value) for value in values])


def _tensors(pair: Cohort) -> dict[str, Any]:
    pair.storage.collect()
    found: dict[str, Any] = {f"the tensor {name!r}": stack for name, stack in pair.storage.stacked.items()}
    for name, _ in pair.modules[0].named_parameters():
        gradients = [module.get_parameter(name).grad for module in pair.modules]
        if (stack := _stack([each if each is None else each.to_dense() for each in gradients])) is not None:
            found[f"the gradient of {name!r}"] = stack
    return found


def _compare(expected: dict[str, Any], found: dict[str, Any], relative: float) -> None:
    found = {name: value for name, value in found.items() if isinstance(value, Tensor | float)}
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
