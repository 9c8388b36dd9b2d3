"""Open a study's database, and say in a line what is wrong with it. No message holds its password."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL, create_engine, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.pool import NullPool

from lightning_particles.cli.errors import UsageError

_CONNECT_SECONDS = 10
_EXAMPLE = "give a URL like sqlite:///study.db or postgresql://user@host/studies"
_FAILURES = (SQLAlchemyError, StorageInternalError)


def open_storage(given: str | None, folder: Path) -> RDBStorage:
    url = _parsed(given) if given else URL.create("sqlite", database=str(folder / "study.db"))
    # A server may have closed a connection that was idle.
    options: dict[str, Any] = {"pool_pre_ping": True}
    try:
        if url.get_driver_name().startswith("psycopg") and "connect_timeout" not in url.query:
            options["connect_args"] = {"connect_timeout": _CONNECT_SECONDS}
        create_engine(url, poolclass=NullPool, **options).connect().close()
        # Optuna takes a brace in the text for a template, so a password goes in escaped.
        text = given if given and not url.password else url.render_as_string(hide_password=False)
        # Workers that start together race to create the tables, and the loser finds them on a later try.
        for pause in (0.1, 0.3, 1, 2):
            with suppress(*_FAILURES, RuntimeError):
                return RDBStorage(text, options)
            time.sleep(pause)
        return RDBStorage(text, options)
    except ImportError as error:
        package = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary"}.get(error.name or "")
        remedy = f"pip install {package}" if package else "install it"
        raise UsageError(f"sweep.storage needs a driver for {url.drivername} ({_reason(error)}); {remedy}.") from error
    except ArgumentError as error:
        raise UsageError(f"sweep.storage cannot be opened ({_reason(error)}); {_EXAMPLE}.") from error
    except (*_FAILURES, RuntimeError) as error:
        shown = url.set(query={}).render_as_string(hide_password=True)
        raise UsageError(f"sweep.storage={shown} cannot be opened: {_reason(error)}") from error


@contextmanager
def short_database_errors() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise UsageError(
            f"The study's database failed ({_reason(error)}); once it is back, the same command resumes the sweep."
        ) from error


def _parsed(given: str) -> URL:
    """These errors would quote a part of the password."""
    with suppress(ArgumentError, ValueError):
        url = make_url(given)
        if url.host is None or "@" not in f"{url.host}{url.database}":
            return url
    raise UsageError(f"sweep.storage is not a URL; {_EXAMPLE}, with any @ in a password written as %40.")


def _reason(error: BaseException) -> str:
    """The driver's own words, without the statement that Optuna and SQLAlchemy wrap around them."""
    if isinstance(error, StorageInternalError):
        error = error.__cause__ or error
    return str(getattr(error, "orig", None) or error).partition("\n")[0]
