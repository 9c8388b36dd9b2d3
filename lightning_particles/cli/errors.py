"""A mistake in a config or an argument gets a short message. A bug, the user's or ours, keeps its traceback."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

PROGRAM = "lightning-particles"
_REFUSALS = (ValueError, TypeError, FileNotFoundError, ModuleNotFoundError, MisconfigurationException)
_LIBRARIES = ("lightning_particles", "lightning", "jsonargparse")


class UsageError(Exception):
    """Its message says all that the user needs."""


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if sys.flags.dev_mode or not _is_refusal(error):
            raise
        lines = [str(error), *getattr(error, "__notes__", ())]
        print(f"{PROGRAM}: error:", "\n".join(lines), file=sys.stderr)
        raise SystemExit(2) from None


def _is_refusal(error: BaseException) -> bool:
    """Whether a `raise` statement of this package or of Lightning turned the input down."""
    if isinstance(error, UsageError):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None:
        return False
    package = trace.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    if package == "jsonargparse" and error.__cause__:
        return _is_refusal(error.__cause__)
    if isinstance(error, OSError) and error.filename:
        return package in (*_LIBRARIES, "os", "pathlib", "fsspec")
    deliberate = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return deliberate and package in _LIBRARIES and isinstance(error, _REFUSALS)
