"""The pool in the caller's own process, for debuggers, tests and machines without Ray."""

from copy import deepcopy
from dataclasses import replace

import torch

from evomerge.errors import InputError
from evomerge.tensors.device import free_bytes
from evomerge.workers.pool import Pool
from evomerge.workers.retries import diagnose
from evomerge.workers.worker import Worker, WorkerConfig


class LocalPool(Pool):
    """One worker with all of PyTorch's threads, which runs each task in the calling thread. Nothing can time it out."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__()
        self._config = config
        self._worker: Worker | None = None

    def wait(self) -> None:
        was_warm = self.has_started
        self._worker = self._worker or self._start()
        job = next(job for job in self._queue if job.is_due)
        try:
            self._succeed(job, self._begin(job).timed(self._worker), was_warm)
        except Exception as error:
            self._fail(job, *diagnose(error))

    def close(self) -> None:
        self._worker = None

    def _start(self) -> Worker:
        config = self._config
        machine = config.machine(torch.get_num_threads(), free_bytes("cpu"), gpus=1)
        if shortage := machine.shortage:
            raise InputError(f"the search does not fit: {shortage}.")
        allocation = machine.share(1)
        self.has_started = True
        self.size = 1
        self.lanes = allocation.lanes
        # An evaluator may count on getting a copy of its own, as in any other pool.
        return Worker(replace(config, evaluator=deepcopy(config.evaluator)), allocation)
