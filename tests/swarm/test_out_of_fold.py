"""`out_of_fold()`, against each fold's model run by hand."""

import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_particles import SwarmModule
from tests.support.basics import Net, assert_same, built, trainer
from tests.support.folds import ROWS, numbered, rows_loader, thirds

X = numbered().tensors[0]


def fitted(model, folds, data=None, **options):
    swarm = SwarmModule(model, 1, folds=folds, execution="loop", seed=0)
    trainer(max_epochs=1, **options).fit(swarm, data or rows_loader(shuffle=True))
    return swarm


def by_hand(swarm, x=X):
    with torch.no_grad():
        return [member(x) for member in swarm.ensemble().members]


class Several(Net):
    def predict_step(self, batch, batch_idx):
        logits, rows = self(batch[0]), batch[2]
        texts, ragged = [f"row {row}" for row in rows], torch.ones(len(rows), 1 + batch_idx)
        return {"pair": [logits, rows], "text": texts, "array": logits.numpy(), "ragged": ragged}


def test_each_row_is_predicted_by_the_fold_that_held_it_out():
    swarm = fitted(built(Several), thirds(), rows_loader(batch_size=2))
    outputs, found = by_hand(swarm), swarm.out_of_fold()
    expected = torch.stack([outputs[row % 3][row] for row in range(ROWS)])
    assert_same(found["pair"], [expected, torch.arange(ROWS)], exact=False, tolerance=1e-6)
    assert found["text"] == [f"row {row}" for row in range(ROWS)]
    assert (found["array"] == found["pair"][0].numpy()).all()
    assert [len(each) for each in found["ragged"]] == [1 + row // 6 for row in range(ROWS)]


def test_a_row_that_no_fold_held_out_is_nan_and_one_that_two_did_has_their_mean():
    swarm = fitted(built(Several), [(range(10), range(10, 30)), (range(20), range(20, 36))])
    (first, second), found = by_hand(swarm), swarm.out_of_fold()
    expected = torch.cat([first[:10] * torch.nan, first[10:20], (first + second)[20:30] / 2, second[30:]])
    assert_same(found["pair"][0], expected, exact=False, tolerance=1e-6)
    assert found["pair"][1][:10].isnan().all() and found["pair"][1][10:].tolist() == list(range(10, ROWS))
    assert found["text"][9:11] == [None, "row 10"]


class Doubling(L.LightningDataModule):
    def setup(self, stage):
        self.rows = numbered()

    def train_dataloader(self):
        return DataLoader(self.rows, 8, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [2 * batch[0], *batch[1:]]


def test_transfer_hooks_and_the_precision_apply_also_to_a_loaded_swarm():
    swarm = fitted(built(Net), thirds(), Doubling(), precision="64-true")
    outputs = by_hand(swarm, 2 * X.double())
    expected = torch.stack([outputs[row % 3][row] for row in range(ROWS)])
    assert_same(swarm.out_of_fold(), expected, exact=False, tolerance=1e-12)
    swarm.trainer.save_checkpoint("fit.ckpt")
    loaded = SwarmModule.load_from_checkpoint("fit.ckpt", model=Net())
    assert_same(loaded.out_of_fold(Doubling()), expected, exact=False, tolerance=1e-12)
    with pytest.raises(ValueError, match=r"out_of_fold\(loader\)"):
        loaded.out_of_fold()
    with pytest.raises(ValueError, match="36 rows"):
        loaded.out_of_fold(rows_loader(numbered(30)))


def test_a_pickled_swarm_leaves_the_data_behind():
    swarm = fitted(built(Net), 2, rows_loader(collate_fn=lambda rows: torch.utils.data.default_collate(rows)))
    swarm.trainer = None
    assert_same(pickle.loads(pickle.dumps(swarm)).out_of_fold(rows_loader()), swarm.out_of_fold())


def test_what_has_no_rows_or_no_folds_is_refused():
    class Reduces(Net):
        def predict_step(self, batch):
            return self.loss(batch)

    with pytest.raises(ValueError, match="one entry for each row"):
        fitted(Reduces(), 2).out_of_fold()
    with pytest.raises(RuntimeError, match="No particle has been scored"):
        SwarmModule(Net(), folds=2).out_of_fold()
    with pytest.raises(ValueError, match="pass folds="):
        SwarmModule(Net()).out_of_fold()
