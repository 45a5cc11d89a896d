"""C++ makes calls through the core's C interface, with no part for Python."""

import ctypes
import subprocess

import pytest
from manual import ROOT

from coterie import _native


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    library = tmp_path_factory.mktemp("adapter") / "adapter.so"
    source = ROOT / "tests/native/through_interface.cpp"
    flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", f"-I{ROOT / 'native'}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True, timeout=100)
    return str(library)


def drive(library, group, differs=False):
    def pointer(capsule, name):
        get = ctypes.pythonapi.PyCapsule_GetPointer
        get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        return ctypes.c_void_p(get(capsule, name))

    library.drive.restype = ctypes.c_char_p
    communicator = _native.communicator_of(group)
    api = pointer(_native.INTERFACE, b"coterie.interface")
    return library.drive(api, pointer(communicator, b"coterie.communicator"), differs).decode()


def test_a_thread_without_the_gil_makes_every_sort_of_call(layout, adapter):
    def job(world):
        failures = []
        for group in world, world.subgroup(range(world.size)):
            failures.append(drive(ctypes.CDLL(adapter), group))
            # Now that the plans are written, it needs no GIL at all: PyDLL keeps it meanwhile.
            failures.append(drive(ctypes.PyDLL(adapter), group))
        return failures, world.stats()["calls"]["all_gather"]["calls"]

    assert layout.run(job, 3) == [([""] * 4, 2)] * 3


def test_ranks_that_differ_are_named(layout, adapter):
    assert layout.run(lambda world: drive(ctypes.CDLL(adapter), world, True), 2) == [""] * 2
