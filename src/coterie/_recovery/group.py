"""The part of a Group that changes who is in it."""

from coterie._membership import Membership


class Recovery(Membership):
    pass
