"""A pytest plug-in for the guest, which puts RDMA wherever the other tests would use TCP.

The layout "verbs" takes the place of "tcp". In "mixed", the hosts find the device by themselves.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pathlib
import resource
import subprocess

import harness
import netns
import numpy.random  # noqa: F401
import processes

# Imported once, for all ranks.
import coterie._bootstrap.rdma
import coterie._rma.window
import coterie._world  # noqa: F401

os.environ["COTERIE_TRUST_NETWORK"] = "1"
harness.TCP = VERBS = harness.Layout("verbs")
harness.LAYOUTS = {"verbs": VERBS, "mixed": harness.MIXED}
# The device belongs to an interface of the guest's first network namespace.
netns.loopback = lambda: None
# The slowest, for which "mixed" would add little.
_ONE_LAYOUT = ("test_batches.py", "test_window_faults.py")
# A fork server would take the guest 20 s to start. So pytest itself must not use RDMA.
harness._context = processes._context = multiprocessing.get_context("fork")


def pytest_collection_modifyitems(items):
    """Of the other folders' tests, keeps those that use RDMA."""

    def is_wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "guest":
            return True
        if item.path.name in _ONE_LAYOUT:
            return parameters.get("layout") == "verbs"
        return "layout" in parameters or parameters.get("run") in ("tcp-3", "mixed-6")

    items[:] = filter(is_wanted, items)


def transports(world):
    return [peer["transport"] for peer in world.stats()["peers"].values()]


def count(name):
    """One of the device's own counters."""
    return int(pathlib.Path(f"/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}").read_text())


def queue_pairs():
    """How many all processes have."""
    listing = subprocess.run(["rdma", "resource", "show", "qp"], capture_output=True, check=True)
    return listing.stdout.count(b" type RC ")


def pinned():
    """This process's registered memory, in bytes."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmPin:")[2].split()[0]) << 10


def limit_locked_memory(size):
    """Root is exempt, so this thread, and those that it starts, give up their capabilities.

    It must come before the device is opened, which the kernel ties to them.
    """
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


@contextlib.contextmanager
def out_of_locked_memory():
    """Meanwhile nothing more can be registered. It follows `limit_locked_memory`."""
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (pinned(), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
