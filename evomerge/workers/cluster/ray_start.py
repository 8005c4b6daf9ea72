"""Starting a Ray that talks to nothing but this machine, or joining the user's cluster.

A plain `ray.init()` listens on the machine's outward address, and asks cloud metadata addresses which provider it is
on, even with usage statistics off, unless the home folder has a `ray_bootstrap_config.yaml`. Ray must not be imported
elsewhere in the package, since it reads its settings on import.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from evomerge.errors import InputError, RunError
from evomerge.workers.cluster import reaper

_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # One for the process: Ray keeps the first that it reads.
}
_WORKER_SETTINGS = {
    # PyTorch then asks for huge pages. With small ones, a quarter of decoding's time goes to page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN and PyTorch each keep 1,024 compiled products, a third of a gigabyte, for shapes that seldom come again.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}

# Ray has no setting for these, or reads it only on import, which the calling program may have done before us.
_PATCHES = {
    "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # Under `uv run`, it would copy the working directory.
    "utils.set_sigterm_handler": lambda _: None,
    "worker.listen_error_messages": lambda *_: None,  # It prints them whatever `log_to_driver` says.
}
_PRIVATE_PATCHES = {
    "ray_constants.ENABLE_RAY_CLUSTER": False,
    # Three processes of 60 MB each, for autoscaling, logs and the dashboard. Even without one, the last is started.
    **{f"node.Node.start_{part}": lambda *_, **__: None for part in ("monitor", "log_monitor", "api_server")},
}
_UNFIT = "Ray {} cannot be started safely ({}). Install a Ray that evomerge's requirements allow, or use --pool local."

_OBJECT_STORE_BYTES = 256 * 2**20
_LONGEST_TEMP_PATH = 24
"""Ray puts Unix sockets some 80 characters below the temporary folder, and their paths may have only 107."""

_KNOCK_SECONDS = 5
_VITAL_PROCESSES = ("gcs_server", "raylet")
"""A raylet also ends when one of its agents does."""


def cluster_address(given: str | None) -> str | None:
    """That one, or else RAY_ADDRESS. None for a Ray of the search's own.

    Ray would try for many minutes to reach a wrong one.
    """
    address = (given or os.environ.get("RAY_ADDRESS") or "local").strip()
    if address in ("local", "auto"):
        return None if address == "local" else address
    named = f"{'--ray-address' if given else 'RAY_ADDRESS'} is '{address}'"
    remedy = "Give `auto` or the head's HOST:PORT, as `ray start` prints it, and run this on one of the nodes."
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _KNOCK_SECONDS).close()
    except ValueError:
        raise InputError(f"{named}. {remedy}") from None
    except OSError as error:
        raise InputError(f"{named}, where nothing answers ({error.strerror or error}). {remedy}") from None
    return address


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def has_broken_down(ray: Any) -> bool:
    """Whether a Ray that this process started has lost a part that it cannot do without.

    This asks the operating system. A question to Ray itself would wait a minute, and then end this process.
    """
    return any(kind in _VITAL_PROCESSES for kind, _ in ray._private.worker._global_node.dead_processes())


@contextmanager
def running_ray(address: str | None) -> Iterator[Any]:
    """If the calling program has started Ray, that one, which is left running."""
    if is_running():
        yield sys.modules["ray"]
        return
    with _environment(_SETTINGS if address else _SETTINGS | _PRIVATE_SETTINGS), ExitStack() as patches:
        import ray

        try:
            for name, value in (_PATCHES if address else _PATCHES | _PRIVATE_PATCHES).items():
                patches.enter_context(patch(f"ray._private.{name}", value))
            # Workers put these in front one by one. But for a client's job, the working directory would come first.
            paths = list(map(os.path.abspath, reversed(sys.path)))
            job = ray.job_config.JobConfig(_py_driver_sys_path=paths, _client_job=True)
        except (ImportError, AttributeError, TypeError) as error:
            raise InputError(_UNFIT.format(ray.__version__, error)) from None
        with _cluster(ray, job, address) if address else _private(ray, job):
            yield ray


@contextmanager
def _cluster(ray: Any, job: Any, address: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            _init(ray, address=address, job_config=job, runtime_env={"env_vars": _WORKER_SETTINGS})
        except Exception as error:
            raise RunError(
                f"the Ray cluster at {address} could not be joined ({type(error).__name__}: {error}). "
                "Run this on one of its nodes, with the same Ray, Python and authentication token."
            ) from None
        yield


@contextmanager
def _private(ray: Any, job: Any) -> Iterator[None]:
    if (host := ray.util.get_node_ip_address()) not in ("127.0.0.1", "::1"):
        raise InputError(_UNFIT.format(ray.__version__, f"it would listen on {host}"))
    options = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES, "job_config": job}
    variables = {"HOME": str(Path.home()), **_WORKER_SETTINGS}
    with _watched_folder() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with _environment({"HOME": home, **reaper.marks(home)}), _sigterm_held_back():
                _init(ray, address="local", runtime_env={"env_vars": variables}, _temp_dir=home, **options)
            yield
        finally:
            # They would not hear the SIGTERM that Ray sends them first, and then waits on.
            with patch("subprocess.Popen.terminate", subprocess.Popen.kill):
                ray.shutdown()


def _init(ray: Any, **options: Any) -> None:
    """Ray's compiled part takes over SIGTERM, and its warnings give advice that is not for our users."""
    handler = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings(action="ignore"):
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _sigterm_held_back() -> Iterator[None]:
    """Processes that start meanwhile never get it. A scheduler sends it to all, and without its Ray a driver dies."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _watched_folder() -> Iterator[str]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    home = tempfile.mkdtemp(prefix="evomerge", dir=parent)
    watcher = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, home],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield home
    finally:
        watcher.communicate(b"\n")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
