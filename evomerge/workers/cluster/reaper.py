"""A program that outlives a search by a moment, to end what is left of its Ray and remove Ray's folder.

After `kill -9` no code of the search runs, and Ray's agents and busy workers would stay on. It starts when its standard
input gives a line or is closed, and imports nothing of evomerge.
"""

import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil

_MARK = "EVOMERGE_RAY_HOME"
_PASSES = 200


def marks(home: str) -> dict[str, str]:
    """The variables by which Ray's processes are known. Without the second, their titles would overwrite the first."""
    return {_MARK: home, "SPT_NOENV": "1"}


def clear_up(home: str) -> None:
    for _ in range(_PASSES):  # A process may have started another since it was listed.
        marked = [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get(_MARK) == home]
        if not marked:
            break
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.readline()
    clear_up(sys.argv[1])
