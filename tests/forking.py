"""Start Python commands by forking a process that has already imported PyTorch.

A new interpreter spends about 8 s on imports, and a launch on two ranks starts three of them.
A forked command is still a separate process, with its own signals, exit code and children. It
keeps the server's hash seed, import path and /proc/PID/cmdline, and skips the interpreter's
teardown, so tests that depend on those must start a new interpreter.
"""

import atexit
import gc
import multiprocessing
import multiprocessing.util
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

FORK_SERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORK_SERVER_CONTEXT.set_forkserver_preload(["tests.preload"])


class ForkedProcess:
    """A child of the fork server, with the part of `subprocess.Popen`'s interface that tests use.

    The process leads a new session, and `stdout` includes its stderr. The Python modules and
    scripts that it starts with `subprocess`, such as a launcher's ranks, are forked from it.

    Args:
        command: `sys.executable` followed by `-m MODULE` or a script, or an executable script.
        env: All of its environment variables.
        cwd: Its working directory.
    """

    def __init__(self, command, env, cwd="."):
        self.args = list(map(str, command))
        arguments = self.args[1:] if self.args[0] == sys.executable else self.args
        reader, writer = FORK_SERVER_CONTEXT.Pipe(duplex=False)
        self._process = FORK_SERVER_CONTEXT.Process(
            target=_run_server_child, args=(arguments, dict(env), Path(cwd).absolute(), writer)
        )
        with reader, writer:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def communicate(self, timeout):
        """Return the output and None, once the process and its children have closed `stdout`."""
        executor = ThreadPoolExecutor(1)
        future = executor.submit(self.stdout.read)
        executor.shutdown(wait=False)
        output = future.result(timeout)
        self.stdout.close()
        self._process.join()
        return output, None


def _run_server_child(arguments, environment, working_directory, output_connection):
    os.setsid()
    os.chdir(working_directory)
    for descriptor in (1, 2):
        os.dup2(output_connection.fileno(), descriptor)
    _fork_python_subprocesses()
    _run_and_exit(arguments, environment)


def _fork_python_subprocesses():
    """Make `Popen` run a Python module or script in its forked child, without calling `exec`."""
    original_init = subprocess.Popen.__init__

    def init_popen(process, args, *positional_options, **options):
        if isinstance(args, list | tuple) and args[0] == sys.executable:
            arguments = list(args[2:] if args[1] == "-u" else args[1:])
            if arguments[0] == "-m" or arguments[0].endswith(".py"):
                environment = dict(options.get("env") or os.environ)
                # `preexec_fn` runs after the redirections and `setsid`. This one never returns.
                options["preexec_fn"] = partial(_run_and_exit, arguments, environment)
                options["restore_signals"] = False  # an interpreter ignores SIGPIPE
        original_init(process, args, *positional_options, **options)

    subprocess.Popen.__init__ = init_popen


def _reset_inherited_state(environment):
    """Discard what `exec` would: the environment, descriptors, and signal and exit handlers."""
    os.environ.clear()
    os.environ.update(environment)
    # Inherited objects still refer to their descriptors, so the numbers must not be reused.
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        if descriptor > 2:
            os.dup2(null_descriptor, descriptor)
    for signal_number in signal.valid_signals():
        if callable(signal.getsignal(signal_number)):
            signal.signal(signal_number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit._clear()
    atexit.register(multiprocessing.util._exit_function)
    # The inherited streams have cached whether the parent's files are seekable.
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    gc.enable()  # `subprocess` disables it during the fork


def _run_and_exit(arguments, environment):
    """Run `python ARGUMENTS` in this process, and exit as an interpreter does."""
    exit_code = 1
    try:
        _reset_inherited_state(environment)
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning, "runpy")
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
        exit_code = 0
    except SystemExit as exit_request:
        if isinstance(exit_request.code, int | None):
            exit_code = exit_request.code or 0
        else:
            print(exit_request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(exit_code)
