"""What a search's own Ray can reach, and what its workers import."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from evomerge import InputError
from evomerge.workers.cluster.ray_start import running_ray

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Of a Ray that was started in a folder with a `colorsys.py`, which is not on the driver's path."""
    import ray  # Before its settings are made, as a calling program may.

    folder = tmp_path_factory.mktemp("working")
    (folder / "colorsys.py").touch()

    def look():
        import colorsys

        return SimpleNamespace(home=os.environ["HOME"], cwd=Path.cwd(), path=sys.path, module=Path(colorsys.__file__))

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("sys.path", [str(folder / "own"), *filter(os.path.isabs, sys.path)])
        earlier = set(psutil.Process().children(recursive=True))
        with running_ray(None):
            seen = SimpleNamespace(folder=folder, path=sys.path, worker=ray.get(ray.remote(look).remote()))
            seen.sockets, seen.services = [], []
            for process in set(psutil.Process().children(recursive=True)) - earlier:
                with suppress(psutil.NoSuchProcess):
                    seen.sockets += process.net_connections()
                    if process.name() in ("gcs_server", "raylet") or "dashboard.py" in " ".join(process.cmdline()):
                        variables = process.environ()
                        seen.services.append((variables, os.listdir(variables["HOME"])))
    return seen


def test_it_listens_and_talks_on_loopback_only(seen):
    listening = {socket.laddr.ip for socket in seen.sockets if socket.status == psutil.CONN_LISTEN}
    peers = {socket.raddr.ip for socket in seen.sockets if socket.raddr}
    assert listening
    assert peers
    assert listening | peers <= LOOPBACK


def test_its_services_want_a_token_and_neither_report_usage_nor_look_for_a_cloud(seen):
    assert len(seen.services) >= 2
    for variables, home in seen.services:
        assert (variables["RAY_AUTH_MODE"], len(variables["RAY_AUTH_TOKEN"])) == ("token", 64)
        assert variables["RAY_USAGE_STATS_ENABLED"] == "0"
        assert "ray_bootstrap_config.yaml" in home


def test_workers_have_the_real_home_and_working_directory(seen):
    assert (seen.worker.home, seen.worker.cwd) == (os.environ["HOME"], seen.folder)


def test_workers_import_from_the_drivers_path_and_not_from_its_working_directory(seen):
    assert seen.worker.module.parent != seen.folder
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))  # Ray moves it to the front.
    ours, theirs = ([entry for entry in path if entry != script_folder] for path in (seen.path, seen.worker.path))
    assert theirs[: len(ours)] == list(map(os.path.abspath, ours))


@pytest.fixture
def never_started(monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "ray._private.utils.set_sigterm_handler",
        "ray._private.worker.listen_error_messages",
        "ray.job_config.JobConfig",
    ],
)
def test_a_ray_that_lacks_what_we_patch_is_refused(name, never_started, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(InputError, match=rf"{name.rpartition('.')[2]}.*--pool local"), running_ray(None):
        pass


def test_a_ray_that_would_listen_beyond_loopback_all_the_same_is_refused(never_started, monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "an outward address")
    with pytest.raises(InputError, match=r"would listen on an outward address.*--pool local"), running_ray(None):
        pass
