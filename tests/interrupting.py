"""Ctrl-C at a chosen moment of a call."""

import itertools
import os
import sys

import coterie

SOURCE = os.path.dirname(coterie.__file__)


def interrupted(call, moment):
    """Whether `call` got as far as `moment`, of those at which Python looks for signals."""
    moments = itertools.count()

    def look(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(SOURCE)
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(look)
    try:
        return False, call()
    except KeyboardInterrupt:
        return True, None
    finally:
        sys.setprofile(None)
