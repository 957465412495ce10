"""Several training loaders whose batches arrive together."""

from collections.abc import Callable
from typing import Any

from fitlib.data.feed import Batch, Feed, FeedOptions, Obstacle, State


class CombinedFeed(Feed):
    """One batch from each loader. The longest sets the epoch, and the others start over."""

    kind = "CombinedFeed"

    def __init__(
        self, members: list[Feed], assemble: Callable[[list[Any]], Any], options: FeedOptions
    ) -> None:
        super().__init__(options)
        self._members, self._assemble = members, assemble
        self.one_shot = any(member.one_shot for member in members)
        #: A batch that a peek has read, and the `state_dict` from before it.
        self._ahead: tuple[Batch | None, State] | None = None
        self._before_window: tuple[Batch | None, State] | None = None
        self._ended = False

    def full_length(self) -> int | None:
        lengths = [member.full_length() for member in self._members]
        return None if None in lengths else max(length or 0 for length in lengths)

    def begin(self, epoch: int) -> None:
        self.epoch, self._ended, self._ahead = epoch, False, None
        self._move_members(lambda _, member: member.begin(epoch))

    def take(self) -> Batch | None:
        if self._ahead is not None:
            (batch, _), self._ahead = self._ahead, None
            return batch
        if self.exhausted():
            return None
        parts = [part for member in self._members if (part := member.take()) is not None]
        # By the round's last batch, so that all ranks see the end together.
        self._ended = all(member.lap > 0 for member in self._members)
        if len(parts) < len(self._members) or all(part.lap > 0 for part in parts):
            return None
        counts = {part.samples() for part in parts}
        data = self._assemble([part.data for part in parts])
        return Batch(data, counts.pop() if len(counts) == 1 else 1)

    def exhausted(self, peek: bool = False) -> bool:
        if peek and self._ahead is None and self.full_length() is None:
            state = self.state_dict()
            if (batch := self.take()) is not None or not self.exhausted():
                self._ahead = (batch, state)
        done = self._ended or any(member.exhausted() for member in self._members)
        return self._ahead is None and done

    def begin_window(self, size: int) -> None:
        self.window, self._before_window = size, self._ahead
        for member in self._members:
            member.begin_window(size)

    def give_up_window(self) -> None:
        self._ahead, self._ended = self._before_window, False
        for member in self._members:
            member.give_up_window()

    def mark(self) -> object:
        # Beside a part of each rank's own, the ranks may take different numbers of batches.
        return [member.mark() for member in self._members] if self.shared else None

    def state_dict(self) -> State:
        if self._ahead is not None:
            return self._ahead[1]
        members = [member.state_dict() for member in self._members]
        return {"kind": self.kind, "epoch": self.epoch, "ended": self._ended, "members": members}

    def seek(self, state: State, states: list[State], over: bool, anew: bool) -> None:
        if len(state["members"]) == len(self._members):
            if over or not anew:
                self.epoch, self._ended = state["epoch"], state["ended"] or over
            saved = list(zip(*(each["members"] for each in states), strict=True))
            self._move_members(lambda i, member: member.go_to(list(saved[i]), over, anew))
        elif not (over or anew):
            raise Obstacle(self.options, "has another number of loaders than the checkpoint's.")

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _move_members(self, move: Callable[[int, Feed], None]) -> None:
        """Bring each member to a place. Only there does a stream know whether it is shared."""
        if isinstance(self.earlier, CombinedFeed):
            for member, earlier in zip(self._members, self.earlier._members, strict=False):
                member.earlier = earlier
        self.earlier = None
        for position, member in enumerate(self._members):
            member.limit, member.window = self.length(), self.window
            move(position, member)
        self.shared = all(member.shared for member in self._members)
        per_update, ranks = self.options.per_update or 0, self.options.group.size
        if per_update % ranks and not self.shared and any(each.shared for each in self._members):
            raise ValueError(
                f"batches_per_update={per_update} does not divide over {ranks} ranks, so they take "
                f"turns. They cannot with {self.options.name}, as some of its loaders give each "
                "rank its own part and others do not. Shard all of them yourself, or none."
            )
