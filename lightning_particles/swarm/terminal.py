"""What a fit shows in the terminal: the model's summary, the progress bar, and what it found."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from tqdm import tqdm
from typing_extensions import override

from lightning_particles.fit.island import Island
from lightning_particles.fit.report import Report, SwarmObserver
from lightning_particles.fit.result import fittest
from lightning_particles.fit.state import SwarmState
from lightning_particles.replica.slots import placed
from lightning_particles.rules import Halving
from lightning_particles.runtime.lightning import Trainer, callbacks, rank_zero_warn
from lightning_particles.runtime.namespaces import both
from lightning_particles.runtime.process import console
from lightning_particles.swarm import summary

_PRINTED_ROWS = 5


class Terminal(SwarmObserver):
    """Every swarm adds this to its Trainer. Its lines go through Lightning's logger, and are silenced with it.

    The closing summary also goes with the progress bar, so that a Trainer that was made quiet stays so.
    """

    def __init__(self, state: SwarmState) -> None:
        self._state = state
        self._changes = ExitStack()
        self._summarized = False

    @override
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        console.addFilter(_above_the_bars)
        self._changes.callback(console.removeFilter, _above_the_bars)
        for each in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(each, both(callbacks.ModelSummary)):
                summarize = partial(self._summarize, each.on_fit_start)
                self._changes.enter_context(placed([((vars(each), "on_fit_start"), summarize)]))

    @override
    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._changes.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._changes.close()

    @override
    def on_swarm_start(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        if self._summarized and trainer.is_global_zero:  # only now has the rule formed its first teams
            console.info(_sizes(self._state))
        self.on_after_move(trainer, islands)

    @override
    def on_regrouped(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        self.on_after_move(trainer, islands)

    @override
    def on_after_move(self, trainer: Trainer, islands: Sequence[Report]) -> None:
        if trainer.progress_bar_callback:
            shown: dict[str, Any] = trainer.progress_bar_metrics
            shown["teams"] = str(sum(each.shard.total for each in islands))  # Rich's bar gives a number decimals
            leader = fittest(*(each.result.bests.leader or each.result.bests.best for each in islands))
            if leader and leader.hyperparameters:
                shown["leader"] = f"({summary.as_text(leader.hyperparameters)})"

    @override
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        state = self._state
        if not state.started or not trainer.is_global_zero:
            return
        islands = state.started.islands
        could_choose = any(each.rule and each.space.names for each in islands)
        could_choose &= sum(each.shard.total for each in islands) > 1
        if could_choose and not islands[0].moves and not trainer.fast_dev_run:
            rank_zero_warn(
                f"The fit ended at step {trainer.global_step}, before its first swarm step, so the search has only "
                "ranked its starting values. Train longer, or set every_n_steps below "
                f"{islands[0].settings.every_n_steps}."
            )
        elif could_choose and (left := [each for each in islands if _is_halving(each)]) and not trainer.fast_dev_run:
            console.info(
                f"The fit ended with {sum(each.shard.total for each in left)} teams still being halved, so the winner "
                "had only a part of the batches. To choose sooner, set every_n_steps below "
                f"{islands[0].settings.every_n_steps}."
            )
        # The command line prints a summary of its own.
        has_own = any(getattr(each, "summarizes_the_fit", False) for each in trainer.callbacks)
        if has_own or not trainer.progress_bar_callback or not console.isEnabledFor(logging.INFO):
            return
        lines = summary.about_the_best(state)
        if state.settings.search or len(state.results) > 1:
            lines.append(summary.top_of_the_results(state, _PRINTED_ROWS))
        if path := summary.file_with_the_best(state, trainer):
            lines.append(f"Checkpoint: {path}")
        elif trainer.checkpoint_callbacks and not trainer.fast_dev_run:
            lines.append("To be sure of a file that holds this best, call trainer.save_checkpoint(path).")
        console.info("\n".join(lines))

    def _summarize(self, print_table: Any, trainer: Trainer, swarm: Any) -> None:
        """Lightning would add up the architectures, which gives the size of neither a model nor the population."""
        state = self._state
        for species in state.sources:
            module = state.leading_main(species).module
            # The summary would run the example through the main model, in the middle of its set-up.
            example, module.example_input_array = module.example_input_array, None
            try:
                print_table(trainer, module)
            finally:
                module.example_input_array = example
        self._summarized = True


def _is_halving(island: Island) -> bool:
    return isinstance(island.rule, Halving) and island.shard.total > island.rule.teams


def _sizes(state: SwarmState) -> str:
    sizes = {name: _trainable(main.module) for name, main in state.mains.items()}
    teams = [sizes[each.group] for each in state.results if each.count for _ in each.team_sizes]
    low, high = min(sizes.values()), max(sizes.values())
    own = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    together = f", and the {len(teams)} teams have {sum(teams):,} together" if len(teams) > 1 else ""
    return f"One model has {own} trainable parameters{together}."


def _trainable(module: Any) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad)


def _above_the_bars(record: logging.LogRecord) -> bool:
    """Hand a line to the handlers while no bar stands in it."""
    with ExitStack() as stack:
        stack.enter_context(tqdm.external_write_mode(sys.stderr))
        # Rich's bar makes room for what goes to the stream that it has put in the place of stderr.
        replaced, logger = getattr(sys.stderr, "rich_proxied_file", None), console
        while logger and replaced:
            for handler in logger.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is replaced:
                    stack.callback(handler.setStream, handler.setStream(sys.stderr))
            logger = logger.parent  # type: ignore[assignment]
        console.callHandlers(record)
    return False
