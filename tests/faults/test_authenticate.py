"""The tag with which ranks prove the job's key to each other is SipHash-2-4-128."""

import struct

import pytest

from coterie import _native

# From the reference implementation's vectors_sip128, whose key and messages are 00 01 02 ...
VECTORS = {
    0: "a3817f04ba25a8e66df67214c7550293",
    8: "3b62a9ba6258f5610f83e264f31497b4",
    16: "6ee2a4ca67b054bbfd3315bf85230577",
}


def words(length):
    return struct.unpack(f"<{length // 8}Q", bytes(range(length)))


@pytest.mark.parametrize("length", VECTORS)
def test_the_published_vectors(length):
    tag = _native.authenticate(words(16), words(length))
    assert struct.pack("<2Q", *tag).hex() == VECTORS[length]
