"""What a large population and a long data set cost, in CPU time: `python -m benchmarks.scale`.

It uses the public API alone, so it also measures other versions of the package.
"""

import argparse
import gc
import logging
import resource
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles import PSO, SwarmModule, load_best

FEATURES, CLASSES = 8, 3
# The first step is probed, the second is ordinary, and the third ends with a swarm step.
STEPS = 3


class SmallMLP(L.LightningModule):
    def __init__(self, features=FEATURES):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, CLASSES))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Laps(L.Callback):
    """The clock at the start of each step and after the last, with a save there if it is given a path."""

    def __init__(self, path=None):
        self.path, self.marks = path, []

    def mark(self):
        self.marks.append(time.process_time())

    def on_train_batch_start(self, *args):
        self.mark()

    def on_train_end(self, trainer, module):
        self.mark()
        if self.path:
            trainer.save_checkpoint(self.path)
            self.mark()


def loader(rows, features, shuffle):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(rows, features, generator=generator)
    return DataLoader(TensorDataset(inputs, torch.randint(CLASSES, (rows,), generator=generator)), 16, shuffle=shuffle)


def timed_fit(swarm, train, laps, steps, resume=None):
    """The seconds between the call, the marks of `laps`, and the return."""
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=[laps],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    validation = loader(16, train.dataset[0][0].numel(), shuffle=False)
    gc.collect()
    laps.mark()
    trainer.fit(swarm, train, validation, ckpt_path=resume)
    laps.mark()
    return [after - before for before, after in zip(laps.marks, laps.marks[1:], strict=False)]


def population(particles, path):
    def swarm():
        return SwarmModule(SmallMLP(), particles, rule=PSO(), every_n_steps=STEPS, seed=0)

    train = loader(256, FEATURES, shuffle=True)
    start, first, ordinary, moving, save, end = timed_fit(swarm(), train, Laps(path), STEPS)
    yield "set-up, to the end of the first step", start + first
    yield "a step", ordinary
    yield "a step with a swarm step", moving
    yield f"a save ({path.stat().st_size / 1e6:.0f} MB)", save
    yield "the end of the fit", end
    gc.collect()
    before = time.process_time()
    load_best(path, SmallMLP())
    yield "load_best", time.process_time() - before
    yield "a resume, to the end of its first step", sum(timed_fit(swarm(), train, Laps(), STEPS + 2, path)[:2])


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB


def long_data_set(rows, particles=16):
    """The set-up of a small swarm is then mostly its batch index."""
    train, before = loader(rows, 1, shuffle=True), peak_bytes()
    seconds = sum(timed_fit(SwarmModule(SmallMLP(1), particles, rule=PSO(), seed=0), train, Laps(), 2)[:2])
    return seconds, peak_bytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="0 leaves the long data set out")
    parser.add_argument("--particles", type=int, default=10_000, help="0 leaves the large population out")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    long_data_set(64)  # PyTorch imports much on first use
    if options.rows:  # first, since the peak of memory never falls
        seconds, grown = long_data_set(options.rows)
        print(f"{options.rows:,} rows\n  set-up: {seconds:.2f} s, and {grown / 1e6:.0f} MB more at the peak")
    if options.particles:
        print(f"{options.particles:,} particles")
        with tempfile.TemporaryDirectory() as folder:
            for phase, seconds in population(options.particles, Path(folder, "swarm.ckpt")):
                print(f"  {phase}: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
