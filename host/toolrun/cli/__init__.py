"""The `toolrun` command. Results go to stdout, and everything else to stderr.

parser              selects and runs the command, and converts errors to exit codes
options             the options that several commands share, and the `Executor` that they configure
input               bounded reads of stdin and files
output              escaped output to stdout and stderr
live_printer        prints the output and progress of a running call
prompts             questions to the user on a terminal
interactive_grants  `toolrun run --ask`
passthrough         the stdio and the signals of `toolrun sandbox`
commands            one module per command

Start-up time dominates a short command. Unless a comment gives another reason, that is why an import in this package is
inside a function.
"""

import atexit
import gc
import os
import sys

from toolrun.cli.commands import COMMANDS


def main() -> None:
    """Run the command in `sys.argv`, and exit the process with its exit code."""
    _reserve_closed_descriptors()
    exit_code = _run_command_line(sys.argv[1:])
    # Interpreter finalization would make a short command 10% slower, so only run the exit handlers and flush.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    if exit_code < 0:
        _die_by_signal(-exit_code)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _reserve_closed_descriptors() -> None:
    """Open /dev/null as each closed standard descriptor, whose number would otherwise go to a worker's pipe.

    `sys.__stdin__`, `sys.__stdout__` or `sys.__stderr__` stays None. Writing a result to a closed stdout still fails.
    """
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.open(os.devnull, os.O_WRONLY if fd == 2 else os.O_RDONLY)
            if fd:
                setattr(sys, name, open(fd, "w", errors="backslashreplace", closefd=False))  # noqa: SIM115


def _die_by_signal(signal_number: int) -> None:
    """Give the parent the wait status of a command that `signal_number` has killed. Returns if this is PID 1."""
    import signal
    from contextlib import suppress

    from toolrun_worker.sandbox.syscalls import PR_SET_DUMPABLE, prctl

    # A core dump of this process would be useless, and would contain the user's credentials.
    prctl(PR_SET_DUMPABLE, 0)
    with suppress(OSError, ValueError):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal_number])
        signal.signal(signal_number, signal.SIG_DFL)
    # A worker reports the number, and must not be able to stop this process.
    if signal_number not in (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        os.kill(os.getpid(), signal_number)


def _import_msgspec() -> None:
    """msgspec prefers `typing_extensions` for three names that `typing` has too. That import costs about 10 ms."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]


def _run_command_line(argv: list[str]) -> int:
    try:
        # For a command that probably calls a tool, start the fork server in parallel with the imports below.
        other_commands = COMMANDS.keys() - {"run", "exec", "sandbox"} | {"-h", "--help", "--version"}
        if argv and (argv[0] in ("exec", "sandbox") or other_commands.isdisjoint(argv)):
            from toolrun.supervisor.spawn import prestart_fork_server

            prestart_fork_server(runs_only_commands=argv[0] == "sandbox")
        # Imports allocate many objects but produce no garbage. `dispatch_command` enables the collector again.
        gc.disable()
        _import_msgspec()
        from toolrun.cli.parser import dispatch_command

        return dispatch_command(argv)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe. Redirect stdout, so that the flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
