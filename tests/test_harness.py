"""The conditions that the other tests count on."""

import fcntl
import socket
import struct

import netns
import pytest
from harness import MIXED, TCP


@pytest.mark.parametrize("layout", [TCP, MIXED], ids=["tcp", "mixed"])
def test_tcp_runs_at_ethernets_mtu(layout):
    if netns.loopback() is None:
        pytest.skip("network namespaces can't be made here")

    def mtu(_):
        with socket.socket() as control:
            reply = fcntl.ioctl(control, 0x8921, struct.pack("16s24x", b"lo"))  # SIOCGIFMTU
        return struct.unpack_from("i", reply, 16)[0]

    assert layout.run(mtu, 2) == [1500, 1500]
