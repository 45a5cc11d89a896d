"""`for_rank`: before each item the ranks tell each other whether they have one."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from coterie._errors import name_ranks
from coterie.iter._errors import ShardError
from coterie.iter._feeds import Feed
from coterie.iter._nodes import Node
from coterie.iter._stages import Stream
from coterie.iter._waiting import blocking

if TYPE_CHECKING:
    from coterie._group import Group

_EMPTY, _ENDED, _ITEM, _FAILED = range(4)
_REPEATED = 8  # Padding goes round this many of a rank's last items.
_NOTHING = object()


class Together(Node):
    def __init__(self, node: Node, group: Group, pad: bool) -> None:
        self.inputs, self.shared = [node], node.shared
        self._group, self._pad = group, pad

    def open(self, feeds: list[Feed], scope: object) -> Stream:
        group = self._group
        recent: collections.deque[Any] = collections.deque(maxlen=_REPEATED if self._pad else 0)
        items = None
        while True:
            item = error = None
            try:
                items = items or blocking(self.inputs[0].open(feeds, scope))
                item = next(items, _NOTHING)
                state = _ITEM if item is not _NOTHING else _ENDED if recent else _EMPTY
            except Exception as caught:
                state, error = _FAILED, caught
            states = group.all_gather(state).tolist()
            if _FAILED in states:
                raise _shared_error(group, states, error)
            if _ITEM not in states or (not self._pad and min(states) != _ITEM):
                return
            if _EMPTY in states:  # Such a rank has nothing of its own to repeat.
                root = states.index(_ITEM)
                lent = group.broadcast_object(item if group.rank == root else None, root=root)
                if state == _EMPTY:
                    recent.append(lent)
            if state != _ITEM:
                item = recent.popleft()
            recent.append(item)
            yield item


def _shared_error(group: Group, states: list[int], error: Exception | None) -> Exception:
    failed = [rank for rank, state in enumerate(states) if state == _FAILED]
    facts = str(error), getattr(error, "shard", failed[0]), getattr(error, "traceback", "")
    words, shard, trace = group.broadcast_object(facts, root=failed[0])
    if error is not None:
        return error
    return ShardError(f"the data of {name_ranks(failed)} failed: {words}", shard, trace)
