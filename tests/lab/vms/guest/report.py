"""In a guest: tells the test something, over the bridge."""

import socket

_out = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)


def report(*words: object) -> None:
    _out.sendto(" ".join(map(str, words)).encode(), ("10.78.0.254", 9000))
