"""Signals wait for the end of the batch, where all ranks are together and a checkpoint is whole."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning_particles.population.world import World
from lightning_particles.runtime import lightning
from lightning_particles.runtime.lightning import Trainer

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")


class Signals:
    """Holds back the handlers that Lightning or the user has set. A signal to one rank reaches them all."""

    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer, self._world = trainer, world
        self._handlers: dict[int, Any] = {}
        self._received: set[int] = set()
        self._agreed: set[int] = set()

    @property
    def waiting(self) -> bool:
        return bool(self._received)

    def defer(self) -> Callable[[], None]:
        """Lightning puts all handlers back by itself. Returns what undoes the rest."""
        numbers = [getattr(signal, name, None) for name in _NAMES] + [lightning.requeue_signal(self._trainer)]
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            numbers = []
        for number in set(filter(None, numbers)):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, lambda number, _: self._received.add(number))
        return lightning.stop_polling_for_sigterm(self._trainer)

    def agree(self) -> None:
        """This is collective."""
        received, self._received = self._received, set()
        self._agreed.update(*self._world.gather_objects(received))

    def deliver(self, ask: bool) -> None:
        """Run the handlers of the signals that all ranks know of. With `ask`, they first agree."""
        if self._received if self._world.size == 1 else ask and self._world.maximum(self.waiting):
            self.agree()
        while self._agreed:
            self._agreed.remove(number := min(self._agreed))
            if number in self._handlers:
                self._handlers[number](number, None)
