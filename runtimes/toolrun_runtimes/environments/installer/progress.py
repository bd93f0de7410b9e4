"""Shows the progress of installations on the terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from toolrun_runtimes.formatting import sanitize_build_output

if TYPE_CHECKING:
    from rich.progress import Progress

# Guards the progress display, which concurrent installations share.
_progress_lock = threading.Lock()


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[str], None]]:
    """Show a progress line during the block if stderr is a terminal. Yield a function that sets the current step."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda step: None
        return
    with _progress_lock:
        display = _get_progress_display()
        task_id = display.add_task(sanitize_build_output(title))
        display.start()
    try:
        yield lambda step: display.update(task_id, description=sanitize_build_output(f"{title}: {step.strip()}"))
    finally:
        with _progress_lock:
            display.remove_task(task_id)
            if not display.tasks:
                display.stop()


@cache
def _get_progress_display() -> Progress:
    # rich is slow to import, and is needed only on a terminal.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    description_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    return Progress(
        *(SpinnerColumn(), TimeElapsedColumn(), description_column),
        console=Console(stderr=True),
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
