"""Why something cannot run under vmap, where in the user's code, and what to change."""

import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import OutOfMemoryError

_FRAMEWORKS = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_utilities", "lightning_particles"}
_INSTALLED = sysconfig.get_path("purelib")
READS_VALUE = "reads a tensor's value in Python (.item(), float() or `if tensor`)"
KEEP_TENSOR = "log or compute with the tensor itself, and choose with torch.where"


class NotVectorizable(Exception):
    """Its text completes the sentence "Looping over the particles, because ..."."""


class OutOfMemory(NotVectorizable):
    """The step was rolled back, and may fit with fewer particles at a time."""


class Refused(NotVectorizable):
    """Something that the running code does, as a verb phrase. It notes the user's line that is running."""

    def __init__(self, does: str, remedy: str = "") -> None:
        super().__init__(does)
        self.does = does
        self.remedy = remedy
        self.place: str | None = None
        frames: list[tuple[FrameType, int]] = []
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") == f"{__package__}.call" and frame.f_code.co_name == "call":
                self.place = _users_line(frames)
                break
            frames.append((frame, line))


def is_out_of_memory(error: BaseException | None) -> bool:
    """That is no fault of a particle or of vmap. Only CUDA has a class for it."""
    if isinstance(error, NotVectorizable):
        return is_out_of_memory(error.__cause__)
    texts = "backend out of memory", "DefaultCPUAllocator: can't allocate memory"
    return isinstance(error, OutOfMemoryError) or (type(error) is RuntimeError and any(map(str(error).count, texts)))


def as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    text = " ".join(str(error).split())
    if ".item()" in text or "data-dependent control flow" in text:
        refusal = Refused(READS_VALUE, KEEP_TENSOR)
    elif "dynamic shape" in text:
        refusal = Refused("makes a tensor whose shape depends on values", "multiply by the mask, or use torch.where")
    else:
        refusal = Refused(f"does not run under vmap ({type(error).__name__}: {text.split('. ')[0][:160]})")
    refusal.place = refusal.place or _users_line(list(traceback.walk_tb(error.__traceback__))[::-1])
    refusal.__cause__ = error
    return refusal


def reason_for(error: Exception, step: str, function: Any = None) -> str:
    """`function` is the user's, whose first line is given if no better one is known."""
    if isinstance(error, NotVectorizable) and not isinstance(error, Refused):
        return str(error)
    refusal = as_refusal(error)
    code = getattr(inspect.unwrap(function), "__code__", None)
    reason = f"{step} {refusal.does}"
    if refusal.place:
        reason += f", at {refusal.place}"
    elif code is not None:
        reason += f", at {code.co_filename}:{code.co_firstlineno}"
    if refusal.remedy:
        reason += f"; {refusal.remedy}"
    return reason


def _users_line(innermost_first: Iterable[tuple[FrameType, int]]) -> str | None:
    """The user's own code comes before a library of models."""
    places = []
    for frame, line in innermost_first:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _FRAMEWORKS and package not in sys.stdlib_module_names:
            places.append(f"{frame.f_code.co_filename}:{line}")
    return min(places, key=lambda place: place.startswith(_INSTALLED), default=None)
