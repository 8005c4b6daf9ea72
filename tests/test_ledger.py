import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import save_file

import evomerge
from evomerge import InputError
from evomerge.files import sweep, write_text
from evomerge.ledger import Ledger, write_output
from tiny import edit_json


def texts(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*.txt")}


def everything(folder):
    return [file.read_bytes() for file in folder.rglob("*") if file.is_file()]


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Gives a recipe whose result is a model with this one value."""
    monkeypatch.chdir(tmp_path)

    def recipe(value):
        save_file({"encoder.weight": torch.full((20,), float(value))}, f"{value}.safetensors")
        return {"merge_method": "linear", "parameters": {"weight": 1}, "models": [f"{value}.safetensors"]}

    return recipe


def test_our_files_are_replaced_and_the_users_are_set_aside(tmp_path):
    file = tmp_path / "a.txt"
    write_output(file, "first")
    write_output(file, "second")
    assert texts(tmp_path) == {"a.txt": "second"}
    for edit in ("mine 1", "mine 2"):
        file.write_text(edit)
        write_output(file, "third")
    assert texts(tmp_path) == {"a.txt": "third", "a.earlier-1.txt": "mine 1", "a.earlier-2.txt": "mine 2"}


def test_what_a_link_points_to_is_not_written_over(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "out.txt").symlink_to("mine.txt")
    write_output(tmp_path / "out.txt", "ours")
    assert texts(tmp_path) == {"mine.txt": "mine", "out.earlier-1.txt": "mine", "out.txt": "ours"}


def test_a_rewritten_folder_has_no_stale_file_under_its_old_name(tmp_path):
    ledger, folder = Ledger(tmp_path, tmp_path / "ledger.json"), tmp_path / "out"
    ledger.write_folder(folder, {"kept.txt": "1", "stale.txt": "2", "edited.txt": "3"})
    (folder / "edited.txt").write_text("mine")
    (folder / "added.txt").write_text("mine too")
    ledger.write_folder(folder, {"kept.txt": "4"})
    assert texts(folder) == {"kept.txt": "4", "edited.earlier-1.txt": "mine", "added.txt": "mine too"}
    (folder / "stale.txt").write_text("a name that is free")
    ledger.write_folder(folder, {"kept.txt": "5"})
    assert texts(folder)["stale.txt"] == "a name that is free"


def test_without_its_ledger_a_file_is_the_users_unless_it_is_what_would_be_written(tmp_path):
    ledger = Ledger(tmp_path, tmp_path / "ledger.json")
    ledger.write_folder(tmp_path, {"same.txt": "1", "other.txt": "2"})
    (tmp_path / "ledger.json").unlink()
    ledger.write_folder(tmp_path, {"same.txt": "1", "other.txt": "3"})
    assert texts(tmp_path) == {"same.txt": "1", "other.txt": "3", "other.earlier-1.txt": "2"}


def test_clearing_up_spares_a_hidden_folder_that_looks_like_scratch(tmp_path):
    write_text(tmp_path / ".my.archives" / "old-notes.txt", "mine")
    write_text(tmp_path / ".out.a1b2c3d4" / "new" / "half.txt", "ours")
    sweep(tmp_path, "*")
    assert texts(tmp_path) == {".my.archives/old-notes.txt": "mine"}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "evomerge.json"])
def test_a_model_with_any_edited_file_is_not_replaced(family, tmp_path, name):
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / "a")]}
    out = evomerge.merge(recipe, tmp_path / "out")
    if name.endswith(".json"):
        edit_json(out / name, note="mine")
    else:
        shutil.copyfile(family / "b" / name, out / name)
    before = everything(out)
    with pytest.raises(InputError, match="edited or that evomerge did not write"):
        evomerge.merge(recipe, out, overwrite=True)
    assert everything(out) == before


def test_a_model_that_evomerge_did_not_write_is_never_lost(copy_of, tmp_path):
    (tmp_path / "theirs").mkdir()
    for file in ("theirs/model.safetensors", "theirs.safetensors"):
        (tmp_path / file).write_text("trained for a week")
    with pytest.raises(InputError, match=r"such as model\.safetensors"):
        evomerge.merge(copy_of(1), "theirs", overwrite=True)
    for value in (1, 2):
        evomerge.merge(copy_of(value), "theirs.safetensors", overwrite=True)
    assert everything(tmp_path).count(b"trained for a week") == 2
    assert [file.name for file in tmp_path.glob("*earlier*")] == ["theirs.earlier-1.safetensors"]


def test_a_split_is_set_aside_only_if_a_part_was_edited(copy_of, tmp_path):
    for value in (1, 2):
        [model] = copy_of(value)["models"]
        parts = evomerge.espnet_split(model, "split", overwrite=True)
    assert not list(tmp_path.glob("*earlier*"))
    parts["encoder"].write_text("mine")
    evomerge.espnet_split(model, "split", overwrite=True)
    assert (tmp_path / "split.earlier-1" / "encoder.safetensors").read_text() == "mine"


def test_a_models_files_and_every_folder_that_names_them_are_synced(copy_of, tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)) or fsync(descriptor))
    out = evomerge.merge(copy_of(1), tmp_path / "new" / "out")
    assert {path.stat().st_ino for path in (tmp_path, out.parent, out, *out.iterdir())} <= {s.st_ino for s in synced}
    assert stat.S_ISDIR(synced[-1].st_mode) and synced[-1].st_ino == out.parent.stat().st_ino
