"""In a guest: raises a counter on the shared file system, under a lock that goes through dlm_controld's group."""

import fcntl
import os
import time

from report import report

while True:
    with open("/mnt/counter", "r+") as counter:
        fcntl.lockf(counter, fcntl.LOCK_EX)
        count = int(counter.read() or 0) + 1
        counter.seek(0)
        counter.write(str(count))
        counter.flush()
        os.fsync(counter.fileno())
    report("count", count)
    time.sleep(0.4)
