"""Fast, checked collectives between the processes of a parallel program."""

from coterie._errors import (
    AuthError,
    ClosedError,
    CoterieError,
    DeadlineError,
    MismatchError,
    PeerLostError,
    RankError,
)

__all__ = [
    "AuthError",
    "ClosedError",
    "CoterieError",
    "DeadlineError",
    "MismatchError",
    "PeerLostError",
    "RankError",
]
