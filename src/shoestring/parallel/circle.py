"""What the supervisors under torchrun tell each other through its store: who is there, a death, a request to stop."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch.distributed as dist

from shoestring.parallel import network
from shoestring.parallel.seat import COLLECTIVE_TIMEOUT
from shoestring.terminal import note

_HEARTBEAT_SECONDS = 0.25
_NOTED_WAIT_SECONDS = 30.0
_FAREWELL_SECONDS = 5.0


@dataclass
class News:
    """Of one attempt. A supervisor sets what it sees, and the circle adds what the others have seen."""

    died: bool = False
    stop_signal: int = 0
    heard_at: float = math.inf  # when another supervisor last gave a sign of life
    store_is_gone: bool = False  # with the first machine's torchrun

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.heard_at


class Circle:
    def __init__(self) -> None:
        self._store, self._rank, self._size = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        prefix = f"shoestring/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        call = self._store.add(f"{prefix}/calls/{self._rank}", 1)  # a script may train more than once
        self.prefix = f"{prefix}/{call}"
        self._address = network.address_toward(os.environ["MASTER_ADDR"])
        self._store.set(f"{self.prefix}/address/{self._rank}", self._address)

    def interface(self) -> str | None:
        """The one that leads to the other machines. Ask once all are present."""
        address = self._address
        if network.is_loopback(address):  # to the first machine itself, its name may stand for 127.0.1.1
            address = network.address_toward(self._store.get(f"{self.prefix}/address/{self._size - 1}").decode())
        return network.interface_with(address)

    def all_present(self, occasion: str, patience_seconds: float, signals: Sequence[int]) -> bool:
        key, started, noted = f"{occasion}/present", time.monotonic(), False
        with suppress(dist.DistError):
            self._store.add(key, 1)
            while (present := self._store.add(key, 0)) < self._size:
                waited_seconds = time.monotonic() - started
                if signals or waited_seconds > patience_seconds:
                    return False
                if waited_seconds > _NOTED_WAIT_SECONDS and not noted:
                    note(f"Only {present} of {self._size} workers are here. Look for an error on the other machines.")
                    noted = True
                time.sleep(_HEARTBEAT_SECONDS)
            return True
        return False

    @contextmanager
    def spreading(self, news: News, meeting: str) -> Iterator[None]:
        """In a thread, because a call to the store has no time limit when the link has gone silent."""
        news.heard_at, ending = time.monotonic(), threading.Event()
        thread = threading.Thread(target=self._spread, args=(news, meeting, ending), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ending.set()
            thread.join(_FAREWELL_SECONDS)

    def _spread(self, news: News, meeting: str, ending: threading.Event) -> None:
        store, beats, is_last = self._store, 0, False
        try:
            while not is_last:
                is_last = ending.wait(_HEARTBEAT_SECONDS)
                if news.stop_signal:
                    store.set(f"{meeting}/stop", str(news.stop_signal))
                if store.add(f"{meeting}/deaths", int(news.died)):
                    news.died = True
                if not news.stop_signal and store.check([f"{meeting}/stop"]):  # second, since a stop may cause a death
                    news.stop_signal = int(store.get(f"{meeting}/stop"))
                store.add(f"{meeting}/beats/{self._rank}", 1)
                if (heard := store.add(f"{meeting}/beats/{(self._rank + 1) % self._size}", 0)) > beats:
                    beats, news.heard_at = heard, time.monotonic()
        except dist.DistError:
            news.store_is_gone = True
