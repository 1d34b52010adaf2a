"""Turning Ctrl-C and SIGTERM into a request to stop after the current step, and saying how to go on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import write

from shoestring.parallel.seat import under_torchrun
from shoestring.run_folder import RunFolder


@contextmanager
def stop_requests(quiet: bool = False) -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C raises KeyboardInterrupt at once."""
    received: list[int] = []

    way_out = "" if under_torchrun() else " Ctrl-C again leaves without saving it."  # torchrun passes on only one
    message = b"" if quiet else f"\nStopping after this step.{way_out}\n".encode()

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # not through a stream, which the interrupted code may be holding
            write(2, message)

    wanted = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A hang-up that is ignored, as under nohup, stays ignored.
    heeded = [number for number in wanted if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in heeded if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def resume_command(folder: RunFolder) -> str:
    command = folder.command("resume")
    return f"torchrun ... -m {command}, on every machine" if under_torchrun() else command
