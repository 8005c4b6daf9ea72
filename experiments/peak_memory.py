"""Run a command, and report its wall time and the peak memory of it and all the processes that it starts.

    python experiments/peak_memory.py evomerge search study.yaml --minutes 40

Proportional set size (PSS) counts a page that several processes share once. The sum of resident set sizes (RSS) counts
it in each, and is an upper bound. Linux only.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

INTERVAL = 2.0


def measure(root: psutil.Process) -> tuple[int, int]:
    pss = rss = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            pss, rss = pss + memory.pss, rss + memory.rss
    return pss, rss


def main() -> int:
    started, samples = time.monotonic(), [(0, 0)]
    command = psutil.Popen(sys.argv[1:])
    while command.poll() is None:
        samples.append(measure(command))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            command.wait(INTERVAL)
    pss, rss = (max(column) / 1e9 for column in zip(*samples, strict=True))
    print(f"{time.monotonic() - started:.0f} s; peak {pss:.2f} GB PSS, {rss:.2f} GB summed RSS", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
