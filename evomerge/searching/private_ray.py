"""Starting Ray so that it talks to nothing but this machine.

A plain `ray.init()` listens on the machine's outward address, and asks cloud metadata addresses which provider it is
on, even with usage statistics off, unless the home folder has a `ray_bootstrap_config.yaml`.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the working directory, models and all.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # One for the process: Ray keeps the first that it reads.
}
_WORKER_SETTINGS = {"THP_MEM_ALLOC_ENABLE": "1"}
"""PyTorch then asks for huge pages. With small ones, a quarter of decoding's time goes to page faults."""

_OBJECT_STORE_BYTES = 256 * 2**20
_LONGEST_TEMP_PATH = 24
"""Ray puts Unix sockets some 80 characters below the temporary folder, and their paths may have only 107."""


@contextmanager
def private_ray() -> Iterator[ModuleType]:
    """Ray, running. It must not be imported elsewhere in the package, since it reads these settings on import."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    scratch = tempfile.TemporaryDirectory(prefix="evomerge", dir=parent, ignore_cleanup_errors=True)
    with _environment(_SETTINGS), scratch as home:
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():  # By the calling program, which then decides where it runs.
            yield ray
            return
        # The calling program may have imported Ray before us.
        ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        try:
            with _environment({"HOME": home}):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": {"HOME": real_home, **_WORKER_SETTINGS}},
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=home,
                )
            yield ray
        finally:
            ray.shutdown()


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
