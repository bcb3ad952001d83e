"""In a guest: stands for work that only one host may do at a time."""

import os
import time

from report import report

while True:
    report("work", os.environ.get("QUORUMD_TERM", ""))
    time.sleep(0.1)
