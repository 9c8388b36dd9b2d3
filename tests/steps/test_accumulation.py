"""A checkpoint in the middle of an accumulation holds the gradients so far."""

import lightning as L
import pytest

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, loader, trainer, val_loader


class SavesAfterTheFourthBatch(L.Callback):
    """`ModelCheckpoint` saves once for each optimizer step, so never between two of them."""

    validations = 0

    def on_validation_end(self, trainer, module):
        self.validations += 1
        if self.validations == 4:
            trainer.save_checkpoint("halfway.ckpt")


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_a_resume_between_two_optimizer_steps_ends_where_an_unbroken_plain_fit_ends(execution):
    def fit(model, resume=None, callbacks=None):
        run = trainer(max_epochs=1, accumulate_grad_batches=3, val_check_interval=1, callbacks=callbacks)
        run.fit(model, loader(48), val_loader(), ckpt_path=resume)
        return model

    def swarm():
        config = {"head.bias": {"operational": False, "clone": False}}
        return SwarmModule(built(Net), 2, rule=None, init="copy", param_config=config, execution=execution, seed=0)

    fit(swarm(), callbacks=[SavesAfterTheFourthBatch()])
    resumed, plain = fit(swarm(), "halfway.ckpt"), fit(built(Net))
    assert_same(dict(resumed.particle(1).state_dict()), dict(plain.state_dict()), exact=False)
