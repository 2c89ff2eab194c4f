"""Calling shards: all at once, within a timeout, and without letting calls pile up."""

import itertools
import os
import threading
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import exceptions

from ...errors import ClosedError, Error, UnsupportedError
from ._plan import Plan
from ._shard import ShardLostError

Calls = Mapping[int, tuple[Any, ...]]  # for each shard, a method's name and its arguments

LAST_CLEARING = ("last_clearing",)

_GONE = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
)


class Caller:
    """What this process has asked of one open buffer.

    Each task unpickles a handle of its own. They share this, so that neither the shards' receipts
    nor the unanswered calls grow with the number of tasks.
    """

    def __init__(self) -> None:
        self.name, self.numbers = uuid.uuid4().hex, itertools.count()
        self.writing = threading.Lock()
        self.overdue: dict[Any, int] = {}  # the shard of each answer that was given up on


_callers: dict[str, Caller] = {}
_has_inherited_ray = False


def _after_fork() -> None:
    global _has_inherited_ray
    _has_inherited_ray = ray.is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def require_own_ray() -> None:
    """A fork has none of Ray's threads, so its calls would never be answered."""
    if _has_inherited_ray:
        raise UnsupportedError(
            "Ray does not work in a forked process, such as a DataLoader's worker; pass the "
            "handle to a Ray task or actor, or use batches(), which reads ahead by itself"
        )


class Links:
    """The actors, of which None is one that was never found. It pickles."""

    def __init__(
        self, path: str, plan: Plan, session: str, actors: list[Any], timeout: float, skips: bool
    ) -> None:
        self.path, self.plan, self._session = path, plan, session
        self.actors: list[Any] | None = actors
        self.timeout, self.skips = timeout, skips

    @property
    def caller(self) -> Caller:
        require_own_ray()
        return _callers.get(self._session) or _callers.setdefault(self._session, Caller())

    def one(self, shard: int, *call: Any) -> Any:
        return self.each({shard: call})[shard]

    def every(self, *call: Any, skip: bool = False) -> dict[int, Any]:
        if not (answers := self.each(dict.fromkeys(range(self.plan.shards), call), skip)):
            raise ShardLostError(f"every shard of {self.path} is lost")
        return answers

    def each(self, calls: Calls, skip: bool = False) -> dict[int, Any]:
        """The answers, once all are in. With `skip`, those of lost shards are left out."""
        return successes(self.attempt(calls, patient=not skip), skip)

    def attempt(self, calls: Calls, patient: bool) -> dict[int, Any]:
        """An answer or an error from each. A shard that owes an answer is sent nothing more."""
        actors = self._usable_actors()
        answers: dict[int, Any] = {}
        behind, asked = self._behind(calls, self.timeout * patient), {}
        try:
            for shard, call in calls.items():
                if actors[shard] is None:
                    answers[shard] = self.lost(shard, "no live node had its folder")
                elif shard in behind:
                    answers[shard] = self.lost(shard, "it has yet to answer an earlier call")
                elif call is LAST_CLEARING:
                    asked[actors[shard].last_clearing.remote()] = shard
                else:
                    asked[actors[shard].call.remote(call)] = shard
            # Waiting fetches several answers at once, but for one it is only another call.
            for answer in list(asked) if len(asked) == 1 else _ready(asked, self.timeout):
                with suppress(exceptions.GetTimeoutError):
                    answers[asked[answer]] = self._answer(asked[answer], answer)
                    del asked[answer]
        finally:
            self.caller.overdue.update(asked)
        for shard in asked.values():
            answers[shard] = self.lost(shard, f"it did not answer within {self.timeout:g} s")
        return dict(sorted(answers.items()))

    def pulse(self) -> Any:
        """An object that Ray loses when this process ends."""
        self._usable_actors()
        return ray.put(None)

    def lost(self, shard: int, why: str) -> ShardLostError:
        remedy = "" if self.skips else '; with on_lost="skip", draws go on from the other shards'
        return ShardLostError(f"shard {shard} of {self.path} is lost: {why}{remedy}")

    def _usable_actors(self) -> list[Any]:
        require_own_ray()
        if self.actors is None or not ray.is_initialized():  # Ray would start itself.
            raise self._closed()
        return self.actors

    def _behind(self, shards: Calls, timeout: float) -> set[int]:
        overdue = self.caller.overdue
        owed = {answer: shard for answer, shard in overdue.copy().items() if shard in shards}
        for ready in _ready(owed, timeout):
            del owed[ready]
            overdue.pop(ready, None)
        return set(owed.values())

    def _answer(self, shard: int, answer: Any) -> Any:
        try:
            return ray.get(answer, timeout=self.timeout)
        except _GONE as error:
            if "ray.kill" in str(error):  # which only closing does
                return self._closed()
            lost = self.lost(shard, "its node is gone, or the process that opened the buffer")
            lost.__cause__ = error
            return lost

    def _closed(self) -> ClosedError:
        return ClosedError(f"the buffer in {self.path} is closed")


def successes(answers: dict[int, Any], skip: bool) -> dict[int, Any]:
    """Raise the first error, unless it is a lost shard's and those are to be skipped."""
    for answer in answers.values():
        if isinstance(answer, Error) and not (skip and isinstance(answer, ShardLostError)):
            raise answer
    return {shard: each for shard, each in answers.items() if not isinstance(each, Error)}


def _ready(answers: Iterable[Any], timeout: float) -> list[Any]:
    wanted = list(answers)
    return wanted and ray.wait(wanted, num_returns=len(wanted), timeout=timeout)[0]
