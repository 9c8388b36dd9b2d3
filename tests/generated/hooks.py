"""The hooks of a model or a callback in which a scenario makes an edit."""

import lightning as L

HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"),
    *("on_before_zero_grad", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_end"),
    *("on_validation_epoch_end", "on_validation_end"),
)
GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


def in_model(change, hook):
    """A mixin that makes the edit."""

    def run(self, *args):
        getattr(super(mixin, self), hook)(*args)
        change(self, self.trainer, self.global_step)

    mixin = type(change.__name__, (), {hook: run})
    return mixin


def in_callback(change, hook):
    """A callback that makes the edit."""

    def run(self, trainer, pl_module, *args):
        change(pl_module, trainer, trainer.global_step)

    return type(change.__name__, (L.Callback,), {hook: run})()


def in_callback_with_model(change, hook):
    """A callback that keeps the model from the start of the fit, and counts its own calls."""

    class Keeping(L.Callback):
        calls = 0

        def on_fit_start(self, trainer, pl_module):
            self.trainer, self.module = trainer, pl_module

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def run(self, *args):
        change(self.module, self.trainer, self.calls)
        self.calls += 1

    return type(change.__name__, (Keeping,), {hook: run})()


PLACES = {"model": in_model, "callback": in_callback, "keeping": in_callback_with_model}
