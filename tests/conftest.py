import pytest
from hypothesis import settings

from tiny import save_fine_tune, save_study, save_whisper

pytest.register_assert_rewrite("general_searches")
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The long files go first, so that the test processes end together."""
    items.sort(key=lambda item: item.path.parent.name not in ("cluster", "searching"))


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """Each file of tests starts with an empty cache, and none touches the user's. A test that needs Ray asks for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVOMERGE_HOME", str(folder := tmp_path_factory.mktemp("home")))
        patch.setenv("EVOMERGE_POOL", "local")
        patch.delenv("RAY_ADDRESS", raising=False)
        yield folder


@pytest.fixture(scope="module", autouse=True)
def plots(request):
    """Drawing takes a third of a small search, so only the tests of reports, stored work and the docs do it."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("reporting", "store", "docs", "gpu"):  # The last may lack Optuna.
            for name in ("progress", "changes", "trade_off"):
                patch.setattr(f"evomerge.reporting.plots.{name}", lambda *_: None)
        yield


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A folder with a small Whisper, `base`, and its fine-tunes `a`, `b` and `c`. Tests must not change it."""
    folder = tmp_path_factory.mktemp("family")
    save_whisper(folder / "base")
    for seed, name in enumerate("abc", 1):
        save_fine_tune(folder / "base", folder / name, seed)
    return folder


@pytest.fixture(scope="session")
def study(family, tmp_path_factory):
    """A study file on `family`, whose two domains are spoken as `a` and `b` hear them."""
    return save_study(family, tmp_path_factory.mktemp("study"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""
    from evomerge.cli.commands import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["evomerge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
