import os

import pytest

from evomerge import InputError
from evomerge.store.cache import Cache, Label


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path))
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "26e-9")


def test_what_has_gone_unused_longest_makes_room(tmp_path):
    cache = Cache()
    for second, key in enumerate("ab"):
        cache.keep(key, key * 10, Label("texts"))
        os.utime(cache.find(key), (second, second))
    (tmp_path / "cache" / "notes.txt").write_text("not the cache's to delete")
    assert cache.find("a").read_text() == "a" * 10
    cache.keep("c", "c" * 10, Label("texts"))
    cache.keep("d", "d" * 11, Label("texts"))
    assert [key for key in "abcd" if cache.find(key)] == ["a", "c"]
    assert (tmp_path / "cache" / "notes.txt").exists()


def test_a_cache_that_cannot_be_written_is_a_miss(tmp_path):
    (tmp_path / "cache").touch()
    Cache().keep("a", "text", Label("texts"))
    assert Cache().find("a") is None


def test_a_limit_of_zero_turns_it_off_and_a_wrong_one_is_named(monkeypatch):
    Cache().keep("a", "text", Label("texts"))
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    assert Cache().find("a") is None
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "lots")
    with pytest.raises(InputError, match="EVOMERGE_CACHE_GB is 'lots'"):
        Cache()
