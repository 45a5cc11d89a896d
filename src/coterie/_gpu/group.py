"""How a group that has worked on GPUs begins and ends that."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from coterie._gpu.state import GpuState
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


def close(state: GpuState, error: str, leave: Callable[[str], None]) -> None:
    """Work on the GPU needs the group until it ends, so `leave` comes between that and release."""
    try:
        if not error:
            state.wait_for_pending()
    finally:
        for pair in list(state.pairs.values()):
            pair.group._close(error)
        leave(error)
        state.release(cleanly=not error)
