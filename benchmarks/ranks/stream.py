"""One plain TCP stream each way between two ranks: the least that an all-reduce must send."""

import os
import socket
import threading
import time

import numpy as np


def _connect(address: tuple[str, int]) -> socket.socket:
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.02)


class Stream:
    """Serves the same requests as `Timer`."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if self.rank == 0:
            with socket.create_server(address) as listener:
                self.sender, self.receiver = listener.accept()[0], listener.accept()[0]
        else:
            self.receiver, self.sender = _connect(address), _connect(address)
        self.sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def prepare(self, collective: str, nbytes: int) -> None:
        self.sent = np.random.default_rng(self.rank).bytes(nbytes)
        self.expected = np.random.default_rng(1 - self.rank).bytes(nbytes)
        self.received = np.empty(nbytes, np.uint8)

    def time(self, calls: int) -> float:
        self.received[:] = 0
        self.sender.sendall(b"!")
        self.receiver.recv(1)
        start = time.perf_counter()
        for _ in range(calls):
            sending = threading.Thread(target=self.sender.sendall, args=[self.sent])
            sending.start()
            self.receiver.recv_into(self.received.data, flags=socket.MSG_WAITALL)
            sending.join()
        return (time.perf_counter() - start) / calls

    def count_wrong(self) -> int:
        return int(np.count_nonzero(self.received != np.frombuffer(self.expected, np.uint8)))
