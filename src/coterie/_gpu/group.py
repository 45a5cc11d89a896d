"""How a group that has worked on GPUs begins and ends that."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Protocol

from coterie._errors import CoterieError
from coterie._gpu.state import GpuState
from coterie._native import health
from coterie._runtime.protocol import GroupLike
from coterie._runtime.reports import Reporter


class OnGpus(GroupLike, Protocol):
    _reporter: Reporter | None

    @property
    def _gpu_state(self) -> GpuState: ...


def state_for(group: GroupLike) -> GpuState:
    """New GPU state, which is released if the group is dropped without being closed."""
    state = GpuState()
    weakref.finalize(group, state.release, False).atexit = False
    return state


def close(group: OnGpus, error: str, leave: Callable[[str], None]) -> None:
    """Peers must learn of an abort before it happens, so `leave` comes before the release."""
    state = group._gpu_state
    state.is_closing = True
    try:
        if not error:
            state.wait_for_calls()
    finally:
        if not error:  # To the other ranks, a plain departure would say that all went well.
            for number, during in list(state.calls.values()):
                with contextlib.suppress(CoterieError):
                    health.give_up(group, number, during, "it closed the group")
        for pair in list(state.pairs.values()):
            pair.group._close(error)
        leave(error)
        state.release(cleanly=not error)
