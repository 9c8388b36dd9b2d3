"""A PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

PASSWORD = "s3cret{%@word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def postgres():
    """Yields a URL, to which a database's name is to be added."""
    pytest.importorskip("psycopg")
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
    if initdb is None or os.name != "posix":
        pytest.skip("PostgreSQL is not installed")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # it refuses to run as root
    # Not below pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *args):
            command = [Path(initdb).with_name(program), "--pgdata=data", *args]
            subprocess.run(command, cwd=folder, user=user, check=True, timeout=100, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if user:
            for path in (folder, Path(folder, "password")):
                shutil.chown(path, user)
        run(
            "initdb",
            "--username=sweeper",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "--encoding=UTF8",
        )
        run("pg_ctl", "start", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql+psycopg://sweeper:{quote(PASSWORD)}@127.0.0.1:{port}/"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
