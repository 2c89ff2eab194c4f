"""How shards know that a handle is still there: it has neither said farewell, nor died."""

import copy
import functools
import math
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .client import ShardClient, is_alive

_PROBE_SECONDS = 0.1


class Card(NamedTuple):
    name: str  # random
    lifeline: Any


class Presence:
    """The caller's side. It ends when it is closed or collected, as a worker outlives its tasks."""

    def __init__(self, client: ShardClient) -> None:
        self._card = Card(uuid.uuid4().hex, client.lifeline())
        self._shards: set[int] = set()
        own = copy.copy(client)  # It may outlast the handle's, which closing empties.
        self._farewell = functools.partial(own.tell, self._shards, "farewell", self.name)
        self._finalizer = weakref.finalize(self, _errands().put, self._farewell)
        self._finalizer.atexit = False

    @property
    def name(self) -> str:
        return self._card.name

    def card_for(self, shards: Iterable[int]) -> Card:
        """It goes with every call, since a shard that restarts knows nobody."""
        self._shards.update(shards)
        return self._card

    def close(self) -> None:
        if self._finalizer.detach():
            self._farewell()


@functools.cache
def _errands() -> queue.SimpleQueue[Callable[[], None]]:
    """A thread runs them. The collector may interrupt Ray itself, and so must not call it."""
    errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run() -> None:
        while True:
            errands.get()()

    threading.Thread(target=run, name="mmbuf-farewells", daemon=True).start()
    return errands


class Roster:
    """A shard's side."""

    def __init__(self) -> None:
        self.is_untouched = True
        self.has_dead = False  # whether one was found dead since the last one came
        self._cards: dict[str, Card] = {}
        self._probed: dict[str, float] = {}

    def enter(self, card: Card) -> None:
        if card.name not in self._cards:
            self._cards[card.name] = card
            self.is_untouched = self.has_dead = False

    def remove(self, name: str) -> None:
        self._cards.pop(name, None)
        self._probed.pop(name, None)
        self.is_untouched = False

    def living(self) -> Iterable[Card]:
        """Each is probed only as it comes up."""
        for name, card in list(self._cards.items()):
            if time.monotonic() > self._probed.get(name, -math.inf) + _PROBE_SECONDS:
                if not is_alive(card.lifeline):
                    self.remove(name)
                    self.has_dead = True
                    continue
                self._probed[name] = time.monotonic()
            yield card
