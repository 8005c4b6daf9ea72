"""Real Ray nodes on this machine, which talk to nothing else and can be kept from seeing the driver's files."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from evomerge.workers.cluster.reaper import clear_up, marks

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
_ANY_PORT = ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")


@cache
def can_mount() -> bool:
    command = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


class Cluster:
    """Its head has no processors, so every worker is on another node than the driver."""

    def __init__(self, hidden: Sequence[Path] = (), variables: Mapping[str, str] | None = None) -> None:
        """To the nodes but the head, the `hidden` folders are empty."""
        self._hidden, self._folder = hidden, Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "RAY_OVERRIDE_RESOURCES"},
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            **(variables or {}),
        }
        """For the driver too."""

        self.nodes: dict[Path, subprocess.Popen[bytes]] = {}
        """By their home folders. The head comes first."""

    def __enter__(self) -> Self:
        head = ["-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", "--head", "--num-cpus=0"]
        head += [f"--port={self._port}", "--include-dashboard=false", f"--object-store-memory={2**27}"]
        try:
            self._start([*head, f"--temp-dir={self._folder}", *(f"--{name}=0" for name in _ANY_PORT)], ())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for home in reversed(list(self.nodes)):
            self.kill(home)
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, cores: int = 1, gigabytes: float = 8) -> Path:
        program = str(Path(__file__).with_name("node.py"))
        return self._start([program, self.address, str(cores), str(gigabytes)], self._hidden)

    def kill(self, home: Path) -> None:
        """With its disk."""
        clear_up(str(home))
        self.nodes.pop(home).wait()

    def processes(self) -> list[psutil.Process]:
        return [child for node in self.nodes.values() for child in psutil.Process(node.pid).children(recursive=True)]

    def _start(self, arguments: list[str], hidden: Sequence[Path]) -> Path:
        home = Path(tempfile.mkdtemp(dir=self._folder))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        command = [sys.executable, "-u", *arguments]
        for folder in hidden:
            command = [*OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder), *command]
        own = {"HOME": str(home), "EVOMERGE_HOME": str(home), **marks(str(home))}
        with (log := home / "log").open("w") as file:
            self.nodes[home] = subprocess.Popen(command, env=self.environment | own, stdout=file, stderr=file)
        while "Ray runtime started" not in log.read_text():
            if self.nodes[home].poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.1)
        return home
