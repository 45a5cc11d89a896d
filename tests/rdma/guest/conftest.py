"""These tests delete devices and take links down, so they run only in the guest of machine.py."""

import os
import subprocess
import sys

import pytest
from harness import reserved_port
from meetings import Meeting

collect_ignore_glob = [] if "on_verbs" in sys.modules else ["test_*"]


@pytest.fixture
def job():
    with reserved_port() as port, Meeting("127.0.0.1", port) as meeting:
        yield meeting


@pytest.fixture
def change():
    """Runs a command, and its opposite once the test is over."""
    assert os.environ.get("_COTERIE_GUEST"), "this test is only for `make test-rdma`"
    undoing = []

    def run(command, undo):
        subprocess.run(command, shell=True, check=True)
        undoing.append(undo)

    yield run
    for undo in reversed(undoing):
        subprocess.run(undo, shell=True, check=True)
