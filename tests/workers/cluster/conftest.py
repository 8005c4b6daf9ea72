import pytest


@pytest.fixture(scope="module", autouse=True)
def default_pool(home):
    """Here a search that names no pool runs as a user's does, on Ray."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EVOMERGE_POOL")
        yield
