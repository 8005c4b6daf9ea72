import resource
import shutil

import pytest

import evomerge
from evomerge import InputError, RunError
from tiny import same_files


def copy_recipe(model):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(model)]}


def test_a_model_is_replaced_only_on_request_and_leaves_no_stale_index(family, tmp_path):
    out = evomerge.merge(copy_recipe(family / "a"), tmp_path / "out")
    (out / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(InputError, match="--overwrite"):
        evomerge.merge(copy_recipe(family / "b"), out)
    evomerge.merge(copy_recipe(family / "b"), out, overwrite=True)
    assert same_files(out, evomerge.merge(copy_recipe(family / "b"), tmp_path / "fresh"))


def test_inputs_and_other_files_are_never_replaced(family, tmp_path):
    a = shutil.copytree(family / "a", tmp_path / "a")
    with pytest.raises(InputError, match="one of the models being merged"):
        evomerge.merge(copy_recipe(a), a, overwrite=True)
    (a / "notes.txt").touch()
    with pytest.raises(InputError, match=r"notes\.txt"):
        evomerge.merge(copy_recipe(family / "b"), a, overwrite=True)


def test_a_write_that_fails_midway_leaves_the_old_model_and_nothing_else(family, tmp_path):
    out = evomerge.merge(copy_recipe(family / "a"), tmp_path / "models" / "out")
    before = shutil.copytree(out, tmp_path / "before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(RunError, match="could not be written"):
            evomerge.merge(copy_recipe(family / "b"), out, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same_files(out, before)
    assert list(out.parent.iterdir()) == [out]
