"""Runs each row of a suite in its own process, with a timeout, and appends its Markdown to the report.

The suite's process is a subreaper, so the processes that a row orphans can be killed when the row ends.
"""

import ctypes
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ENVIRONMENTS_DIRECTORY = Path(os.environ["BENCH_ENVIRONMENTS"])
IS_QUICK = bool(os.environ["BENCH_QUICK"])
ROW_TIMEOUT_SECONDS = 90
PR_SET_CHILD_SUBREAPER = 36
COMPARISON_COLUMNS = ("Measurement", "toolrun", "Peer", "Ratio", "Target", "CPU time: toolrun; peer")

_suite_process = psutil.Process()
_failed_titles: list[str] = []


def is_selected(title: str) -> bool:
    """Return whether the row `title` matches the `--only` option."""
    return os.environ["BENCH_ONLY"].lower() in title.lower()


def scale_count(count: int) -> int:
    """Return the size of a workload: `count`, or a fiftieth of it with `--quick`."""
    return max(1, count // 50) if IS_QUICK else count


def write_report_row(*cells: str) -> None:
    """Append a row of a Markdown table to the report."""
    _write_report(f"| {' | '.join(cells)} |\n")


def _write_report(text: str) -> None:
    with open(os.environ["BENCH_REPORT"], "a") as report:
        report.write(text)


def run_suite(write_rows: Callable[[], object], columns: tuple[str, ...] = COMPARISON_COLUMNS) -> None:
    """Start a table with `columns`, call `write_rows`, and exit with a nonzero code if a row failed."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _write_report(f"\n`{Path(sys.argv[0]).stem}`, on Python {sys.version.split()[0]}:\n\n")
    write_report_row(*columns)
    _write_report(f"{'|---' * len(columns)}|\n")
    write_rows()
    sys.exit(int(bool(_failed_titles)))


def run_row(title: str, measure: Callable[[], object], timeout_seconds: int = ROW_TIMEOUT_SECONDS) -> None:
    """Call `measure` in a forked process, if `title` is selected. Report a failure or a timeout, and continue."""
    if not is_selected(title):
        return
    print(title, flush=True)
    suite_descendants = set(_suite_process.children(recursive=True))
    if not (row_pid := os.fork()):
        signal.alarm(timeout_seconds)
        exit_code = 1
        try:
            measure()
            exit_code = 0
        except Exception:
            traceback.print_exc(limit=-6)
        finally:
            sys.stdout.flush()
            os._exit(exit_code)
    while (reaped := os.wait())[0] != row_pid:
        pass
    for process in _suite_process.children():
        if process not in suite_descendants:
            _kill_process_tree(process)
    if exit_code := os.waitstatus_to_exitcode(reaped[1]):
        reason = f"timed out after {timeout_seconds} s" if exit_code == -signal.SIGALRM else "failed"
        print(f"  {reason}", flush=True)
        write_report_row(title, f"**{reason}**")
        _failed_titles.append(title)


def _kill_process_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def run_process(*argv: str) -> Iterator[subprocess.Popen[bytes]]:
    """Start `argv` with a pipe as its stdout, and kill it at the end of the block."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()
