"""Print progress and messages on standard error, and tables on standard output."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from udg_bench.progress import RESUMED, Advance, Progress, format_duration
from udg_bench.report.formats.terminal import report
from udg_bench.store.records import Planned, Record

_DRAW_EVERY = 0.05  # seconds between updates of a bar, since some tasks advance once per image
_LOG_EVERY = 30.0  # seconds between lines, where there is no terminal to redraw
_LONG_RUN = 60.0  # seconds, after which parts of the table are shown as they are ready


def _console(stderr: bool, width: int | None = None) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def print_table(table: Table, wrap: bool = False) -> None:
    """Print a table. Without `wrap` it keeps its full width, since a truncated number would be a wrong one."""
    console = _console(False)
    _console(False, console.width if wrap and console.is_terminal else 1000).print(table)


def print_report(parts: Iterable[str | Text | Table]) -> None:
    for number, part in enumerate(parts):
        if number:
            print()
        if isinstance(part, str | Text):
            _console(False).print(part, soft_wrap=True)
        else:
            print_table(part)


class Terminal(Progress):
    def __init__(self, only_warnings: bool = False) -> None:
        self._console, self._warnings = _console(True), _console(True)
        self._console.quiet = only_warnings
        self._lock = threading.Lock()  # jobs that run side by side each have a bar
        self._bars = self._new_bars()
        self._began = time.monotonic()

    def _new_bars(self) -> bars.Progress:
        return bars.Progress(
            bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=4)),
            bars.BarColumn(None, table_column=Column(ratio=1)),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        self._warnings.print(f"Warning: {message}", style="yellow", soft_wrap=True)

    def scored(self, records: Sequence[Record], planned: Sequence[Planned]) -> None:
        if not self._console.quiet and time.monotonic() - self._began > _LONG_RUN:
            self.note("\nThis part of the table is ready:")
            for part in itertools.islice(report(records, planned), 2):  # the heading and the scores
                self._console.print(part, soft_wrap=True)
            self.note("")

    @contextmanager
    def task(self, title: str, total: int, quiet: bool = False) -> Iterator[Advance]:
        began = logged = paced = time.monotonic()
        drawn = -math.inf
        last_remark, skipped = "", 0
        with self._lock:
            bar = self._bars
            task = bar.add_task(title, total=total, status="")
            if self._console.is_terminal:
                bar.start()

        def advance(done: int, remark: str) -> None:
            nonlocal drawn, logged, last_remark, skipped, paced
            now, last_remark = time.monotonic(), remark
            if remark == RESUMED or paced == began:  # setting up and the first steps say nothing of the speed
                skipped, paced = done, began if remark == RESUMED else now
            if now - drawn < _DRAW_EVERY:
                return
            drawn, left = now, ""
            if done > skipped:
                left = f"{format_duration((now - paced) * max(total - done, 0) / (done - skipped))} left"
            status = ", ".join(filter(None, [f"{done:,}/{total:,}", remark, left]))
            bar.update(task, completed=done, status=status)
            if not self._console.is_terminal and now - logged > _LOG_EVERY:
                logged = now
                self.note(f"{title}: {status}")

        try:
            yield advance
        finally:
            with self._lock:
                bar.remove_task(task)
                if self._console.is_terminal and not bar.tasks:
                    bar.stop()
                    self._bars = self._new_bars()  # started again, it would erase the lines above it
        if not quiet:
            duration = f"done in {format_duration(time.monotonic() - began)}"
            self.note(f"{title}: {', '.join(filter(None, [duration, last_remark]))}")
