"""Small fits whose bits a refactoring must not change: weights, results, logged values and whole checkpoints.

    python -m tests.same_bits record before.pt      # on the commit before the change
    python -m tests.same_bits compare before.pt     # after it

Bits depend on the processor and on the libraries' versions, so no recording is kept in the repository.
"""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from itertools import product

import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import Logger

from lightning_particles import PBT, PSO, Halving, LogUniform, SwarmModule, Uniform
from lightning_particles.data.ranks import digest_of
from tests.support import ranks
from tests.support.basics import Bowl, Manual, Net, Noisy, built, distance, loader, particles, val_loader
from tests.support.tunable import Usual

RATE = {"learning_rate": LogUniform(1e-3, 1e-1)}
VALUES = RATE | {"decay": LogUniform(1e-3, 1.0), "dropout": Uniform(0, 0.4)}


class Hooked(Noisy):
    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad += 0.01 * torch.randn(3)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("seen", outputs["loss"])

    def on_train_epoch_end(self):
        self.head.weight.data.clamp_(-0.5, 0.5)


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Dying(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * torch.where(batch[0][0, 0] > 1.5, torch.nan, 1.0)


class Annealed(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch) + 0.1 * self.current_epoch)


class Halve(L.Callback):
    def on_train_epoch_end(self, trainer, swarm):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = group["lr"] / 2


def wide():
    """Its first layer is large enough for a swarm step to save memory on it."""
    return Net(2800)


def species():
    return {"small": Net(4), "noisy": Noisy()}


# The model, the swarm's arguments and the Trainer's.
FITS = {
    "long": (Noisy, {}, {"max_steps": 103}),
    "vectorized": (Noisy, {"execution": "vectorized"}, {"gradient_clip_val": 0.3}),
    "compiled": (Noisy, {"execution": "compiled"}, {"gradient_clip_val": 0.3}),
    "loop": (Noisy, {"execution": "loop"}, {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}),
    "chunks": (Noisy, {"chunk_size": 2}, {"accumulate_grad_batches": 2}),
    "shared": (Net, {"param_config": {"body.*": {"operational": False, "clone": False}}}, {"gradient_clip_val": 0.3}),
    "shared loop": (Net, {"param_config": {"body.*": {"operational": False, "clone": False}}, "execution": "loop"}, {}),
    "manual": (Manual, {}, {}),
    "hooks": (Hooked, {}, {}),
    "hooks loop": (Hooked, {"execution": "loop"}, {}),
    "plateau": (Plateau, {}, {}),
    "dying": (Dying, {"islands": 2}, {}),
    "annealed": (Annealed, {"islands": 2}, {}),
    "species": (species, {"particles": 3}, {"callbacks": [Halve]}),
    "no gradient": (Bowl, {"gradient": False, "fitness": distance, "every_n_steps": 1}, {}),
    "averaging": (Usual, {"search": VALUES, "every_n_steps": 25}, {"max_steps": 117}),
    "islands": (Usual, {"search": VALUES, "islands": 2, "every_n_steps": 25}, {"max_steps": 117}),
    "pbt": (Usual, {"search": RATE, "rule": PBT()}, {"callbacks": [Halve, LearningRateMonitor]}),
    "two teams": (Noisy, {"rule": "auto"}, {}),
    "halving": (Usual, {"search": VALUES, "rule": "auto"}, {}),
    "wide": (wide, {"execution": "loop", "particles": 2}, {"max_steps": 9}),
    "wide teams": (wide, {"execution": "loop", "particles": 4, "rule": Halving(2)}, {"max_steps": 13}),
    "architectures": (Usual, {"search": RATE | {"hidden": [1, 2, 16, 32]}, "particles": 8}, {"max_steps": 63}),
}


class Values(Logger):
    name, version = "values", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))


def fit(name):
    """A whole fit, a second fit of the same swarm, and one resumed from the middle of an epoch."""
    kind, arguments, options = FITS[name]
    options = {"max_steps": 23} | options

    def new_swarm():
        return SwarmModule(built(kind), **{"particles": 6, "every_n_steps": 4, "seed": 0, "rule": PSO()} | arguments)

    def run(swarm, folder, checkpoint=None):
        halfway = ModelCheckpoint(folder, "halfway", every_n_train_steps=options["max_steps"] // 2 + 1)
        kept = ModelCheckpoint(folder, "kept", monitor=None if kind is Bowl else "val_loss")
        own = {"callbacks": [halfway, kept, *(each() for each in options.get("callbacks", ()))]}
        trainer = ranks.trainer(**options | own, logger=Values(), log_every_n_steps=1, enable_checkpointing=True)
        data = () if kind is Bowl else (loader(shuffle=True), val_loader())
        trainer.fit(swarm, *data, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{folder}/last.ckpt")
        files = {file: torch.load(f"{folder}/{file}") for file in sorted(os.listdir(folder))}
        return {
            "particles": particles(swarm),
            "best": (swarm.best_fitness, swarm.best_module().state_dict(), swarm.best_schedule, swarm.results),
            "logged": trainer.logger.rows,
            "files": {file: (each["state_dict"], each["swarm"]) for file, each in files.items()},
        }

    folder, swarm = f"{name} {os.getenv('TEST_RANKS')}", new_swarm()
    whole = run(swarm, f"{folder} whole")
    second = run(swarm, f"{folder} second")
    resumed = run(new_swarm(), f"{folder} resumed", f"{folder} whole/halfway.ckpt")
    return {"whole": whole, "second": second, "resumed": resumed}


def fit_quietly(name):
    warnings.simplefilter("ignore")
    for logger in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    return fit(name)


def differences(before, now, new_keys, place):
    if isinstance(before, dict) and isinstance(now, dict):
        if missing := before.keys() - now.keys() or (not new_keys and now.keys() - before.keys()):
            yield f"{place}: the keys {missing}"
        for key in before.keys() & now.keys():
            if new_keys and key == "format" and "population" in before:
                continue
            yield from differences(before[key], now[key], new_keys, f"{place}/{key}")
    elif isinstance(before, list | tuple) and type(before) is type(now) and len(before) == len(now):
        for key, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(*pair, new_keys, f"{place}/{key}")
    elif isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor):
        if before.dtype != now.dtype or before.shape != now.shape or digest_of(before) != digest_of(now):
            yield f"{place}: a tensor"
    elif repr(before) != repr(now):
        yield f"{place}: {before!r:.60} became {now!r:.60}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--new-keys", action="store_true", help="allow checkpoints to have gained keys and a format")
    options = parser.parse_args()
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", PYTHONPATH=os.getcwd())
    torch.set_num_threads(1)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for size, name in product(options.ranks, options.only):
            by_rank = [fit_quietly(name)] if size == 1 else ranks.succeeding(size, fit_quietly, name)
            found |= {f"{name}, rank {rank} of {size}": each for rank, each in enumerate(by_rank)}
    if options.action == "record":
        torch.save(found, options.file)
        return 0
    before, changed = torch.load(options.file, weights_only=False), 0
    for name, each in found.items():
        lines = sorted(differences(before[name], each, options.new_keys, name))
        changed += bool(lines)
        for line in lines[:3]:
            print(line)
    print(f"{len(found) - changed} the same, {changed} changed")
    return changed


if __name__ == "__main__":
    sys.exit(main())
