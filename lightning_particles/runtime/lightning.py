"""Lightning as the package sees it: public names to import from here, and functions around the private ones.

`tests/runtime/test_runtime.py` pins the behaviour of each private name, so an upgrade fails there first.
"""

# ruff: noqa: F401
import atexit
import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from operator import attrgetter
from typing import Any
from weakref import WeakSet

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, __version__, callbacks
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import AttributeDict, CombinedLoader, rank_zero_only, rank_zero_warn
from lightning.pytorch.utilities.compile import to_uncompiled
from lightning.pytorch.utilities.data import extract_batch_size, sized_len
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning.pytorch.utilities.types import LRSchedulerConfig
from lightning_utilities.core.inheritance import get_all_subclasses
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from lightning_particles.runtime.namespaces import CALLBACKS, DATA_MODULES, MODULES, as_new

_CHANGED = (
    f"Lightning {__version__} no longer has {{}}, which lightning-particles uses; upgrade lightning-particles, or "
    "install 'lightning<2.7' and 'pytorch-lightning<2.7'."
)
try:
    from lightning.fabric.utilities.cloud_io import _load
    from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
    from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
    from lightning.pytorch.trainer.call import _call_lightning_module_hook, _interrupt
    from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
except ImportError as error:
    raise ImportError(_CHANGED.format(f"a private function ({error})")) from None

# All that the functions below reach from a Trainer. A name that they only set would otherwise go missing in silence.
_PRIVATE_PATHS = (
    *(f"{loop}._data_source" for loop in ("fit_loop", "validate_loop", "test_loop", "predict_loop")),
    *(f"fit_loop.{name}" for name in ("_should_accumulate", "_data_fetcher", "epoch_loop.val_loop._combined_loader")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("_should_check_val_fx", "_batches_that_stepped", "restarting")),
    *(f"fit_loop.epoch_loop._results.{name}" for name in ("update_metrics", "_extract_batch_size")),
    *(f"_logger_connector.{name}" for name in ("_first_loop_iter", "_current_fx", "_callback_metrics")),
    *(f"test_loop.{name}" for name in ("_evaluation_step", "_store_dataloader_outputs", "_data_fetcher", "_has_run")),
    *(f"test_loop.{name}" for name in ("_seen_batches_per_dataloader", "_results.log")),
    *(f"_accelerator_connector.{name}" for name in ("use_distributed_sampler", "_layer_sync")),
    *("fit_loop._restarting", "_checkpoint_connector._get_loops_state_dict", "strategy._lightning_optimizers"),
    "_checkpoint_connector._loaded_checkpoint",
)
# The same for other objects. These are checked on import, since the package sets some before it meets a Trainer.
_PRIVATE_NAMES = {
    LightningModule: (
        *("_on_before_batch_transfer", "_current_fx_name", "_compiler_ctx", "_trainer", "_log_hyperparams"),
        *("_set_hparams", "_hparams", "_hparams_initial", "_hparams_name"),
    ),
    CombinedLoader: ("_mode",),
    LightningOptimizer: ("_to_lightning_optimizer",),
}


class _Sample(LightningModule):
    def __init__(self, value: int) -> None:
        super().__init__()
        self.save_hyperparameters()


for _sample, _kind in zip((_Sample(0), CombinedLoader([]), LightningOptimizer), _PRIVATE_NAMES, strict=True):
    for _name in _PRIVATE_NAMES[_kind]:
        if not hasattr(_sample, _name):
            raise ImportError(_CHANGED.format(f"{_kind.__name__}.{_name}"))

_STOCK_HOOKS = {id(member) for kind in MODULES for _, member in inspect.getmembers_static(kind, inspect.isfunction)}
_CHECKED: WeakSet[type] = WeakSet()
# What every LightningModule keeps in its __dict__, and what `save_hyperparameters` adds beside the values.
FRAMEWORK_ATTRIBUTES = frozenset(vars(LightningModule())) | {"_hparams_initial", "_hparams_name"}
HPARAMS = "_hparams"
TRAINER = "_trainer"
VERSION_KEY = "pytorch-lightning_version"
CURRENT_HOOK = "_current_fx_name"
# Where `LightningModule.optimizers()` looks on the strategy.
WRAPPED_OPTIMIZERS = "_lightning_optimizers"
# From 2.6. Before, a Trainer reads whatever objects a checkpoint holds.
TAKES_WEIGHTS_ONLY = "weights_only" in inspect.signature(Trainer.fit).parameters
VALIDATION_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")
VALIDATION_BATCH_HOOKS = ("on_validation_batch_start", "on_validation_batch_end")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def overrides(owner: Any, hook: str) -> bool:
    """Whether a module, data module or callback of either namespace has its own version of a hook."""
    # The quick test first, since this runs several times in each step.
    if hook not in vars(owner) and id(getattr(type(owner), hook)) in _STOCK_HOOKS:
        return False
    parent = next(each for each in (*MODULES, *DATA_MODULES, *CALLBACKS) if isinstance(owner, each))
    return is_overridden(hook, owner, parent)


