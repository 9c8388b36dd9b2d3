"""`refit`: trains the winner of a checkpoint anew, as a plain model."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_particles.checkpoint import files
from lightning_particles.cli import reports
from lightning_particles.cli.errors import UsageError
from lightning_particles.cli.training import SwarmCLI
from lightning_particles.swarm.refit import team_of
from lightning_particles.swarm.strategy import ParticleDDPStrategy


def run(command: str, args: list[str]) -> None:
    _RefitCLI(command, args).launch()


class _RefitCLI(SwarmCLI):
    """It takes the fit's config, in which the data may have been changed."""

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--output", type=str | None, help="The file to write (default: refit.ckpt beside the logs)."
        )

    @override
    def before_instantiate_classes(self) -> None:
        if self.config.ckpt_path in (None, "last"):
            raise UsageError("refit needs --ckpt_path with the checkpoint of a search.")
        super().before_instantiate_classes()
        if self.config.output:
            self.config.output = str(output := Path(self.config.output).expanduser())
            if output.is_dir() or (output.exists() and output.samefile(self.config.ckpt_path)):
                raise UsageError(
                    f"--output={self.config.output} is a folder or the swarm's own checkpoint; name a new file."
                )
        # Its config would not serve `fit`.
        self.save_config_callback = None

    @override
    def launch(self) -> None:
        checkpoint = files.read(self.config.ckpt_path, self.config.weights_only)
        self.model.load_state_dict(checkpoint["state_dict"])
        trainer = self._plain_trainer()
        self.model.refit(self.datamodule, trainer)
        folder = trainer.log_dir or "."
        path = trainer.strategy.broadcast(self.config.output or reports.free_path(folder, "refit", "ckpt"))
        trainer.save_checkpoint(path, weights_only=True)
        if trainer.is_global_zero:
            print(f"Trained the best model anew for {self.model.best_step} steps.\nCheckpoint: {path}")

    def _plain_trainer(self) -> Trainer:
        """The config's ranks, if they can divide the winner's team among them. Nothing is validated."""
        options: dict[str, Any] = {"limit_val_batches": 0, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        if team_of(self.model._state) % self.trainer.world_size or self.trainer.world_size == 1:
            options |= {"strategy": "auto", "devices": 1, "num_nodes": 1}
        elif isinstance(self.trainer.strategy, ParticleDDPStrategy):
            options["strategy"] = "ddp_find_unused_parameters_true"
        given = self.config_init.trainer.callbacks or []
        given = given if isinstance(given, list) else [given]
        return self.instantiate_trainer(
            callbacks=[each for each in given if not isinstance(each, Checkpoint)], **options
        )
