"""What each rank of a local `spawn` runs."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import threading

from coterie._bootstrap import launcher_socket
from coterie._launch.modules import fall_back_on
from coterie._launch.task import LoadedTask, dump_error
from coterie._runtime.ending import close_groups

loading = False
"""Whether this process is a rank that is still importing what its function needs."""


def main(task_fd: int) -> None:
    """Run the task in the file `task_fd`, and write its result to the next descriptor."""
    result_fd = task_fd + 1
    os.set_inheritable(result_fd, False)
    link = launcher_socket.current()
    assert link is not None
    call = world = None
    try:
        # This loads the rest of Coterie, which must not count as waiting either.
        from coterie._world import init

        call = _load(task_fd)
        link.wait_for_all()
        world = init(**call.options)
        result = call.fn(world, *call.args)
        if launcher_socket.current() is None:  # The function forked, and this is the child.
            return
        with open(result_fd, "wb") as file:
            call.dump_result(result, file)
    except BaseException as error:
        if launcher_socket.current() is None:
            raise
        if error.__traceback__ is not None:
            error.__traceback__ = error.__traceback__.tb_next  # The user's frames, not this one.
        # The report goes first: closing the world makes the peers fail too.
        link.send(launcher_socket.ErrorReport.of(error, dump_error(error, call)))
        if world is not None:
            world.__exit__(type(error), error, error.__traceback__)
        sys.exit(1)
    link.send(launcher_socket.Done())
    # The exit closes the groups, after its handlers. But it first waits for the other threads,
    # and those may be waiting in a group.
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        close_groups(None)


def _load(fd: int) -> LoadedTask:
    global loading
    # All ranks share this file's position, so it is mapped and not read.
    with open(fd, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        sys.argv[:], files = pickle.load(data)
        fall_back_on(files)
        loading = True
        try:
            return LoadedTask(data)
        finally:
            loading = False
