import json
import resource
import shutil
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError, RunError
from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination, write_checkpoint
from tiny import same_files, weights

every_kind = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out", {}),
        ("out", {"max_shard_gib": 1e-6}),
        ("out", {"format": "pytorch"}),
        ("out.safetensors", {}),
        ("out.pt", {}),
    ],
)


class Computed(Checkpoint):
    """Makes each tensor anew when it is read, as a merge does, and notes how many earlier ones are still held."""

    label, folder, files = "computed", None, ()
    config = ties = tensors = None

    def __init__(self, values, ties=None, broken=None):
        self.config, self.ties, self.values, self.broken = {}, ties or {}, values, broken
        self.tensors = {name: TensorInfo(tuple(value.shape), value.dtype) for name, value in values.items()}
        self.reads, self.held, self._made = [], [], []

    def read(self, name):
        if name == self.broken:
            raise InputError(f"{name} is broken")
        self.reads.append(name)
        self.held.append(sum(made() is not None for made in self._made))
        tensor = self.values[name].clone()
        self._made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def identity(self, name):
        return name


def layers(value, size=1000):
    return {f"layers.{index}.weight": torch.full((size,), value + index) for index in range(4)}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def copy_recipe(model):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(model)]}


def test_a_model_is_replaced_only_on_request_and_leaves_no_stale_index(family, tmp_path):
    out = evomerge.merge(copy_recipe(family / "a"), tmp_path / "out", max_shard_gib=1e-3)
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


@pytest.mark.parametrize("name", ["model.gguf", "model.pt", "model_fr.safetensors"])
def test_other_weights_beside_a_model_are_not_taken_for_its_own(family, tmp_path, name):
    out = evomerge.merge(copy_recipe(family / "a"), tmp_path / "out")
    (out / name).touch()
    with pytest.raises(InputError, match=f"such as {name}"):
        evomerge.merge(copy_recipe(family / "b"), out, overwrite=True)


@pytest.mark.parametrize(("name", "intruder"), [("out", "out/notes.txt"), ("out.pt", "out.pt")])
def test_what_appears_during_a_merge_is_not_replaced(tmp_path, name, intruder):
    def record():
        (tmp_path / intruder).parent.mkdir(exist_ok=True)
        (tmp_path / intruder).write_text("mine")

    with pytest.raises(InputError, match="has changed during the merge"):
        write_checkpoint(Computed(layers(1.0)), tmp_path / name, record)
    assert (tmp_path / intruder).read_text() == "mine"


def test_a_single_file_replaces_no_input_under_any_of_its_names(family, tmp_path):
    a = shutil.copytree(family / "a", tmp_path / "a") / "model.safetensors"
    (tmp_path / "soft.safetensors").symlink_to(a)
    (tmp_path / "hard.pt").hardlink_to(a)
    for out in (a, tmp_path / "soft.safetensors", tmp_path / "hard.pt"):
        with pytest.raises(InputError, match="one of the models being merged"):
            check_destination(out, [a], overwrite=True)
        with pytest.raises(InputError, match="one of the models being merged"):
            write_checkpoint(ModelLoader()(str(a)), out)
    with pytest.raises(InputError, match="--overwrite"):
        check_destination(a, [], overwrite=False)
    with pytest.raises(InputError, match="would hide"):
        check_destination(a, [a.rename(a.with_name("model-00001-of-00001.safetensors"))], overwrite=True)


@every_kind
@pytest.mark.parametrize("failure", ["disk", "tensor", "record"])
def test_a_write_that_fails_leaves_the_old_output_and_nothing_else(tmp_path, name, options, failure):
    out = Destination(tmp_path / name, **options)
    write_checkpoint(Computed(layers(1.0)), out, lambda: {"age": "old"})
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)

    def record():
        raise InputError("the record is broken")

    new = Computed(layers(2.0), broken="layers.3.weight" if failure == "tensor" else None)
    error, message = (RunError, "could not be written") if failure == "disk" else (InputError, "is broken")
    largest = max(len(content or b"") for content in before.values())
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 1 if failure == "disk" else limits[0], limits[1]))
    try:
        with pytest.raises(error, match=message):
            write_checkpoint(new, out, record)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@every_kind
