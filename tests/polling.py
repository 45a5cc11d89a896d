"""Waiting for something that gives no notice."""

import time

LONG = 40
"""Seconds for what takes a process's start, a cluster's, or a network's timeouts."""


def eventually(condition, seconds=10):
    """The first true value of `condition()`."""
    value = _poll(condition, bool, seconds, 0.005)
    assert value, f"{condition} did not come true in {seconds} s"
    return value


def until(look, expected):
    """Wait for a costly `look()` to give `expected`, and fail with what it gave last."""
    seen = _poll(look, lambda seen: seen == expected, LONG, 0.1)
    assert seen == expected, f"{seen} is not {expected}"


def _poll(look, suits, seconds, pause):
    deadline = time.monotonic() + seconds
    while not suits(seen := look()) and time.monotonic() < deadline:
        time.sleep(pause)
    return seen
