"""The actors of a search, kept going on whatever nodes Ray has at the moment."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evomerge.errors import Halted, InputError
from evomerge.workers.cluster.actor import RayWorker, pack
from evomerge.workers.cluster.file_transfer import FileTransfer, SharedFiles
from evomerge.workers.cluster.ray_start import has_broken_down
from evomerge.workers.resources import Machine
from evomerge.workers.tasks import Task
from evomerge.workers.worker import WorkerConfig

_UPDATE_SECONDS = 1
_START_ATTEMPTS = 4
_WAIT_SECONDS = 900
"""With no worker, and no file on its way to one."""

_HOME_LOST = (
    "Ray has stopped on this machine, perhaps since memory ran out and the system ended one of its processes. "
    "No trial is lost: the same command goes on."
)


@dataclass(eq=False)
class _Node:
    """A machine of the cluster."""

    id: str
    name: str
    machine: Machine
    slots: list["WorkerSlot"] = field(default_factory=list)
    transfer: FileTransfer | None = None
    """None on the driver's own node."""

    has_files: bool = False
    failures: int = 0
    """To start a worker or to take files, in a row."""


@dataclass(eq=False)
class WorkerSlot:
    """A place for one worker on a node. Its actor may be replaced."""

    node: _Node
    actor: Any = None
    starting: Any = None
    """Ray's promise that the actor is ready, until it is kept."""

    is_warm: bool = False
    model: str | None = None
    """That of its last task."""

    @property
    def is_ready(self) -> bool:
        return bool(self.actor and not self.starting and self.node.has_files)


