"""A mistake in a config or an argument gets a short message. A bug, the user's or ours, keeps its traceback."""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_only

PROGRAM = "lightning-particles"
_REFUSALS = (ValueError, TypeError, FileNotFoundError, ModuleNotFoundError, MemoryError, MisconfigurationException)
_LIBRARIES = ("lightning_particles", "lightning", "jsonargparse")
_LINE_CHARACTERS, _MESSAGE_CHARACTERS = 600, 2000


class UsageError(Exception):
    """Its message says all that the user needs."""


class ConfigError(UsageError, ValueError):
    """As a `ValueError`, it lets the parser keep the text of an argument that also takes a string."""


@rank_zero_only
def warn(message: str) -> None:
    print(f"{PROGRAM}: warning:", _shown(message), file=sys.stderr)


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if sys.flags.dev_mode or not _is_refusal(error):
            raise
        lines = [str(error), *getattr(error, "__notes__", ())]
        print(f"{PROGRAM}: error:", _shown("\n".join(lines)), file=sys.stderr)
        raise SystemExit(2) from None


def _shown(message: str) -> str:
    """A message may quote a value, which may be huge, or a URL with a password."""
    lines = (_cut(line, _LINE_CHARACTERS) for line in re.sub(r"(://[^\s:/@]*:)\S*@", r"\1***@", message).split("\n"))
    return _cut("\n".join(lines), _MESSAGE_CHARACTERS)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 :]}"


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
