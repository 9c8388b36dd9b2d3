"""Several models as one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_particles.population.storage import is_inexact
from lightning_particles.replica.attributes import same
from lightning_particles.replica.slots import placed
from lightning_particles.runtime.lightning import TRANSFER_HOOKS, overrides, takes_batch_idx
from lightning_particles.runtime.namespaces import MODULES, EitherModule, inherit_hooks_from
from lightning_particles.runtime.pytorch import tree_flatten, tree_map_only, tree_unflatten
from lightning_particles.runtime.trees import fresh, zip_trees

Combine = Callable[[list[Any]], Any]
_DATA_HOOKS = ("prepare_data", "val_dataloader", "test_dataloader", "predict_dataloader", *TRANSFER_HOOKS)


class Ensemble(EitherModule):
    """Its `forward` gives `combine(outputs)`, which by default is their weighted mean.

    `Trainer.validate`, `test` and `predict` run the first member's step and hooks, with this `forward` as its own.

    Args:
        counts: How often each member's output is among the `outputs`. The default is once.

    Attributes:
        members: Plain modules of the user's class, the fittest first.
    """

    def __init__(
        self, members: Iterable[nn.Module], combine: Combine | None = None, counts: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        if combine is not None and not callable(combine):
            raise TypeError(f"combine must be a function of the list of outputs, or None; got {combine!r}.")
        self.members: Any = nn.ModuleList(members)
        self.combine, self._counts = combine, tuple(counts or [1] * len(self.members))
        # Lightning does other things when a module lacks these, so the ensemble has each only if its members do.
        first = self.members[0]
        self.__dict__.update({hook: getattr(first, hook) for hook in _DATA_HOOKS if overrides(first, hook)})
        self.__dict__.update({hook: None for hook in ("validation_step", "test_step") if not overrides(first, hook)})
        self._take_signature()
        self.eval()

    @property
    def weights(self) -> list[float]:
        """Each member's share. They add up to 1."""
        return [count / sum(self._counts) for count in self._counts]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        pairs = [(member, count) for member, count in zip(self.members, self._counts, strict=True) if count]
        # A member may edit its input in place.
        outputs = [member(*_copied(args), **_copied(kwargs)) for member, _ in pairs]
        return combined(outputs, [count for _, count in pairs], self.combine)

    def setup(self, stage: str) -> None:
        for member in self.members:
            member.setup(stage)

    def teardown(self, stage: str) -> None:
        for member in self.members:
            member.teardown(stage)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer":
            inherit_hooks_from(value, self)
            for member in self.members:
                member.trainer = value
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_signature()

    def _take_signature(self) -> None:
        """Exporters match `dynamic_shapes` and the names of the inputs against the signature of `forward`."""

        def forward(self: Ensemble, *args: Any, **kwargs: Any) -> Any:
            return Ensemble.forward(self, *args, **kwargs)

        signature = inspect.signature(self.members[0].forward)
        itself = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[itself, *signature.parameters.values()])
        self.__dict__["forward"] = MethodType(forward, self)

    def _on_all(self, hook: str) -> None:
        for member in self.members:
            getattr(member, hook)()

    def _on_first(self, hook: str, *args: Any) -> Any:
        first, is_step = self.members[0], hook.endswith("_step")
        if is_step and not takes_batch_idx(getattr(first, hook)):
            args = args[0], *args[2:]
        logs = (((vars(part), "log"), self._log) for part in first.modules() if isinstance(part, MODULES))
        with placed(logs), answered_by(self.forward, first, hook if is_step else None):
            return getattr(first, hook)(*args)

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """A Trainer that has tested a plain model knows a metric by its path in that, and refuses another."""
        if isinstance(value, Metric) and options.get("metric_attribute") is None:
            paths = (path for path, part in self.members[0].named_modules() if part is value)
            options["metric_attribute"] = next(paths, None)
        self.log(name, value, *args, **options)


def _add_hook(hook: str, method: Callable[..., Any]) -> None:
    # Lightning looks for `dataloader_idx` in the signature, and then passes it by position.
    def relayed(self: Ensemble, *args: Any, dataloader_idx: None = None) -> Any:
        return method(self, hook, *args)

    setattr(Ensemble, hook, relayed)


for _stage in ("validation", "test", "predict"):
    _add_hook(f"on_{_stage}_model_eval", Ensemble._on_all)
    _add_hook(f"{_stage}_step", Ensemble._on_first)
    for _event in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end"):
        _add_hook(f"on_{_stage}_{_event}", Ensemble._on_first)


@contextmanager
def answered_by(forward: Callable[..., Any], module: nn.Module, caller: str | None) -> Iterator[None]:
    """Let `forward` answer the module's calls for the block.

    With a `caller`, the block is refused if it would report one member's result as the ensemble's.
    """
    own, calls, bypassed = vars(module), list[bool](), list[str]()
    # The module's hooks belong to its own `forward`, and run when the ensemble calls that.
    outside = {name: empty for name, empty in vars(nn.Module()).items() if "hooks" in name}
    inside = {name: own[name] for name in outside} | {"forward": module.forward}

    def answer(*args: Any, **kwargs: Any) -> Any:
        before = len(bypassed)
        with placed(((own, name), value) for name, value in inside.items()):
            output = forward(*args, **kwargs)
        calls.append(True)
        del bypassed[before:]
        return output

    with ExitStack() as stack:
        for name, layer in module.named_modules() if caller else ():
            if name and any(each.requires_grad for each in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: bypassed.append(name)))
        stack.enter_context(placed(((own, name), value) for name, value in (outside | {"forward": answer}).items()))
        yield
    if caller and (bypassed or not calls):
        what = f"runs self.{bypassed[0]} outside forward" if calls else "never calls forward"
        raise ValueError(
            f"{caller} of {type(module).__name__} {what}, so it would show one member and not the ensemble; get the "
            "model's output as self(x), or evaluate each of ensemble.members."
        )


def combined(outputs: list[Any], counts: Sequence[int], combine: Combine | None) -> Any:
    if combine is not None:
        return combine([output for output, count in zip(outputs, counts, strict=True) for _ in range(count)])
    if not torch.compiler.is_dynamo_compiling():
        return zip_trees(partial(_mean, counts), outputs)
    # The compiler cannot trace the copying of a container, but it knows how to rebuild those that PyTorch lists.
    columns = zip(*(tree_flatten(each)[0] for each in outputs), strict=True)
    return tree_unflatten([zip_trees(partial(_mean, counts), each) for each in columns], tree_flatten(outputs[0])[1])


def _copied(inputs: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, inputs) if torch.compiler.is_dynamo_compiling() else fresh(inputs)


def _mean(counts: Sequence[int], values: Sequence[Any]) -> Any:
    first = values[0]
    are_tensors = all(isinstance(each, Tensor) and is_inexact(each) and each.shape == first.shape for each in values)
    if are_tensors and max(counts) == 1:
        return torch.stack(list(values)).mean(0)
    if are_tensors or all(type(each) is float for each in values):
        return sum(each * (count / sum(counts)) for each, count in zip(values, counts, strict=True))
    if len(values) == 1:
        return first
    if isinstance(first, Tensor | bool | int | str | None) and all(same(first, each) for each in values):
        return first
    kind = f"tensors of {first.dtype} or of different shapes" if isinstance(first, Tensor) else type(first).__name__
    raise TypeError(f"The members' outputs hold {kind}, which have no mean; pass ensemble(combine=fn(outputs)).")
