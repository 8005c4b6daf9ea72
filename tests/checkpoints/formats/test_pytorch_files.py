import argparse
import collections
import datetime
import enum
import functools
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge import InputError
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import write_checkpoint

both_forms = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def state():
    torch.manual_seed(0)
    grid, noted = torch.randn(6, 8), torch.randn(2)
    noted.origin = Path("exp")
    return collections.OrderedDict(
        {
            "z.weight": grid,
            "tied.weight": grid,
            "a.transposed": grid.T,
            "a.part": grid[2:, 1::2],
            "a.parameter": torch.nn.Parameter(torch.randn(3).half()),
            "a.noted": noted,
            "a.bfloat": torch.randn(5).bfloat16(),
            "a.eight": torch.randn(4).to(torch.float8_e4m3fn),
            "a.mask": torch.tensor([True, False, True]),
            "a.count": torch.tensor(7),
            "a.empty": torch.empty(0, 3),
        }
    )


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].double(), tensor.double())


def save(content, path, zipped=True, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def dense(zipped):
    """PyTorch itself cannot load the newer dtypes from its old form."""
    return {name: tensor for name, tensor in state().items() if zipped or name != "a.eight"}


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def trainer_objects():
    optimizer = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(2))])
    weight.sum().backward()
    optimizer.step()
    return {
        "reporter": {"stats": {1: {"loss": np.float64(0.5), "time": datetime.timedelta(seconds=3)}}, "epoch": 1},
        "optimizers": [optimizer.state_dict()],
        "hyper_parameters": argparse.Namespace(lr=0.1, folder=Path("exp"), mode=enum.FlagBoundary.KEEP),
        "callbacks": {"best": torch.tensor(0.3)},
        "rest": [np.arange(3), np.random.RandomState(0), {1, 2}, collections.deque([1]), functools.partial(max, 1)],
        "counts": collections.defaultdict(list, a=[b"\xff"]),
        "loss": torch.nn.CTCLoss(),
    }


@both_forms
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_weights_come_out_of_a_trainers_checkpoint_and_none_of_its_code_runs(tmp_path, zipped, protocol, key):
    content = {**trainer_objects(), key: dense(zipped), "hook": MakesFolder(tmp_path / "ran")}
    path = save(content, tmp_path / "checkpoint.pth", zipped, pickle_protocol=protocol)
    assert_same(WeightFile(path).tensors, dense(zipped))
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"net": weights, "loss": torch.tensor(0.1), "model": {"name": "conformer"}},
        lambda weights: {"model": {"state_dict": weights, "step": 3}},
        lambda weights: {**weights, "epoch": 3},
    ],
)
def test_a_state_dict_is_found_wherever_there_is_only_one(tmp_path, wrap):
    assert_same(WeightFile(save(wrap(state()), tmp_path / "a.ckpt")).tensors, state())


@both_forms
def test_weights_are_mapped_not_read(tmp_path, zipped):
    path = save({"w": torch.full((4,), 1.5)}, tmp_path / "a.pt", zipped)
    tensors = WeightFile(path).tensors
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(np.full(4, 1.5, "f").tobytes()))
        file.write(np.full(4, 2.5, "f").tobytes())
    assert tensors["w"].tolist() == [2.5] * 4


def test_a_file_that_was_zipped_again_with_compression_reads_the_same(tmp_path):
    with (
        zipfile.ZipFile(save(state(), tmp_path / "a.pt")) as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(WeightFile(tmp_path / "b.pt").tensors, state())


@both_forms
def test_a_written_state_dict_keeps_order_dtypes_and_sharing(tmp_path, zipped):
    stored = ModelLoader()(str(save({"model": dense(zipped)}, tmp_path / "a.pth", zipped)))
    assert all(stored.read(name).data_ptr() % info.dtype.itemsize == 0 for name, info in stored.tensors.items())
    write_checkpoint(stored, tmp_path / "out.pth")
    written = torch.load(tmp_path / "out.pth", weights_only=True)
    assert_same(written, dense(zipped))
    assert written["tied.weight"].data_ptr() == written["z.weight"].data_ptr()
    assert written["a.part"].untyped_storage().nbytes() == written["a.part"].nbytes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "no state dict"),
        ({"model": torch.nn.Linear(2, 2), "loss": torch.tensor(0.1)}, "pickled model"),
        ([torch.ones(2)], "no state dict"),
        ({"generator": {"w": torch.ones(2)}, "critic": {"w": torch.ones(2)}}, r"several .*generator, critic"),
        ({"a.w": torch.ones(2), "a.v": torch.eye(2).to_sparse()}, r"a\.v is not a plain tensor"),
        ({"a.w": torch.ones(2), "a.v": np.ones(2)}, r"a\.v is not a plain tensor"),
        ({"a.w": torch.ones(2, dtype=torch.complex64).conj()}, r"a\.w is not a plain tensor"),
    ],
)
def test_what_is_not_one_dense_state_dict_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        _ = WeightFile(save(content, tmp_path / "a.pt")).tensors


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"lmgg" + bytes(60), "whisper.cpp"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "not safetensors, PyTorch, GGUF or NeMo"),
        (pickle.dumps({"w": [1.0]}), "torch.save did not make"),
    ],
)
def test_lookalikes_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(InputError, match=message):
        _ = WeightFile(tmp_path / "model.bin").tensors


@both_forms
@given(share=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_short_anywhere_is_refused(tmp_path_factory, zipped, share):
    path = save({"a.w": torch.ones(300), "a.v": torch.ones(300)}, tmp_path_factory.mktemp("cut") / "a.pt", zipped)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(InputError, match="not a readable weight file"):
        _ = WeightFile(path).tensors
