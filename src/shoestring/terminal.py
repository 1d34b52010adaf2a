"""Writing to a terminal. Results go to stdout, notes to stderr, and users' text stays text."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console

# Control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Stderr:
    """sys.stderr as it is at each call. A terminal or a pipe that has closed must not keep a run from saving."""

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
    """The text with everything that could move the cursor or restyle a terminal spelled out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    notes.print(inert(text))


def show(text: str, end: str = "\n") -> None:
    print(inert(text), end=end, file=sys.stdout, flush=True)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """Names on the left, figures on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        show(
            name.ljust(widths[0])
            + "".join(text.rjust(width + 3) for text, width in zip(figures, widths[1:], strict=True))
        )


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances it. It shows only on a terminal, and leaves no trace."""
    from rich.progress import Progress

    with Progress(console=notes, transient=True, disable=not notes.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)


def size(count_bytes: float) -> str:
    return (
        f"{count_bytes / 2**30:.1f} GiB"
        if count_bytes >= 2**30
        else f"{count_bytes / 2**20:.{0 if count_bytes >= 2**24 else 1}f} MiB"
    )


def duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
