"""Chooses a group's backend, and falls back to a slower one when it has to."""

import gc
from collections.abc import Callable
from typing import TypeVar

from lightning_particles.data.batches import Batches
from lightning_particles.population.memory import format_bytes, free_garbage, is_large, rows_that_fit
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica.loss_scale import scales_losses
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.patches import alone
from lightning_particles.runtime.process import console, ranks_on_device
from lightning_particles.runtime.tracing import missing_compiler
from lightning_particles.steps.backend import Backend
from lightning_particles.steps.chunks import Chunked
from lightning_particles.steps.compiled import Compiled
from lightning_particles.steps.loop import Loop
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.trial import try_backend
from lightning_particles.steps.vectorized import Vectorized
from lightning_particles.vmap.reasons import NotVectorizable, OutOfMemory

# For each value of `execution`, the fastest first. The loop can run any model.
BACKENDS: dict[str, tuple[type[Backend], ...]] = {
    "auto": (Vectorized, Loop),
    "compiled": (Compiled, Vectorized, Loop),
    "vectorized": (Vectorized, Loop),
    "loop": (Loop,),
}
# With larger activations each chunk would hold one particle, and vmap's layouts would only cost time.
_FILLS_A_CPU = 12 << 20
ResultT = TypeVar("ResultT")


