import hashlib
import os

import pytest

from evomerge import files


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").write_bytes(b"a" * 2**24)
    return tmp_path / "large"


def times_hashed(monkeypatch, path, calls):
    hashed, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: hashed.append(1) or real(*arguments))
    assert {files.hash_file(path) for _ in range(calls)} == {hashlib.sha256(path.read_bytes()).hexdigest()}
    return len(hashed)


def test_a_digest_is_remembered_until_the_file_changes_even_behind_an_old_date(large, monkeypatch):
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", -1)
    assert times_hashed(monkeypatch, large, 3) == 1
    before = large.stat()
    with large.open("r+b") as file:
        file.write(b"b")
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert times_hashed(monkeypatch, large, 3) == 1


def test_the_digest_of_a_file_just_written_is_not_remembered(large, monkeypatch):
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", 3600)
    assert times_hashed(monkeypatch, large, 2) == 2


def test_a_cache_that_cannot_be_used_is_only_a_miss(large, monkeypatch):
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", -1)
    monkeypatch.setenv("EVOMERGE_HOME", str(large))
    assert times_hashed(monkeypatch, large, 2) == 2
