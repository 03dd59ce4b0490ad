"""What a verb tells the user while it works. All of it goes to standard error."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from humanize import naturalsize
from rich import progress as bars
from rich.console import Console
from rich.table import Column
from rich.text import Text

_SECONDS_BETWEEN_LINES = 10.0  # of progress, where there is no terminal to draw a bar in
_SECONDS_OF_PATIENCE = 3.0  # a longer wait is explained


class Notice(str):
    """A sentence for the user, with a code such as "few-labels" by which a program knows what it is about."""

    code: str

    def __new__(cls, code: str, text: str) -> Notice:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type[Notice], tuple[str, str]]:
        return Notice, (self.code, str(self))


class Advance(Protocol):
    def __call__(self, amount: int = 1, status: str = "") -> None: ...


def unseen(amount: int = 1, status: str = "") -> None:
    """The Advance of work that no bar shows."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def epochs_text(epochs: float) -> str:
    return f"{round(epochs, 1):g} epoch{'s' * (round(epochs, 1) != 1)}"


def amount(size: float) -> str:
    """Of bytes."""
    return naturalsize(size)


class Progress:
    """Bars on a terminal, plain lines elsewhere. Notices are kept for the result even when quiet."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.notices: list[Notice] = []
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def notice(self, code: str, text: str) -> None:
        self.pass_on([Notice(code, text)])

    def pass_on(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if notice not in self.notices:
                self.notices.append(notice)
                self.say(f"Note: {notice}", "yellow")

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        for name, value in rows.items():
            self._console.print(Text.assemble((f"  {name:<{width}}  ", "dim"), value), soft_wrap=True)

    @contextmanager
    def if_slow(self, text: str) -> Iterator[None]:
        """Explain a wait, should there be one."""
        timer = threading.Timer(_SECONDS_OF_PATIENCE, self.say, [text])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def task(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        if not (self._console.is_terminal and sys.stderr.isatty()) or self.quiet:
            yield self._lines(label, total, done)
            return
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=None),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(compact=True),
            bars.TextColumn("left  {task.fields[status]}", markup=False, table_column=Column(no_wrap=True)),
        )
        with bars.Progress(*columns, console=self._console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total, completed=done, status="")
            yield lambda amount=1, status="": bar.update(task, advance=amount, status=status)

    def _lines(self, label: str, total: int, first: int) -> Advance:
        started = last_line = time.monotonic()
        done = first

        def advance(amount: int = 1, status: str = "") -> None:
            nonlocal done, last_line
            done, now = done + amount, time.monotonic()
            if now - last_line >= _SECONDS_BETWEEN_LINES and first < done < total:
                left = (now - started) / (done - first) * (total - done)
                self.say(f"{label}: {done / total:.0%}, {duration(left)} left  {status}".rstrip())
                last_line = now

        return advance
