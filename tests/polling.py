import time


def until(look, expected):
    """Wait for `look()` to give `expected`, and fail with what it gave last."""
    deadline = time.monotonic() + 40
    while (seen := look()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert seen == expected, f"{seen} is not {expected}"