def check_private_names(trainer: Trainer) -> None:
    for path in _PRIVATE_PATHS:
        try:
            attrgetter(path)(trainer)
        except AttributeError as error:
            raise RuntimeError(_CHANGED.format(f"Trainer.{path}")) from error


def takes_batch_idx(step: Callable[..., Any] | None) -> bool:
    return step is not None and is_param_in_hook_signature(step, "batch_idx", min_args=2)


def configured_optimizers(module: LightningModule) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Call `configure_optimizers`, and check and normalise its result as Lightning does."""
    result = _call_lightning_module_hook(module.trainer, "configure_optimizers", pl_module=module)
    # The checks take as long as building an optimizer, and for a lone one they concern only the class.
    if isinstance(result, Optimizer) and type(module) in _CHECKED:
        return [result], []
    # Lightning's function calls the hook itself, so it is given one that returns what the real one has just made.
    attributes = vars(module)
    own_hook = attributes.get("configure_optimizers")
    attributes["configure_optimizers"] = lambda: result
    try:
        configured = _init_optimizers_and_lr_schedulers(module)
    finally:
        if own_hook is None:
            del attributes["configure_optimizers"]
        else:
            attributes["configure_optimizers"] = own_hook
    _CHECKED.add(type(module))
    return configured


def wrap_optimizer(optimizer: Optimizer, strategy: Any) -> LightningOptimizer:
    return LightningOptimizer._to_lightning_optimizer(optimizer, strategy)


def train_source(trainer: Trainer) -> Any:
    """Where the fit's loader comes from. It has `instance`, `is_defined()` and `dataloader()`."""
    return trainer.fit_loop._data_source


