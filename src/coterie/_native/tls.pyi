"""TLS 1.3 with a pre-shared key of 32 bytes, and a way to hand such a key over."""

STATUS_IDENTITY: bytes
"""What `coterie status` says that it is, to a rank's listener."""

class DeniedError(ConnectionError):
    """The other end doesn't hold this key."""

class Session:
    """One end of a connection: with an `identity` the client's, and with None the server's.

    No method blocks, or closes the socket. They raise OSError once the connection has ended.
    """

    def __init__(self, key: bytes, identity: bytes | None, /) -> None: ...
    def shake_hands(self, socket: int, /) -> bool:
        """Whether both ends have proved the key. Call it again when the socket is readable."""
    def send(self, socket: int, data: bytes, start: int, /) -> int:
        """How much of `data[start:]` has left. The rest must be offered next."""
    def receive(self, socket: int, most: int, /) -> bytes:
        """What has arrived. It leaves on the socket what a later `send` wrote."""

class KeyPair:
    """A new X25519 pair."""

    def public_key(self) -> bytes: ...
    def wrap(self, secret: bytes, public_key: bytes, /) -> bytes:
        """`secret`, so that only the holder of that key can read it."""
    def unwrap(self, wrapped: bytes, public_key: bytes, /) -> bytes:
        """What the holder of that key has wrapped for this pair."""
