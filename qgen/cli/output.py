"""Tables and progress bars. Names come from users' files, so nothing here is read as markup."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

UNWRAPPED = 100_000
"""The width of a table that goes to a file or a pipe, where each row should stay one line."""


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()) -> None:
    """Prints a table, with the columns named in `numeric` aligned to the right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        justify = "right" if heading in numeric else "left"
        grid.add_column(Text(heading), justify=justify, overflow="fold", no_wrap=not grid.columns)  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else UNWRAPPED)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(total: float | None, quiet: bool = False) -> Iterator[Callable[[str, float], None]]:
    """A bar on stderr, if that is a terminal. Yields a function of a label and the work just done."""
    columns = TaskProgressColumn(), BarColumn(), TimeElapsedColumn()
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        *columns,
        label,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=quiet or not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda text, done: bar.update(task, description=printable(text), advance=done)