def validation_source(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def evaluation_sources(trainer: Trainer) -> list[Any]:
    loops = trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    return [validation_source(trainer), *(loop._data_source for loop in loops)]


def validation_loaders(trainer: Trainer) -> Any:
    """The loaders that the fit validates on. `trainer.val_dataloaders` would not say how they are combined."""
    return as_new(trainer.fit_loop.epoch_loop.val_loop._combined_loader)


def is_sequential(loader: CombinedLoader) -> bool:
    return loader._mode == "sequential"


def combined_length(loader: CombinedLoader) -> int | None:
    """Unlike `len`, this starts no workers."""
    return sized_len(_SUPPORTED_MODES[loader._mode]["iterator"](loader.flattened, loader.limits))


set_sampler_epoch = _set_sampler_epoch
# Runs the hooks for an exception.
interrupt = _interrupt
# Reads a file or a URL. Unlike the checkpoint plugin, it takes `weights_only` in every version.
load_file = _load


def seed_workers_as_rank_zero(loader: object) -> None:
    """`seed_everything(workers=True)` would otherwise give each rank other augmentations."""
    _auto_add_worker_init_fn(loader, 0)


def transfer_batch(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """Take a batch through the precision plugin and the three transfer hooks, as Lightning's loops do."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def keep_samplers(trainer: Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def syncs_batchnorm(trainer: Trainer) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def validation_is_due(trainer: Trainer) -> bool:
    """Whether the schedule asks for validation after the current batch. A stop request also triggers one."""
    stopping = trainer.should_stop
    trainer.should_stop = False
    try:
        return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    finally:
        trainer.should_stop = stopping


def count_manual_step(trainer: Trainer) -> None:
    """Under manual optimization, `global_step` counts the steps of Lightning's own wrappers."""
    trainer.strategy._lightning_optimizers[0].step()


def set_hyperparameters(module: LightningModule, values: dict[str, Any]) -> None:
    """`save_hyperparameters` would inspect the caller's frames, and copy the model that it finds there."""
    module._set_hparams(values)
    module._hparams_initial = dict(values)  # type: ignore[assignment]
    module._log_hyperparams = True


def note_hyperparameters(module: LightningModule) -> None:
    """Loggers get `hparams_initial`, which must not keep the values that a search replaced."""
    initial = vars(module).get("_hparams_initial", {})
    if not isinstance(initial, dict):
        return
    for key in initial:
        value = module.hparams.get(key)
        if type(value) in (float, tuple, list, dict):
            initial[key] = value


def checkpoint_of(module: LightningModule, trainer: Any) -> dict[str, Any]:
    """What Lightning gives a module's `on_save_checkpoint`, except for its optimizers. `trainer` may be None."""
    checkpoint: dict[str, Any] = {"epoch": 0, "global_step": 0, VERSION_KEY: __version__}
    checkpoint |= {"state_dict": module.state_dict(), "loops": {}, "callbacks": {}}
    data = trainer.datamodule if trainer else None
    if trainer:
        checkpoint |= {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        checkpoint["loops"] = trainer._checkpoint_connector._get_loops_state_dict()
        for callback in trainer.callbacks:
            if state := callback.state_dict():
                checkpoint["callbacks"][callback.state_key] = state
        # While a fit resumes, the Trainer has not taken up the file's progress yet.
        checkpoint |= progress_in(trainer._checkpoint_connector._loaded_checkpoint)
    for owner in (module, data):
        if owner is None or not owner.hparams:
            continue
        if hasattr(owner, "_hparams_name"):
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
        if isinstance(owner.hparams, dict):
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
        else:  # OmegaConf's
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
    if data is not None and (state := data.state_dict()):
        checkpoint[type(data).__qualname__] = state
    return checkpoint


def progress_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: checkpoint[key] for key in ("epoch", "global_step", "loops", "callbacks") if key in checkpoint}


def monitored_files(trainer: Trainer) -> set[tuple[str, str, str]]:
    """The monitored name, path and score of each file that a `ModelCheckpoint` keeps or is about to save."""
    savers: list[Any] = [each for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)]
    return {(each.monitor, path, repr(float(score))) for each in savers for path, score in each.best_k_models.items()}


def requeue_signal(trainer: Trainer) -> Any:
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def stop_polling_for_sigterm(trainer: Trainer) -> Callable[[], Any]:
    """From 2.5 on, several ranks ask rank 0 before each batch, which waits for the device. Returns the undo."""
    own = vars(trainer.fit_loop.epoch_loop)
    own["_broadcast_sigterm_tensor"] = bool  # It does nothing, and can be pickled.
    return lambda: own.pop("_broadcast_sigterm_tensor", None)


def exit_without_destroying_groups() -> None:
    """Under NCCL Lightning does that at exit, which never returns while other ranks are in a collective."""
    for package in ("lightning.fabric", "lightning_fabric"):
        atexit.unregister(import_module(f"{package}.utilities.distributed")._destroy_dist_connection)


def uncompile(module: LightningModule) -> None:
    """Undo `torch.compile(module)`, which Lightning has turned into compiled hooks."""
    if module._compiler_ctx is not None:
        to_uncompiled(module)


def log_again(module: LightningModule, name: str, value: Tensor, batch_size: int | None) -> bool:
    """Repeat an earlier `log` call of this hook with a new value, or return False if Lightning has more to do.

    `log` checks and rebuilds its bookkeeping on every call, which costs as much as a small vectorized step.
    """
    trainer = module.trainer
    key = f"{module._current_fx_name}.{name}"
    results = trainer.fit_loop.epoch_loop._results
    connector = trainer._logger_connector
    if connector._first_loop_iter is not False or key not in results:
        return False
    results.update_metrics(key, value, results._extract_batch_size(results[key], batch_size, results[key].meta))
    connector._current_fx = module._current_fx_name
    return True


def latest_metrics(trainer: Trainer) -> dict[str, Any]:
    """`callback_metrics` as it stands. The property would compute metrics, which fails between epochs."""
    return trainer._logger_connector._callback_metrics


def step_plateau_schedulers(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def write_position(loops: dict[str, Any], epoch: int, batch: int, total: int, last: bool, validated: bool) -> None:
    """Make a checkpoint's loop state say "after `batch` batches of `epoch`", whichever hook saved it."""

    def counts(begun: int, done: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": done, "completed": done}

    state = loops["fit_loop"]
    epochs = counts(epoch + 1 if batch > 0 else epoch, epoch)
    state["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    state["epoch_loop.batch_progress"] = {
        "total": counts(total, total),
        "current": counts(batch, batch),
        "is_last_batch": last,
    }
    # A validation that looks begun is run on resume, if one is due.
    state["epoch_loop.val_loop.batch_progress"] = {
        "total": counts(0 if validated else 1, 0),
        "current": counts(0, 0),
        "is_last_batch": False,
    }


def settle_resumed_loops(trainer: Trainer, mid_epoch: bool, stepped_batches: int) -> None:
    """Finish what `write_position` began, once Lightning has loaded it."""
    loop = trainer.fit_loop.epoch_loop
    if not mid_epoch:
        loop.restarting = False
    # Lightning counts the last batch once more if it resumes at a validation.
    counted_again = mid_epoch and validation_is_due(trainer) and not is_accumulating(trainer)
    loop._batches_that_stepped = stepped_batches - 1 if counted_again else stepped_batches
    if hasattr(loop, "restarted_on_last"):
        return
    # 2.4 would step the epoch's schedulers twice, and repeat a validation that was over.
    trainer.fit_loop._restarting = False
    if mid_epoch and not loop.val_loop.batch_progress.total.ready and validation_is_due(trainer):
        own = vars(loop.val_loop)
        own["run"] = lambda: own.pop("run")  # It skips one validation, and removes itself.


def split_output(output: Any) -> tuple[Tensor | None, dict[str, Any]]:
    """The loss that `training_step` returned, and whatever came with it."""
    if output is None or isinstance(output, Tensor):
        return output, {}
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"], {key: value for key, value in output.items() if key != "loss"}
    raise TypeError(
        f"training_step must return a tensor, a dict with the key 'loss', or None; got {type(output).__name__}."
    )


def unwrap_loader_classes() -> None:
    """Lightning wraps their methods around a loader hook. If that raises it leaves them so, and `predict` breaks."""
    for base in (DataLoader, BatchSampler):
        for kind in {base, *get_all_subclasses(base)}:
            for name in ("__init__", "__setattr__", "__delattr__"):
                if f"__old{name}" in vars(kind):
                    setattr(kind, name, vars(kind)[f"__old{name}"])
                    delattr(kind, f"__old{name}")
