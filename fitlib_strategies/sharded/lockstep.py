"""Notice when ranks run different layers, which would mix up their shards or wait for ever."""

import contextlib
import json
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from fitlib_strategies.distributed.process_group import ProcessGroup
from fitlib_strategies.launch.cluster import Placement
from fitlib_strategies.launch.world import RankError

T = TypeVar("T")

#: The purpose of the talk at a step's first layer, and before its backward pass.
STEP = "the same point in a step"
_STALL_SECONDS = 2.0


class _Trail(NamedTuple):
    """The layers that a rank has called since the ranks last talked."""

    calls: int = 0
    digest: int = 0
    latest: str = ""
    #: A digest of the sharded tensors that it has changed.
    changes: int = 0

    def __str__(self) -> str:
        return f'{self.calls} call(s), the last of "{self.latest}"' if self.calls else "no call"


class LockstepGroup(ProcessGroup):
    """Every message on the host also carries the rank's trail, so comparing them costs nothing.

    Ranks compare at a step's first layer and before its backward pass. One that does there what all
    did the last time goes on without waiting. One that does not waits, and so starts no collective
    that would meet another. It knows what the others have gone on to do.
    """

    same_calls = (
        "All ranks must make the same calls, and a sharded module runs only on all ranks together. "
        "To use it on one rank, enter `with self.whole_weights():` on all."
    )

    def __init__(self, place: Placement) -> None:
        super().__init__(place)
        self._trail = _Trail()
        self._talks = 0
        self._talking = self._began = False
        #: What all ranks last said in a step, before its first layer has begun and after.
        self._usual: dict[bool, tuple[_Trail, Any]] = {}

    def need_all(self) -> None:
        """Note that the user's code is about to use shards, of which every rank has some."""
        summon, self.summon = self.summon, None
        if summon is not None:
            summon()

    def calling(self, number: int, name: str, in_step: bool) -> None:
        """Note that a layer is about to gather its parameters."""
        self.need_all()
        calls, digest, _, changes = self._trail
        self._trail = _Trail(calls + 1, hash((digest, number)), name, changes)
        if not self._began:  # so that a rank which calls nothing gets an error at once
            (self.compare if in_step else self.distinct)((), STEP)
            self._began = True

    def changing(self, shape: Sequence[int]) -> None:
        """Note a change to this rank's part of a tensor, which the others must make to theirs."""
        self._trail = self._trail._replace(changes=hash((self._trail.changes, *shape)))

    def compare(self, obj: T, purpose: str) -> list[T]:
        """Like `distinct`, but a rank that says the usual hears only itself. None never is."""
        began, mine, objects = self._began, (self._trail, obj), [obj]
        if self._usual.get(began) == mine:
            self.post(purpose)
            self._end_talk()
        elif len(objects := self.distinct(obj, purpose)) == 1 and obj is not None:
            self._usual[began] = mine
        self.agreed_aside = None
        return objects

    def talk(
        self, obj: T, purpose: str, numbers: Sequence[float] = ()
    ) -> tuple[list[T], list[float]]:
        trail, began, self._talking = self._trail, self._began, True
        try:
            messages, sums = super().talk((tuple(trail), obj), purpose, numbers)
        finally:
            self._end_talk()
        if not messages:
            theirs, usual = self._usual[began]
            if purpose != STEP:
                waits = f"Rank {self.rank} waits for {purpose}, but others for {STEP}. "
                raise RankError(waits + self.same_calls)
            if trail != theirs:
                raise RankError(_explain(self.rank, trail, None, theirs))
            return [usual, obj], sums
        trails = [_Trail._make(trail) for trail, _ in messages]
        for rank, trail in enumerate(trails):
            if trail != trails[0]:
                raise RankError(_explain(0, trails[0], rank, trail))
        return [part for _, part in messages], sums

    def _end_talk(self) -> None:
        self._talks += 1
        self._trail, self._talking, self._began = _Trail(), False, False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """End the run if one rank waits for a layer's shards that another will never send."""
        self._trail, self._talks, self._usual = _Trail(), 0, {}
        key, done = self.broadcast(uuid.uuid4().hex, "the start of the call"), threading.Event()
        watcher = threading.Thread(target=self._watch, args=(key, done), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join(1)

    def _watch(self, key: str, done: threading.Event) -> None:
        world, other, before = self.world, (self.rank + 1) % self.size, None
        while world is not None and not done.wait(_STALL_SECONDS):
            talks, talking, mine = now = (self._talks, self._talking, self._trail)
            stalled, before = now == before, now
            if not stalled:
                continue
            note = world.swap_notes(f"{key}/{self.rank}", json.dumps(now), f"{key}/{other}")
            if note is None or (seen := json.loads(note))[0] != talks:
                continue
            theirs = _Trail(*seen[2])
            behind = talking if mine.calls < theirs.calls else seen[1]
            if mine[:3] != theirs[:3] and (mine.calls == theirs.calls or behind):
                world.post_failure(_explain(self.rank, mine, other, theirs))


def _explain(rank: int, trail: _Trail, other: int | None, theirs: _Trail) -> str:
    second = "another rank" if other is None else f"rank {other}"
    if trail[:3] == theirs[:3]:
        return (
            f"Rank {rank} and {second} have made different changes to sharded weights, of which "
            "each holds only a part. Make the same changes on all ranks, or make them on rank 0 "
            "inside `with self.whole_weights():`, which all ranks enter."
        )
    return (
        f"The ranks have called different layers. Rank {rank} has made {trail}, and {second} "
        f"{theirs}. Sharded parameters need the same forward calls on every rank: skip a batch "
        'after its forward pass, or use strategy="deepspeed_stage_2".'
    )
