"""A rank that is in one C call, with the GIL, for exactly as long as another needs."""

import ctypes
import os


def hold_gil(board):
    os.mkfifo(board.directory / "gil")
    pipe = os.open(board.directory / "gil", os.O_RDWR)
    read = ctypes.PyDLL(None).read
    board.post("holding")
    read(pipe, ctypes.create_string_buffer(1), 1)
    os.close(pipe)


def release_gil(board):
    (board.directory / "gil").write_bytes(b"!")
