"""How Lightning calls its callbacks, for a swarm to do so in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from lightning_particles.runtime import patches
from lightning_particles.runtime.lightning import CURRENT_HOOK
from lightning_particles.runtime.namespaces import both, namespace_of

_MONITORING = (*both(EarlyStopping), *both(Checkpoint))
# Gets the hook's name, its arguments after the module, and the callbacks in order.
Caller = Callable[[str, tuple[Any, ...], dict[str, Any], list[Any]], None]


@contextmanager
def called_by(trainer: Trainer, caller: Caller) -> Iterator[None]:
    """In the block, `caller` gets every hook that this Trainer would call on its callbacks."""

    def hooks(hook: str, *args: Any, monitoring_callbacks: bool | None = None, **kwargs: Any) -> None:
        chosen = trainer.callbacks  # type: ignore[attr-defined]
        if monitoring_callbacks is not None:
            chosen = [each for each in chosen if isinstance(each, _MONITORING) == monitoring_callbacks]
        module = vars(trainer.lightning_module)
        earlier, module[CURRENT_HOOK] = module[CURRENT_HOOK], hook
        caller(hook, args, kwargs, chosen)
        module[CURRENT_HOOK] = earlier

    def only_ours(ours: Callable[..., None]) -> Callable[..., None]:
        return lambda stock, given, *args, **kwargs: (
            ours(*args, **kwargs) if given is trainer else stock(given, *args, **kwargs)
        )

    def on_load(stock: Callable[..., None], given: Trainer, checkpoint: dict[str, Any]) -> None:
        if given is not trainer:
            stock(given, checkpoint)
        elif checkpoint.get("callbacks") is not None:
            own = trainer.callbacks  # type: ignore[attr-defined]
            trainer.callbacks = [_Named(each) for each in own]  # type: ignore[attr-defined]
            try:
                stock(given, checkpoint)  # for its warning about callbacks that are missing
            finally:
                trainer.callbacks = own  # type: ignore[attr-defined]
            hooks("on_load_checkpoint", checkpoint)

    replacements = {
        "_call_callback_hooks": only_ours(hooks),
        "_call_callbacks_on_save_checkpoint": only_ours(lambda checkpoint: hooks("on_save_checkpoint", checkpoint)),
        "_call_callbacks_on_load_checkpoint": on_load,
    }
    with patches.callback_calls_replaced(str(namespace_of(trainer)), replacements):
        yield


def profiled(trainer: Trainer, callback: Any, hook: str) -> Any:
    return trainer.profiler.profile(f"[Callback]{callback.state_key}.{hook}")  # type: ignore[attr-defined]


def loop_settings(trainer: Trainer) -> list[dict[str, Any]]:
    """The dicts through which a callback steers the fit, as by `should_stop` or `max_epochs`."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [vars(each) for each in (trainer, trainer.fit_loop, epoch_loop, epoch_loop.automatic_optimization)]


def skips_backward(trainer: Trainer) -> bool:
    """`StochasticWeightAveraging` ends with an epoch of forward passes, for the statistics of norm layers."""
    return trainer.fit_loop._skip_backward


class _Named:
    def __init__(self, callback: Any) -> None:
        self.state_key, self._legacy_state_key = callback.state_key, callback._legacy_state_key

    def on_load_checkpoint(self, *args: Any) -> None:
        pass