class Execution:
    """Only this knows which backend a group uses.

    Attributes:
        backend: The one that holds the particles' gradients and optimizer state, if any does.
        tried: Whether the backend has been compared with the loop.
        room: The bytes that will be left for activations once the fit has all its state, if that is known.
    """

    def __init__(
        self, particles: Particles, shard: Teams, world: World, requested: str, chunk_size: int | None
    ) -> None:
        self._particles, self._world = particles, world
        self._name, self._requested, self._chunk_size = particles.main.title, requested, chunk_size
        self._kinds = list(BACKENDS[requested])
        self._kinds_after_step: list[type[Backend]] | None = None
        self.backend: Backend | None = None
        self.tried = False
        self.room: int | None = None
        if requested == "compiled" and (missing := missing_compiler(particles.device)):
            raise RuntimeError(f"execution='compiled' needs {missing}; or use execution='auto'.")
        self.adopt(particles, shard)
        if particles.main.optimization.optimizers:
            if scales_losses(particles.trainer):
                self.stop_compiling("a loss scale decides on each update; bf16-mixed needs none", world.rank > 0)
            self.run(lambda: self._kinds[0].check(particles.main.module), quietly=world.rank > 0)

    @property
    def together(self) -> bool:
        """Whether the particles run as one call."""
        return self._kinds[0].together

    @property
    def stopped_compiling(self) -> bool:
        return self._requested == "compiled" and Compiled not in self._kinds

    def adopt(self, particles: Particles, shard: Teams) -> None:
        """Go on with these particles, or with these teams of them."""
        self.release()
        self._particles = particles
        has_one_on_each_rank = max(map(len, shard.members.rows_by_rank)) == 1
        if self._requested == "auto" and shard.is_pooled and has_one_on_each_rank:
            particles.reduction = "buckets"
        else:
            particles.reduction = "exact" if self._requested == "loop" else "float"
        # A small model gains from the stacked optimizer even alone. A large one would only pay for the trial.
        if self._requested == "auto" and has_one_on_each_rank and (shard.is_pooled or is_large(particles.main.module)):
            self.loop("there is nothing to vectorize", quietly=True)
        if not self.together:
            particles.storage.align_rows()

    def open(self) -> Backend:
        if self.backend is None:
            particles, kind = self._particles, self._kinds[0]
            with paused_collector():
                if kind.together and self._chunk_size and self._chunk_size < len(particles):
                    self.backend = Chunked(particles, kind, self._chunk_size)
                else:
                    self.backend = kind(particles)
        return self.backend

    @paused_collector()
    def release(self) -> None:
        """Give the particles their own gradients, optimizer state and metrics back."""
        if self.backend:
            self.backend.release()
            self.backend = None

    def run(self, attempt: Callable[[], ResultT], quietly: bool = False) -> ResultT:
        """Repeat the attempt on slower backends until one accepts it."""
        while True:
            try:
                return attempt()
            except NotVectorizable as error:
                reason, needs_memory = str(error), isinstance(error, OutOfMemory)
            if not (needs_memory and self._halve_chunks()):
                self._fall_back(reason, quietly)

    def choose(self, batches: Batches, batch_idx: int) -> None:
        """Find the first backend that gives the loop's result on every rank. This is collective."""
        self.tried = True
        while True:
            self.agree()
            failures = self._world.gather_objects(self._trial_failure(batches, batch_idx))
            reason = next(filter(None, failures), None)
            if reason is None:
                return
            self._fall_back(reason, quietly=self._world.rank > 0)

    def agree(self) -> None:
        """All ranks take the slowest backend that any of them needs. This is collective."""
        fewest = -self._world.maximum(-len(self._kinds))
        while len(self._kinds) > fewest:
            self._fall_back("another rank has to", quietly=True)

    def loop(self, reason: str, quietly: bool = False) -> None:
        """Loop from here on."""
        while self.together:
            self._fall_back(reason, quietly)

    def loop_for_one_step(self) -> None:
        """Until `end_step`. A few short batches, as at the end of a stream, are no reason to loop for good."""
        if self.together:
            self.release()
            self._kinds_after_step, self._kinds = self._kinds, [Loop]

    def end_step(self) -> None:
        if self._kinds_after_step:
            self.release()
            self._kinds, self._kinds_after_step = self._kinds_after_step, None

    def stop_compiling(self, reason: str, quietly: bool) -> None:
        if self._kinds[0] is Compiled:
            self._fall_back(reason, quietly)

    def _halve_chunks(self) -> bool:
        """Return whether there was more than one particle in a chunk."""
        gc.collect()  # the error's frames refer to each other, and hold the failed step's tensors
        size = min(self._chunk_size or len(self._particles), len(self._particles))
        if size > 1:
            self.release()
            self._chunk_size = (size + 1) // 2
            console.info(f"The step of {self._name} ran out of memory, and goes on with chunk_size={self._chunk_size}.")
        return size > 1

    def _trial_failure(self, batches: Batches, batch_idx: int) -> str | None:
        particles = self._particles
        if not self.together or not len(particles):
            return None
        try:
            with alone(particles.trainer):
                row_bytes = try_backend(self._kinds[0], particles, batches, batch_idx)
        except NotVectorizable as error:
            return str(error)
        except Exception as error:  # if that is the model's own bug, the loop will meet it again
            return f"a trial step raised {type(error).__name__}: {error}"
        if self._chunk_size is None:
            if self._requested == "auto" and particles.device.type == "cpu" and row_bytes > _FILLS_A_CPU:
                return f"one particle's activations take {format_bytes(row_bytes)}, so vmap gains nothing on a CPU"
            self._chunk_size = rows_that_fit(row_bytes, particles.device, ranks_on_device(particles.trainer), self.room)
        self.release()
        return None

    def _fall_back(self, reason: str, quietly: bool) -> None:
        if self._requested in ("compiled", "vectorized") and not self._kinds[1].together:
            raise RuntimeError(
                f"execution={self._requested!r} cannot run {self._name}, because {reason}; use execution='auto'."
            )
        self.release()
        if self._kinds.pop(0) is Compiled and not quietly:
            console.info(f"The step of {self._name} runs vectorized but not compiled, because {reason}.")
        if self.tried:  # what a failed attempt made was still alive when it raised
            free_garbage((self._particles.main.module, 4))
        if not self.together:
            self._particles.storage.align_rows()
            if not quietly:
                console.info(f"Looping over the particles of {self._name}, because {reason}.")
