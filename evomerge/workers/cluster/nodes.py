"""The actors of a search, kept going on whatever nodes Ray has at the moment."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from evomerge.errors import Halted, InputError
from evomerge.workers.cluster.file_transfer import Cargo, FileTransfer, Guest
from evomerge.workers.cluster.ray_start import has_broken_down
from evomerge.workers.resources import Room
from evomerge.workers.worker import Task, Transcribe, Worker, WorkerConfig

_LOOK_SECONDS = 1
_START_ATTEMPTS = 4
_WAIT_SECONDS = 900
"""With no worker, and no file on its way to one."""

_HOME_LOST = (
    "Ray has stopped on this machine, perhaps since memory ran out and the system ended one of its processes. "
    "No trial is lost: the same command goes on."
)


@dataclass(eq=False)
class _Node:
    id: str
    name: str
    room: Room
    seats: list["Seat"] = field(default_factory=list)
    courier: FileTransfer | None = None
    """None on the driver's own node."""

    stocked: bool = False
    failures: int = 0
    """To start a worker or to take files, in a row."""


@dataclass(eq=False)
class Seat:
    node: _Node
    actor: Any = None
    starting: Any = None
    """Ray's promise that the actor is ready, until it is kept."""

    warm: bool = False
    """An actor's first batch also pays for making the model, and so says little about the pace."""

    @property
    def is_ready(self) -> bool:
        return bool(self.actor and not self.starting and self.node.stocked)


