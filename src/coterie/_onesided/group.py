"""The part of a Group that needs no call from the other rank."""

from coterie._recovery.group import Recovery


class OneSided(Recovery):
    pass
