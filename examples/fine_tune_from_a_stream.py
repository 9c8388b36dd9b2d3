"""Fine-tune distilgpt2 on two ranks from a stream of text, and find its learning rate in the same fit.

The model is downloaded on first use (350 MB; it needs `pip install transformers`). The text is the source code of
Python's standard library, which is read file by file. The module and the data are those that `strategy="ddp"` would
take. Two teams start at different rates, and after the first swarm step both ranks train the better one.
"""

import argparse
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_particles import LogUniform, SwarmModule

NAME = "distilbert/distilgpt2"


class LanguageModel(L.LightningModule):
    def __init__(self, lr: float = 5e-5) -> None:
        super().__init__()
        self.lr = lr
        self.gpt = AutoModelForCausalLM.from_pretrained(NAME).train()

    def loss(self, tokens: Tensor) -> Tensor:
        return self.gpt(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.loss(tokens)

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self.loss(tokens), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class Blocks(IterableDataset):
    """Blocks of tokens from some files. It has no length."""

    def __init__(self, files: list[Path], length: int) -> None:
        self.files, self.length = files, length
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    def __iter__(self) -> Iterator[Tensor]:
        tokens: list[int] = []
        for file in self.files:
            tokens += self.tokenizer(file.read_text("utf-8") + self.tokenizer.eos_token, verbose=False).input_ids
            whole = len(tokens) - len(tokens) % self.length
            yield from torch.tensor(tokens[:whole]).view(-1, self.length)
            del tokens[:whole]


class SourceCode(L.LightningDataModule):
    def __init__(self, batch_size: int, length: int) -> None:
        super().__init__()
        self.batch_size, self.length = batch_size, length
        self.files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))

    def train_dataloader(self) -> DataLoader:
        """Each rank reads its own files. The one that ends first then gets batches from the other."""
        own = self.files[4:][self.trainer.global_rank :: self.trainer.world_size]
        return DataLoader(Blocks(own, self.length), self.batch_size)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Blocks(self.files[:4], self.length), self.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take a few steps on short blocks, which a CPU can do")
    quick = parser.parse_args().quick
    steps, validated, data = (6, 2, SourceCode(2, 32)) if quick else (600, 32, SourceCode(8, 256))

    L.seed_everything(0)
    swarm = SwarmModule(LanguageModel(), particles=2, batches="split", search={"lr": LogUniform(1e-5, 1e-3)})
    trainer = L.Trainer(
        strategy="particle_ddp",
        accelerator="gpu" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        max_steps=steps,
        val_check_interval=steps,
        limit_val_batches=validated,
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    (before,) = trainer.validate(swarm, data, verbose=False)
    trainer.fit(swarm, data)
    (after,) = trainer.validate(swarm, data, verbose=False)

    if trainer.is_global_zero:
        print(f"before: perplexity {math.exp(before['val_loss']):.1f}")
        print(f"after: perplexity {math.exp(after['val_loss']):.1f}")
        print(f"the rate that won peaked at {max(values['lr'] for _, values in swarm.best_schedule):.2g}")


if __name__ == "__main__":
    main()