class Cluster:
    """The nodes that have workers, and their actors. One machine is a cluster of one."""

    def __init__(self, ray: Any, config: WorkerConfig, wanted: int | None, is_private: bool) -> None:
        """`wanted` is a number of workers for all the nodes together. To a private Ray no node will be added."""
        self._is_private = is_private
        self._ray = ray
        self._config = config
        self._wanted = wanted
        self._home = ray.get_runtime_context().get_node_id()
        self._nodes: dict[str, _Node] = {}
        self._refused: dict[str, str] = {}
        """Why nodes are left out, by id."""

        self._shared: SharedFiles | None = None
        self._last_progress = time.monotonic()
        self._update_nodes(first=True)

    @property
    def slots(self) -> list[WorkerSlot]:
        return [slot for node in self._nodes.values() for slot in node.slots]

    @property
    def lanes(self) -> int:
        return sum(node.machine.share(len(node.slots)).lanes for node in self._nodes.values() if node.slots)

    def tend(self, resting: Collection[WorkerSlot] = ()) -> None:
        """Follow the nodes as they come and go, send them what they lack, and start their actors. It does not wait.

        The `resting` slots are left without an actor.
        """
        self.check_home()
        if not self._is_private and time.monotonic() - self._updated > _UPDATE_SECONDS:
            self._update_nodes()
        for node in [node for node in self._nodes.values() if node.slots]:
            self._send_files(node)
            for slot in list(node.slots) if node.has_files else ():
                (self.replace if slot in resting else self._start)(slot)
        if any(slot.is_ready or not slot.node.has_files for slot in self.slots):
            self._last_progress = time.monotonic()
        elif time.monotonic() - self._last_progress > _WAIT_SECONDS:
            raise Halted(
                f"Ray has had no room for a worker for {_WAIT_SECONDS // 60} minutes. "
                "Add a node, or free its processors; the same command then goes on."
            )

    def check_home(self) -> None:
        if self._is_private and has_broken_down(self._ray):
            raise Halted(_HOME_LOST)

    def can_take(self, slot: WorkerSlot, task: Task) -> bool:
        """Not while its node lacks a file that only the task names."""
        if self._shared and task.reads:
            self._shared.add(task.reads)
            self._send_files(slot.node)
        return slot.is_ready

    def send(self, slot: WorkerSlot, task: Task) -> Any:
        arguments = self._shared.arguments(task) if self._shared and slot.node.transfer else [task]
        return slot.actor.perform.remote(*arguments)

    def collect(self, slot: WorkerSlot, task: Task) -> None:
        """The file that a task has written."""
        if slot.node.transfer and task.writes:
            try:
                slot.node.transfer.collect(task.writes)
            except self._ray.exceptions.RayError:
                self._stop_actors(slot.node)  # It gets a new file cache.
                raise

    def replace(self, slot: WorkerSlot) -> None:
        if slot.actor and not (self._is_private and has_broken_down(self._ray)):
            self._ray.kill(slot.actor)
        slot.actor = slot.starting = slot.model = None
        slot.is_warm = False

    def close(self) -> None:
        """A private Ray takes its actors with it, and may be past answering."""
        for node in () if self._is_private else self._nodes.values():
            self._stop_actors(node)

    def _alive(self) -> dict[str, dict[str, Any]]:
        """Ray's entries, by id. The driver reaches the other nodes only through its own."""
        self.check_home()
        alive = {entry["NodeID"]: entry for entry in self._ray.nodes() if entry["Alive"]}
        if self._home not in alive:
            raise Halted(_HOME_LOST)
        return alive

    def _update_nodes(self, first: bool = False) -> None:
        self._updated = time.monotonic()
        alive = self._alive()
        for id in self._nodes.keys() - alive.keys():
            self._stop_actors(node := self._nodes.pop(id))
            _warn(f"The node {node.name} has left.")
        for id in sorted(alive.keys() - self._nodes.keys() - self._refused.keys()):
            self._admit(id, alive[id], first)
        self._assign()
        if self._is_private and not self._nodes and self._refused:
            raise InputError(f"no worker can be started: {next(iter(self._refused.values()))}.")
        if first and self._is_private and self._wanted and 0 < len(self.slots) < self._wanted:
            machine, workers = self.slots[0].node.machine, len(self.slots)
            if machine.most < self._wanted:
                _warn(f"Memory holds {workers} workers, and not {self._wanted}.")
            else:
                _warn(
                    f"{workers} workers are started, since {self._wanted} would leave some of {machine.gpus} GPUs idle."
                )

    def _admit(self, id: str, entry: dict[str, Any], quietly: bool) -> None:
        resources, name = entry["Resources"], f"{entry['NodeManagerHostname']} ({id[:8]})"
        if not (cores := int(resources.get("CPU", 0))):
            return  # A head that is kept free of work.
        machine = self._config.machine(cores, resources.get("memory", 0), int(resources.get("GPU", 0)))
        if self._config.device == "cuda" and not machine.gpus:
            self._refused[id] = f"Ray finds no GPU on {name}. Give it one, or set `device: cpu`"
        elif shortage := machine.shortage:
            self._refused[id] = f"on {name}, {shortage}"
        else:
            self._nodes[id] = _Node(id, name, machine)
            if not quietly:
                _warn(f"The node {name} has joined.")
        if id in self._refused and not self._is_private:
            _warn(f"A node gets no worker: {self._refused[id]}.")

    def _assign(self) -> None:
        """Slots go where the cores are least taken. A node that has started its workers keeps their number."""
        fresh = [node for node in self._nodes.values() if not node.slots]
        while not self._wanted or len(self.slots) < self._wanted:
            free = [node for node in fresh if len(node.slots) < self._most_on(node.machine)]
            if not free:
                break
            node = min(free, key=lambda node: (len(node.slots) / node.machine.cores, node.id != self._home))
            node.slots.append(WorkerSlot(node))
        for node in fresh:
            del node.slots[node.machine.spread(len(node.slots)) :]

    def _most_on(self, machine: Machine) -> int:
        if not self._wanted:
            return machine.usual
        return (
            machine.most if self._is_private else min(machine.most, machine.cores)
        )  # The rest are for nodes yet to come.

    def _send_files(self, node: _Node) -> None:
        if node.id == self._home:
            node.has_files = True
            return
        self._shared = self._shared or SharedFiles(self._ray, self._config)
        node.transfer = node.transfer or FileTransfer(self._ray, self._placement(node), self._shared)
        try:
            node.has_files = node.transfer.delivers(self._shared.files())
        except self._ray.exceptions.RayError as error:
            self._stop_actors(node)
            self._fail(node, error)

    def _start(self, slot: WorkerSlot) -> None:
        ray, node = self._ray, slot.node
        if slot not in node.slots:
            return
        if not slot.actor:
            options = {"scheduling_strategy": self._placement(node), **node.machine.claim(len(node.slots))}
            if node.transfer and self._shared:
                config, root = self._shared.config, node.transfer.root
            else:
                config, root = pack(ray, self._config)[0], Path("/")
            slot.actor = (
                ray.remote(RayWorker).options(**options).remote(config, root, node.machine.share(len(node.slots)))
            )
            slot.starting = slot.actor.__ray_ready__.remote()
        elif slot.starting and ray.wait([slot.starting], timeout=0)[0]:
            try:
                ray.get(slot.starting)
                slot.starting, node.failures = None, 0
            except ray.exceptions.RayError as error:
                self.replace(slot)
                self._fail(node, error)

    def _fail(self, node: _Node, error: Exception) -> None:
        node.failures += node.id in self._alive()
        if node.failures < _START_ATTEMPTS + len(node.slots):
            return
        self._stop_actors(node)
        del self._nodes[node.id]
        cause = str(getattr(error, "cause", None) or error).strip().rpartition("\n")[2].rstrip(".")
        self._refused[node.id] = reason = f"no worker could be started on {node.name}: {cause}"
        if not self._nodes:
            raise Halted(f"{reason}. Once that is mended, the same command goes on.")
        _warn(f"The search goes on without a node, since {reason}.")

    def _stop_actors(self, node: _Node) -> None:
        for slot in node.slots:
            self.replace(slot)
        if node.transfer:
            node.transfer.close()
        node.slots, node.transfer, node.has_files = [], None, False

    def _placement(self, node: _Node) -> Any:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)


def _warn(news: str) -> None:
    logging.getLogger("evomerge").warning(news)