class Fleet:
    def __init__(self, ray: Any, equipment: WorkerConfig, wanted: int | None, is_private: bool) -> None:
        """`wanted` is a number of workers for all the nodes together. To a private Ray no node will be added."""
        self._is_private = is_private
        self._ray, self._equipment, self._wanted = ray, equipment, wanted
        self._home = ray.get_runtime_context().get_node_id()
        self._nodes: dict[str, _Node] = {}
        self._refused: dict[str, str] = {}
        """Why nodes are left out, by id."""

        self._cargo: Cargo | None = None
        self._looked, self._last_hope = 0.0, time.monotonic()
        self._look(first=True)

    @property
    def seats(self) -> list[Seat]:
        return [seat for node in self._nodes.values() for seat in node.seats]

    @property
    def lanes(self) -> int:
        return sum(node.room.share(len(node.seats)).lanes for node in self._nodes.values() if node.seats)

    def tend(self) -> None:
        """Follow the nodes as they come and go, send them what they lack, and start their actors. It does not wait."""
        self.check_home()
        if not self._is_private and time.monotonic() - self._looked > _LOOK_SECONDS:
            self._look()
        for node in [node for node in self._nodes.values() if node.seats]:
            self._stock(node)
            for seat in list(node.seats) if node.stocked else ():
                self._start(seat)
        if any(seat.is_ready or not seat.node.stocked for seat in self.seats):
            self._last_hope = time.monotonic()
        elif time.monotonic() - self._last_hope > _WAIT_SECONDS:
            raise Halted(
                f"Ray has had no room for a worker for {_WAIT_SECONDS // 60} minutes. "
                "Add a node, or free its processors; the same command then goes on."
            )

    def check_home(self) -> None:
        if self._is_private and has_broken_down(self._ray):
            raise Halted(_HOME_LOST)

    def can_take(self, seat: Seat, task: Task) -> bool:
        """Not while its node lacks a file that only the task names."""
        if self._cargo and isinstance(task, Transcribe) and (refit := task.recipe.refit) and refit.corrections:
            self._cargo.add(Path(refit.corrections))
            self._stock(seat.node)
        return seat.is_ready

    def send(self, seat: Seat, task: Task) -> Any:
        arguments = self._cargo.arguments(task) if self._cargo and seat.node.courier else [task]
        return seat.actor.perform.remote(*arguments)

    def collect(self, seat: Seat, task: Task) -> None:
        """The file that a task has written."""
        if (courier := seat.node.courier) and not isinstance(task, Transcribe):
            try:
                courier.collect(task.path)
            except self._ray.exceptions.RayError:
                self._vacate(seat.node)  # It gets a new depot.
                raise

    def replace(self, seat: Seat) -> None:
        if seat.actor:
            self._ray.kill(seat.actor)
        seat.actor, seat.starting, seat.warm = None, None, False

    def close(self) -> None:
        """A private Ray takes its actors with it, and may be past answering."""
        for node in () if self._is_private else self._nodes.values():
            self._vacate(node)

    def _alive(self) -> dict[str, dict[str, Any]]:
        """Ray's entries, by id. The driver reaches the other nodes only through its own."""
        self.check_home()
        alive = {entry["NodeID"]: entry for entry in self._ray.nodes() if entry["Alive"]}
        if self._home not in alive:
            raise Halted(_HOME_LOST)
        return alive

    def _look(self, first: bool = False) -> None:
        self._looked = time.monotonic()
        alive = self._alive()
        for id in self._nodes.keys() - alive.keys():
            self._vacate(node := self._nodes.pop(id))
            _say(f"The node {node.name} has left.")
        for id in sorted(alive.keys() - self._nodes.keys() - self._refused.keys()):
            self._admit(id, alive[id], first)
        self._assign()
        if self._is_private and not self._nodes and self._refused:
            raise InputError(f"no worker can be started: {next(iter(self._refused.values()))}.")
        if first and self._is_private and self._wanted and 0 < len(self.seats) < self._wanted:
            room, workers = self.seats[0].node.room, len(self.seats)
            if room.most < self._wanted:
                _say(f"Memory holds {workers} workers of {room.least_memory / 1e9:.1f} GB, and not {self._wanted}.")
            else:
                _say(f"{workers} workers are started, since {self._wanted} would leave some of {room.gpus} GPUs idle.")

    def _admit(self, id: str, entry: dict[str, Any], quietly: bool) -> None:
        resources, name = entry["Resources"], f"{entry['NodeManagerHostname']} ({id[:8]})"
        if not (cores := int(resources.get("CPU", 0))):
            return  # A head that is kept free of work.
        gpus = int(resources.get("GPU", 0)) if self._equipment.device == "cuda" else 0
        gpu_memory = torch.cuda.get_device_properties(0).total_memory if gpus else 0
        room = Room(cores, resources.get("memory", 0), self._equipment.model_bytes, gpus, gpu_memory)
        if self._equipment.device == "cuda" and not gpus:
            self._refused[id] = f"Ray finds no GPU on {name}. Give it one, or set `device: cpu`"
        elif not room.most:
            self._refused[id] = (
                f"one needs about {room.least_memory / 1e9:.1f} GB of memory, and {name} has "
                f"{room.memory / 1e9:.1f} GB free. Free some, or use a larger machine"
            )
        else:
            self._nodes[id] = _Node(id, name, room)
            if not quietly:
                _say(f"The node {name} has joined.")
        if id in self._refused and not self._is_private:
            _say(f"A node gets no worker: {self._refused[id]}.")

    def _assign(self) -> None:
        """Seats go where the cores are least taken. A node that has started its workers keeps their number."""
        fresh = [node for node in self._nodes.values() if not node.seats]
        while not self._wanted or len(self.seats) < self._wanted:
            free = [node for node in fresh if len(node.seats) < self._most_on(node.room)]
            if not free:
                break
            node = min(free, key=lambda node: (len(node.seats) / node.room.cores, node.id != self._home))
            node.seats.append(Seat(node))
        for node in fresh:
            del node.seats[node.room.spread(len(node.seats)) :]

    def _most_on(self, room: Room) -> int:
        if not self._wanted:
            return room.usual
        return room.most if self._is_private else min(room.most, room.cores)  # The rest are for nodes yet to come.

    def _stock(self, node: _Node) -> None:
        if node.id == self._home:
            node.stocked = True
            return
        self._cargo = self._cargo or Cargo(self._ray, self._equipment)
        node.courier = node.courier or FileTransfer(self._ray, self._placement(node), self._cargo)
        try:
            node.stocked = node.courier.delivers(self._cargo.files())
        except self._ray.exceptions.RayError as error:
            self._vacate(node)
            self._fail(node, error)

    def _start(self, seat: Seat) -> None:
        ray, node = self._ray, seat.node
        if seat not in node.seats:
            return
        if not seat.actor:
            share, claim = node.room.share(len(node.seats)), node.room.claim(len(node.seats))
            options = {"scheduling_strategy": self._placement(node), **claim}
            if node.courier and self._cargo:
                seat.actor = (
                    ray.remote(Guest).options(**options).remote(self._cargo.equipment, node.courier.root, share)
                )
            else:
                seat.actor = ray.remote(Worker).options(**options).remote(self._equipment, share)
            seat.starting = seat.actor.__ray_ready__.remote()
        elif seat.starting and ray.wait([seat.starting], timeout=0)[0]:
            try:
                ray.get(seat.starting)
                seat.starting, node.failures = None, 0
            except ray.exceptions.RayError as error:
                self.replace(seat)
                self._fail(node, error)

    def _fail(self, node: _Node, error: Exception) -> None:
        node.failures += node.id in self._alive()
        if node.failures < _START_ATTEMPTS + len(node.seats):
            return
        self._vacate(node)
        del self._nodes[node.id]
        cause = str(getattr(error, "cause", None) or error).strip().rpartition("\n")[2].rstrip(".")
        self._refused[node.id] = reason = f"no worker could be started on {node.name}: {cause}"
        if not self._nodes:
            raise Halted(f"{reason}. Once that is mended, the same command goes on.")
        _say(f"The search goes on without a node, since {reason}.")

    def _vacate(self, node: _Node) -> None:
        for seat in node.seats:
            self.replace(seat)
        if node.courier:
            node.courier.close()
        node.seats, node.courier, node.stocked = [], None, False

    def _placement(self, node: _Node) -> Any:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)


def _say(news: str) -> None:
    logging.getLogger("evomerge").warning(news)
