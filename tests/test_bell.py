"""The wait with which Coterie's background threads pause."""

import signal
import threading
import time

from faulting import hold_gil
from harness import SHM

from coterie._system.waiting import Bell


def test_a_wait_ends_though_a_signal_holds_it_up_past_its_timeout():
    """A SimpleQueue's would then go on for ever, and calls that nobody waits for with it."""

    def rank(_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        thread = threading.Thread(target=Bell().wait, args=[0.2], daemon=True)
        thread.start()
        time.sleep(0.05)
        if thread.is_alive():
            signal.pthread_kill(thread.ident, signal.SIGUSR1)
        hold_gil(0.3)
        thread.join(10)
        return thread.is_alive()

    assert SHM.run(rank, 1) == [False]


def test_rings_before_a_wait_count_as_one():
    bell = Bell()
    assert not bell.wait(0)
    bell.ring(), bell.ring()
    assert bell.wait(10) and not bell.wait(0)
