"""The reasons for which a run ends early: a signal asks it to stop, or training has ruined the model."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shoestring.distributed.groups import under_torchrun
from shoestring.engine.engine import Engine
from shoestring.run_dir import RunFolder
from shoestring.training.evaluate import Evaluation
from shoestring.training.setup import RunContext

_RUINOUS_LOSS = 1.0  # A rise of this much nearly triples the perplexity.


@contextmanager
def stop_requests(quiet: bool = False) -> Iterator[list[int]]:
    """Turns Ctrl-C, SIGTERM and SIGHUP into requests, and yields the list of those received so far.

    A second Ctrl-C raises KeyboardInterrupt at once.
    """
    received: list[int] = []
    # torchrun passes on only one Ctrl-C.
    way_out = "" if under_torchrun() else " Ctrl-C again leaves without saving it."
    message = b"" if quiet else f"\nStopping after this step.{way_out}\n".encode()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        # This avoids sys.stderr, whose lock the interrupted code may be holding.
        with suppress(OSError):
            os.write(2, message)

    previous_handlers = {number: signal.signal(number, handle) for number in _signals_to_handle()}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _signals_to_handle() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and one that is ignored, as under nohup, stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


def resume_command(folder: RunFolder) -> str:
    command = folder.command("resume")
    return f"torchrun ... -m {command}, on every machine" if under_torchrun() else command


class RuinCheck:
    """Finds weights that are finite but far worse than those that training began with. Every rank calls it.

    Losses on different batches cannot be compared, since ordered data may get harder. So the evidence is always the
    first batch, scored again. Each method returns the loss that shows the ruin, or None if the weights are sound.
    """

    def __init__(self, context: RunContext, engine: Engine, first_step: int, first_loss: float | None) -> None:
        """`first_step` counts from 0, and is the first on today's data. `first_loss` is None until it has run."""
        self._batches = context.batches
        self._engine = engine
        self._first_step = first_step
        self._uniform_loss = math.log(context.vocabulary)
        # Scoring gives a cross-entropy, which says nothing about a run that trains on another loss.
        self._applies = engine.objective.is_cross_entropy
        self.first_loss = first_loss

    def after_step(self, step: int, loss: float) -> float | None:
        """Finds a model that has become worse than a uniform guess, and so has lost what it knew."""
        if step == self._first_step and math.isfinite(loss):
            self.first_loss = loss
        if self.first_loss is None or not self._applies:
            return None
        limit = max(self.first_loss, self._uniform_loss) + _RUINOUS_LOSS
        if not loss > limit:
            return None
        rescored = self._loss_on_batch(self._first_step)
        return rescored if rescored > limit else None

    def at_end(self, steps_done: int, before: Evaluation | None, after: Evaluation | None) -> float | None:
        """Finds final weights that are far worse on the very data that they were trained on.

        A held-out loss alone cannot tell, since it also rises in a model that has learned a few facts by heart.
        """
        if self.first_loss is None or not self._applies:
            return None
        if before and after and after.loss < before.loss:
            return None
        limit = self.first_loss + _RUINOUS_LOSS
        rescored = self._loss_on_batch(self._first_step)
        if rescored <= limit:
            return None
        # A model that has only moved on from its first data to other data still does well on the last batch.
        if self._loss_on_batch(steps_done - 1) <= limit:
            return None
        return rescored

    def _loss_on_batch(self, step: int) -> float:
        batch = self._batches.batch_at(step)
        loss_sum, _ = self._engine.eval_step(batch)
        return loss_sum / batch.scored_tokens
