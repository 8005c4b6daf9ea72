"""An evaluator plug-in that fails to order. `faults.json` says what befalls the n-th distinct candidate."""

import json
import os
import time
from pathlib import Path

from filelock import FileLock

from evomerge_evaluators.whisper import WhisperEvaluator


class Faulty(WhisperEvaluator):
    def __init__(self, reference, options, device):
        super().__init__(reference, options, device)
        self.orders = Path(os.environ["FAULTS"])

    def proxies(self, examples):
        return []

    def load(self, candidate):
        seen = self.orders / "seen"
        with FileLock(self.orders / "lock"):
            order = seen.read_text().split()
            if new := candidate.fingerprint not in order:
                order.append(candidate.fingerprint)
                seen.write_text(" ".join(order))
        fault = json.loads((self.orders / "faults.json").read_text()).get(str(order.index(candidate.fingerprint)))
        if fault == "die once" and new:
            os._exit(1)
        if fault == "raise":
            raise ValueError("no use")
        if fault == "hang" or (fault == "hang once" and new):
            time.sleep(600)
        self.cramped = fault == "one at a time"
        super().load(candidate)

    def transcribe(self, prepared, drafts):
        with (self.orders / "batches").open("a") as batches:
            print(len(prepared), file=batches)
        if self.cramped and len(prepared) > 1:
            raise MemoryError
        return super().transcribe(prepared, drafts)
