"""Runs on a lab host that the config lists but that has no daemon, and sends node 1 bad packets at a steady rate."""

import random
import socket
import sys
import time

PORT = 5405
BURST = 100
SENDER, ADDRESSEE = slice(4, 8), slice(32, 36)  # in the packet header


def main(own: str, target: str, rate: int, seconds: int) -> None:
    dice = random.Random(1)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.bind((own, PORT))
        udp.settimeout(10)
        # The members keep calling this host. Their packets, readdressed and damaged, get as far as the seal.
        # Which member calls is not known, so each is made to claim node 2 as its sender.
        real = bytearray(udp.recv(2048))
        real[SENDER], real[ADDRESSEE] = (2).to_bytes(4, "little"), (1).to_bytes(4, "little")
        places = [dice.randrange(len(real)) for _ in range(500)]
        packets = [bytes([*real[:at], real[at] ^ dice.randrange(1, 256), *real[at + 1 :]]) for at in places]
        packets += [dice.randbytes(dice.randrange(1400)) for _ in range(500)]
        dice.shuffle(packets)
        udp.connect((target, PORT))
        udp.settimeout(None)
        began = time.monotonic()
        for sent in range(0, rate * seconds, BURST):
            if (early := began + sent / rate - time.monotonic()) > 0:
                time.sleep(early)
            for packet in packets[sent % len(packets) :][:BURST]:
                udp.send(packet)
        print(round(rate * seconds / (time.monotonic() - began)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
