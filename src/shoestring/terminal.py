"""Writing to a terminal. Results go to stdout, notes to stderr, and users' text stays text."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console

# This matches the control characters other than tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Stderr:
    """Writes to whatever sys.stderr is at each call, and ignores a closed one, so that a run can still save."""

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(sys.stderr, "rich_proxied_file", sys.stderr), name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self.__getattr__("write")(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.__getattr__("flush")()


# Progress bars share it, so that notes print above them.
notes = Console(file=cast(IO[str], _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


def inert(text: str) -> str:
    """Returns the text with everything that could move the cursor or restyle a terminal spelled out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    """Prints a remark to stderr."""
    notes.print(inert(text))


def show(text: str, end: str = "\n") -> None:
    """Prints a result to stdout."""
    print(inert(text), end=end, file=sys.stdout, flush=True)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints rows in columns. The first cell of a row is a name and is aligned left, and the others right."""
    name_width, *figure_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        cells = [text.rjust(width) for text, width in zip(figures, figure_widths, strict=True)]
        show("   ".join([name.ljust(name_width), *cells]))


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar. The bar shows only on a terminal, and leaves no trace."""
    from rich.progress import Progress

    with Progress(console=notes, transient=True, disable=not notes.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)


def size(count_bytes: float) -> str:
    """Formats a number of bytes in GiB or MiB."""
    if count_bytes >= 2**30:
        return f"{count_bytes / 2**30:.1f} GiB"
    if count_bytes >= 16 * 2**20:
        return f"{count_bytes / 2**20:.0f} MiB"
    return f"{count_bytes / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    """Formats a time in the largest unit of which it has at least two."""
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.1f} days"
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"
