"""The progress of training: a bar on a terminal, plain lines when piped."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn

from shoestring.terminal import duration, note, notes

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 20


@contextmanager
def step_progress(steps_done: int, steps: int) -> Iterator[Callable[[int, float, int, float], None]]:
    """Yields a function of a step's number, loss, tokens and seconds."""
    recent: deque[tuple[int, float]] = deque(maxlen=_STEPS_AVERAGED)
    printed_at = -math.inf
    bar = Progress(
        BarColumn(20), TextColumn("{task.description}", markup=False), console=notes, disable=not notes.is_terminal
    )
    task = bar.add_task(f"step {steps_done}/{steps}", completed=steps_done, total=steps)

    def show_step(step: int, loss: float, tokens: int, seconds: float) -> None:
        nonlocal printed_at
        if step == steps_done + 2:  # the first step warms up and compiles
            recent.clear()
        recent.append((tokens, seconds))
        recent_tokens, recent_seconds = map(sum, zip(*recent, strict=True))
        left = duration((steps - step) * recent_seconds / len(recent))
        text = f"step {step}/{steps}  loss {loss:.3f}  {recent_tokens / recent_seconds:,.0f} tok/s  {left} left"
        bar.update(task, completed=step, description=text)
        if bar.disable and (step == steps or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES):
            printed_at = time.monotonic()
            note(text)

    with bar:
        yield show_step
