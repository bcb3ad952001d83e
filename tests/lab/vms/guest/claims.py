"""In a guest: reports whether the daemon claims quorum, and in which term."""

import json
import socket
import time

from report import report

daemon = socket.socket(socket.AF_UNIX)
daemon.connect("/run/quorumd/quorumd.sock")
answers = daemon.makefile()
while True:
    daemon.sendall(b'{"op":"status"}\n')
    status = json.loads(answers.readline())
    report("claim", status["quorate"], status["term"])
    time.sleep(0.05)
