"""This process's ring of recent calls, and how others get to read it."""

from coterie import _native

def open_status_server(group: _native.Group, key: bytes, version: int, world: bytes, /) -> None:
    """Have the service thread of a new group's world answer inquiries."""

def trace_into(segment: int, /) -> None:
    """Keep the journal in a file from now on, with times. Closes the descriptor."""

def start_afresh() -> None:
    """For a forked child."""

class Span:
    """An entry for a blocking call that has no task."""

    def __init__(self, group: _native.Group, text: str, /) -> None: ...
    def close(self, failed: bool, /) -> None: ...
