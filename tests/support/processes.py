"""Real processes that start in a fraction of a second, since they are forked from one that has done the imports.

A new interpreter takes longer to import Lightning than most tests take to run.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.warm"])


class Python:
    """Like `Popen([sys.executable, *arguments], start_new_session=True)`, for a script, `-m module` or `-c code`.

    With `forks`, the interpreters that it starts in turn, such as ranks and trials, are forks of it.
    """

    def __init__(self, *arguments, forks=True):
        # As connections, this process's standard output and error reach one that is not its child.
        outputs = [Connection(os.dup(number), readable=False) for number in (1, 2)]
        arguments = (list(map(str, arguments)), dict(os.environ), outputs, forks)
        self._process = CONTEXT.Process(target=_lead_session, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, "the process hangs"
        return self.poll()


def _lead_session(arguments, environment, outputs, forks):
    os.setsid()
    for number, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), number)
    multiprocessing.set_start_method(None, force=True)
    if forks:
        subprocess.Popen = _Forking
    _interpret(arguments, environment)


class _Forking(subprocess.Popen):
    """The child gets its pipes and its session as always, and then runs the program in place of calling `exec`."""

    def __init__(self, args, **options):
        if args[0] == sys.executable:
            options["preexec_fn"] = partial(_in_place_of_exec, list(args[1:]), dict(options.get("env") or os.environ))
        super().__init__(args, **options)


def _in_place_of_exec(arguments, environment):
    # The parent waits until one of these closes. Their numbers stay taken, since inherited objects still name them.
    inherited, nothing = [int(name) for name in os.listdir("/dev/fd")], os.open(os.devnull, os.O_RDWR)
    for number in set(inherited) - {0, 1, 2, nothing}:
        os.dup2(nothing, number)
    gc.freeze()
    gc.enable()
    _interpret(arguments, environment)


def _interpret(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    atexit._clear()
    code = 0
    try:
        _run(*(arguments[1:] if arguments[0] == "-u" else arguments))
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def _run(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        runpy.run_path(os.path.abspath(first), run_name="__main__")