def test_tensors_are_read_once_and_held_one_at_a_time_and_give_the_same_bytes(tmp_path, name, options):
    values = layers(1.0) | {"head.weight": layers(1.0)["layers.3.weight"]}
    for folder in ("first", "second"):
        model = Computed(values, {"head.weight": "layers.3.weight"})
        out = Destination(tmp_path / folder / name, **options)
        write_checkpoint(model, out, partial(dict, reads=model.reads))
    assert sorted(json.loads(out.record_path.read_text())["reads"]) == list(layers(1.0))
    assert model.held == [0] * 4
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    written = ModelLoader()(str(out.path))
    assert written.tensors.keys() == values.keys()
    assert all(torch.equal(written.read(name), value) for name, value in values.items())


def test_a_replaced_file_keeps_no_record_of_the_old_one(tmp_path):
    write_checkpoint(Computed(layers(1.0)), tmp_path / "out.pt", lambda: {"age": "old"})
    write_checkpoint(Computed(layers(2.0)), tmp_path / "out.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["out.pt"]


DTYPES = [torch.bool, torch.int8, torch.int64, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float64]


@given(
    st.dictionaries(
        st.text('ab.é"', min_size=1, max_size=4),
        st.tuples(st.lists(st.integers(0, 4), max_size=3), st.sampled_from(DTYPES)),
        min_size=1,
    ),
    st.integers(1, 200),
)
def test_the_safetensors_library_reads_any_shards_and_none_is_over_size(tmp_path_factory, kinds, limit):
    torch.manual_seed(0)
    values = {name: (3 * torch.randn(shape)).to(dtype) for name, (shape, dtype) in kinds.items()}
    out = Destination(tmp_path_factory.mktemp("shards"), max_shard_gib=limit / 2**30)
    write_checkpoint(Computed(values), out, metadata={"method": "linear"})
    paths = sorted(out.path.glob("*.safetensors"))
    shards = [load_file(path) for path in paths]
    assert [name for shard in shards for name in sorted(shard)] == sorted(values)
    for path, shard in zip(paths, shards, strict=True):
        assert safe_open(path, "pt").metadata() == {"format": "pt", "method": "linear"}
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= limit
        for name, tensor in shard.items():
            assert tensor.dtype == values[name].dtype and torch.equal(tensor.double(), values[name].double())


@pytest.mark.parametrize(("options", "files"), [({"max_shard_gib": 1e-3}, 3), ({"format": "pytorch"}, 0)])
def test_stock_transformers_loads_shards_and_a_pytorch_folder(family, tmp_path, options, files):
    write_checkpoint(ModelLoader()(str(family / "a")), Destination(tmp_path, **options))
    names = [path.name for path in sorted(tmp_path.glob("*.safetensors"))]
    assert names == [f"model-0000{number + 1}-of-00003.safetensors" for number in range(files)]
    model, report = WhisperForConditionalGeneration.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in weights(family / "a").items())


def test_a_folder_written_as_a_state_dict_loads_strictly(family, tmp_path):
    write_checkpoint(ModelLoader()(str(family / "a")), tmp_path / "a.pt")
    model = WhisperForConditionalGeneration.from_pretrained(family / "base")
    model.load_state_dict(torch.load(tmp_path / "a.pt", weights_only=True), strict=True)
    assert torch.equal(model.proj_out.weight, weights(family / "a")["model.decoder.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", {"format": "safetensor"}, "Did you mean 'safetensors'"),
        ("out.pt", {"format": "gguf"}, r"End it in \.gguf"),
        ("out", {"max_shard_gib": 0}, "above 0"),
        ("out", {"max_shard_gib": float("nan")}, "above 0"),
        ("out.gguf", {}, "only from a reference that is a GGUF file"),
        ("out.pt", {"format": "openai"}, "needs a reference that is a Whisper"),
    ],
)
def test_an_impossible_destination_is_refused_before_a_tensor_is_read(tmp_path, name, options, message):
    model = Computed(layers(1.0))
    with pytest.raises(InputError, match=message):
        write_checkpoint(model, Destination(tmp_path / name, **options))
    assert not model.reads and not contents(tmp_path)
