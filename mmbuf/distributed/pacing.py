"""How a learner and its actors learn of each other: through the shards.

Each shard knows who adds to it, and what every learner allows. The shard's side comes first.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import ray

from ..fields.values import Int64s
from .client import ShardClient, is_alive
from .presence import Card, Presence, Roster


class Allowance(NamedTuple):
    rows: int  # that may have been added to the whole buffer
    added: dict[int, int]  # to each shard, as the learner last saw; for one that an actor skips


class Sighting(NamedTuple):
    """What a shard knows of those who add to it."""

    witness: Card | None  # one who is there
    has_dead: bool
    is_untouched: bool  # nobody has come or gone since the shard started, or restarted


class ShardPace:
    def __init__(self) -> None:
        self.adders, self._learners = Roster(), Roster()
        self._allowances: dict[str, Allowance] = {}

    def sighting(self, but: str | None) -> Sighting:
        witness = next((card for card in self.adders.living() if card.name != but), None)
        return Sighting(witness, self.adders.has_dead, self.adders.is_untouched)

    def allow(self, learner: Card, allowance: Allowance) -> None:
        self._learners.enter(learner)
        self._allowances[learner.name] = allowance

    def allowances(self) -> list[Allowance]:
        self._allowances = {name: self._allowances[name] for name, _ in self._learners.living()}
        return list(self._allowances.values())

    def farewell(self, name: str) -> None:
        self.adders.remove(name)
        self._learners.remove(name)
        self._allowances.pop(name, None)


class Adder:
    """Who adds: a handle, or all those of a Ray actor, which may be passed one in each call."""

    def __init__(self) -> None:
        self.presence: Presence | None = None
        self.thread: threading.Thread | None = None  # the last to add, since a learner asked
        self._lock = threading.Lock()

    def adding(self, client: ShardClient) -> Presence:
        with self._lock:
            self.presence = self.presence or Presence(client)
            self.thread = threading.current_thread()
            return self.presence

    def has_live_thread(self) -> bool:
        return (thread := self.thread) is not None and thread.is_alive()

    def close(self) -> None:
        presence, self.presence, self.thread = self.presence, None, None
        if presence is not None:
            presence.close()


_adders_of_a_ray_actor: dict[str, Adder] = {}  # by session


class HandlePace:
    """One handle, as an actor and as the home of learners. Threads may share it."""

    def __init__(self, client: ShardClient) -> None:
        self._client, self._own, self._has_added = client, Adder(), False
        self._learners: weakref.WeakSet[ShardedActors] = weakref.WeakSet()

    def adding(self) -> Presence:
        self._has_added = True
        return self._adder().adding(self._client)

    def actors(self) -> "ShardedActors":
        (adder := self._adder()).thread = None
        self._learners.add(actors := ShardedActors(self._client, adder))
        return actors

    def is_learner_behind(self) -> bool:
        answers = self._client.every("allowances", skip=self._client.skips_lost)
        added = {shard: rows for shard, (rows, _) in answers.items()}
        allowances = (each for _, own in answers.values() for each in own)
        return any(sum((each.added | added).values()) >= each.rows for each in allowances)

    def close(self) -> None:
        for learner in list(self._learners):
            learner.close()
        if self._has_added:
            self._has_added = False
            _adders_of_a_ray_actor.get(self._client.session, self._own).close()

    def _adder(self) -> Adder:
        self._client.require_open()
        if ray.get_runtime_context().get_actor_id() is None:
            return self._own
        return _adders_of_a_ray_actor.setdefault(self._client.session, self._own)


class ShardedActors:
    """The other adders, and the thread that last added through the learner's `own`.

    `have_gone` is as of the last `bounds`, so that no actor's last rows are overlooked.
    """

    def __init__(self, client: ShardClient, own: Adder) -> None:
        self._client, self._own, self._presence = client, own, Presence(client)
        self._allowance: Allowance | None = None
        self._ends: dict[int, Int64s] = {}  # by shard, as last seen
        self._witnesses: dict[int, Card] = {}
        self._were_there = self._are_there = False

    def bounds(self) -> tuple[Int64s, Int64s]:
        """A shard that is skipped holds nothing, but what was added to it still counts."""
        client, own, before = self._client, self._own.presence, self._added()
        had_adder = self._own.has_live_thread()
        call = "report", self._card(), self._allowance, None if own is None else own.name
        answers = client.every(*call, skip=client.skips_lost)
        self._ends |= {shard: ends for shard, (_, ends, _) in answers.items()}
        oldest = self._ends | {shard: oldest for shard, (oldest, _, _) in answers.items()}
        sightings = {shard: sighting for shard, (_, _, sighting) in answers.items()}

        self._witnesses = dict(self._still_there(sightings))
        self._are_there = bool(self._witnesses) or had_adder or self._own.has_live_thread()
        self._were_there |= self._are_there or any(each.has_dead for each in sightings.values())
        self._were_there |= not before.items() <= self._added().items()
        return client.sharding.by_stream(oldest), client.sharding.by_stream(self._ends)

    def have_gone(self) -> bool:
        return self._were_there and not self._are_there

    def allow(self, added: int) -> None:
        if (allowance := Allowance(added, self._added())) != self._allowance:
            self._allowance = allowance
            self._client.every("allow", self._card(), allowance, skip=self._client.skips_lost)

    def close(self) -> None:
        self._presence.close()

    def _added(self) -> dict[int, int]:
        return {shard: int(ends.sum()) for shard, ends in self._ends.items()}

    def _card(self) -> Card:
        return self._presence.card_for(range(self._client.sharding.shards))

    def _still_there(self, sightings: dict[int, Sighting]) -> Iterable[tuple[int, Card]]:
        """A shard that has restarted has forgotten its witness, who may be slow to add again."""
        for shard, (witness, _, is_untouched) in sightings.items():
            if witness is not None:
                yield shard, witness
            elif is_untouched and (last := self._witnesses.get(shard)) and is_alive(last.lifeline):
                yield shard, last
