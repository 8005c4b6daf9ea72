"""A toy recogniser that fails to order. `faults.json` says what befalls the n-th distinct candidate."""

import json
import os
import time
from pathlib import Path

from filelock import FileLock

from experiments.cluster.sleeper import Sleeper


class Faulty(Sleeper):
    def load(self, candidate):
        folder = Path(self._log).parent
        seen = folder / "seen"
        with FileLock(folder / "lock"):
            order = seen.read_text().split()
            if new := candidate.fingerprint not in order:
                order.append(candidate.fingerprint)
                seen.write_text(" ".join(order))
        fault = json.loads((folder / "faults.json").read_text()).get(str(order.index(candidate.fingerprint)))
        if fault == "die once" and new:
            os._exit(1)
        if fault == "raise":
            raise ValueError("no use")
        if fault == "hang" or (fault == "hang once" and new):
            time.sleep(600)
        self.cramped = fault == "one at a time"
        super().load(candidate)

    def transcribe(self, prepared, drafts):
        with Path(self._log).with_name("batches").open("a") as batches:
            print(len(prepared), file=batches)
        if self.cramped and len(prepared) > 1:
            raise MemoryError
        return super().transcribe(prepared, drafts)
