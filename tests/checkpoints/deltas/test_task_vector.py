import json
import pickle
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from tiny import DEMO, WHISPER, edit_json, weights

EMBEDDING = "model.decoder.embed_tokens.weight"


def everything(reference, base=None):
    model = ModelLoader(base and str(base))(str(reference))
    return {name: model.read(name) for name in model.tensors.keys() | model.ties.keys()}


def saved(folder, model, base):
    """The task vector of two dictionaries of tensors."""
    save_file(model, folder / "tuned.safetensors")
    save_file(base, folder / "base.safetensors")
    return evomerge.save_task_vector(
        folder / "tuned.safetensors", folder / "vector.safetensors", base=folder / "base.safetensors"
    )


@pytest.fixture(scope="module")
def vectors(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    return {n: evomerge.save_task_vector(family / n, folder / f"{n}.safetensors", base=family / "base") for n in "ab"}


@pytest.mark.parametrize("method", ["linear", "task_arithmetic", "ties"])
def test_merging_task_vectors_gives_the_merge_of_the_models(family, vectors, tmp_path, method):
    def merged(models, out):
        parameters = {"weight": 0.6, "density": 0.3} if method == "ties" else {"weight": 0.6}
        entries = [{"model": str(model), "parameters": parameters} for model in models]
        recipe = {"merge_method": method, "base_model": str(family / "base"), "models": entries}
        return weights(evomerge.merge(recipe, tmp_path / out))

    expected = merged([family / "a", family / "b"], "models")
    torch.testing.assert_close(merged(vectors.values(), "vectors"), expected, rtol=0, atol=3e-7)


@given(
    seed=st.integers(0, 999),
    dtypes=st.tuples(*2 * [st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])]),
    scale=st.sampled_from([0.01, 1.0, 100.0]),
)
def test_the_model_comes_back_within_two_roundings(tmp_path_factory, seed, dtypes, scale):
    start, noise = torch.randn(2, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    base, model = start.to(dtypes[0]), (start + scale * noise).to(dtypes[1])
    vector = ModelLoader()(str(saved(tmp_path_factory.mktemp("pair"), {"w": model}, {"w": base})))
    assert vector.info("w").dtype == model.dtype
    unit = 2.0 ** (-53 if torch.float64 in dtypes else -24)
    model, base = model.double(), base.double()
    assert ((vector.read("w") - model).abs() <= 1.001 * unit * (model.abs() + (model - base).abs())).all()


def test_unchanged_tensors_are_left_out_and_buffers_are_kept_whole(tmp_path):
    base = {"w": torch.ones(3), "frozen": torch.ones(3), "bn.running_var": torch.ones(2), "count": torch.tensor(2**40)}
    changes = {"w": torch.full((3,), 3.0), "bn.running_var": torch.full((2,), 0.5), "count": torch.tensor(2**40 + 1)}
    vector = saved(tmp_path, base | changes, base)
    assert {key: tensor.tolist() for key, tensor in load_file(vector).items()} == {
        "delta.w": [2, 2, 2],
        "value.bn.running_var": [0.5, 0.5],
        "value.count": 2**40 + 1,
    }
    torch.testing.assert_close(everything(vector), base | changes, rtol=0, atol=0)
    load = ModelLoader(str(tmp_path / "base.safetensors"))
    model, origin = load(str(vector)), load(str(tmp_path / "base.safetensors"))
    assert [name for name in base if model.identity(name) == origin.identity(name)] == ["frozen"]


def test_the_base_may_be_moved_and_saved_in_another_format(family, vectors, tmp_path):
    shutil.copytree(family / "base", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    state = {name: tensor.double() for name, tensor in weights(family / "base").items()}
    torch.save({**state, "proj_out.weight": state[EMBEDDING]}, tmp_path / "base" / "pytorch_model.bin")
    found = {name: tensor.float() for name, tensor in everything(vectors["a"], tmp_path / "base").items()}
    torch.testing.assert_close(found, everything(family / "a"))


def test_a_shared_weight_changes_under_both_names_on_a_base_that_stores_it_twice(tmp_path):
    for name, tensor in {"base": torch.ones(4), "tuned": torch.arange(4.0)}.items():
        torch.save({"embed": tensor, "head": tensor}, tmp_path / f"{name}.pt")
    vector = evomerge.save_task_vector(tmp_path / "tuned.pt", tmp_path / "v.safetensors", base=tmp_path / "base.pt")
    assert list(load_file(vector)) == ["delta.embed"]
    save_file({"embed": torch.ones(4), "head": torch.ones(4)}, tmp_path / "twice.safetensors")
    torch.testing.assert_close(everything(vector, tmp_path / "twice.safetensors"), everything(tmp_path / "tuned.pt"))


def test_a_fine_tune_that_untied_its_output_layer_stays_untied(family, vectors, tmp_path):
    shutil.copytree(family / "a", tmp_path / "a")
    untied = weights(family / "a") | {"proj_out.weight": weights(family / "base")[EMBEDDING]}
    save_file(untied, tmp_path / "a" / "model.safetensors")
    edit_json(tmp_path / "a" / "config.json", tie_word_embeddings=False)
    vector = evomerge.save_task_vector(tmp_path / "a", tmp_path / "a.safetensors", base=family / "base")
    assert not ModelLoader()(str(vector)).ties
    assert ModelLoader()(str(vectors["a"])).ties == {"proj_out.weight": EMBEDDING}
    torch.testing.assert_close(everything(vector), untied)


def test_another_base_is_refused_unless_it_is_stated(family, vectors, tmp_path):
    recipe = {"merge_method": "task_arithmetic", "base_model": str(family / "c"), "parameters": {"weight": 1}}
    with pytest.raises(InputError, match=rf"has other weights.* write {family}/c\+{vectors['a']}"):
        evomerge.merge({**recipe, "models": [str(vectors["a"])]}, tmp_path / "out")
    found = weights(
        evomerge.merge({**recipe, "models": [f"{family}/c+{vectors['a']}+{vectors['b']}"]}, tmp_path / "out")
    )
    base, a, b, c = (weights(family / name) for name in ("base", "a", "b", "c"))
    torch.testing.assert_close(found, {name: c[name] + a[name] + b[name] - 2 * base[name] for name in base})


def test_a_base_that_has_changed_or_gone_or_does_not_fit_is_refused(tmp_path):
    vector, base = saved(tmp_path, {"w": torch.ones(3)}, {"w": torch.zeros(3)}), tmp_path / "base.safetensors"
    save_file({"w": torch.zeros(4)}, base)
    with pytest.raises(InputError, match="has other weights"):
        everything(vector)
    with pytest.raises(InputError, match=r"changes w, of shape \(3,\), but in .* it is \(4,\)"):
        everything(f"{base}+{vector}")
    shutil.copyfile(vector, base)
    with pytest.raises(InputError, match="cannot be found"):
        everything(vector)
    base.unlink()
    with pytest.raises(InputError, match=r"cannot be found.*BASE\+"):
        everything(vector)


def test_a_newer_format_is_refused(vectors, tmp_path):
    with safe_open(vectors["a"], "pt") as file:
        header = json.loads(file.metadata()["evomerge.task_vector"])
    metadata = {"evomerge.task_vector": json.dumps(header | {"format": 2})}
    save_file(load_file(vectors["a"]), tmp_path / "new.safetensors", metadata)
    with pytest.raises(InputError, match="newer evomerge"):
        everything(tmp_path / "new.safetensors")


def test_an_adapter_becomes_a_task_vector_of_the_layers_that_it_adapts(tmp_path, cli):
    adapter, out = DEMO / "experts" / "radio", tmp_path / "radio.safetensors"
    assert cli("task-vector", adapter, "--base", WHISPER, out)[:2] == (0, f"{out}\n")
    assert 2 * len(load_file(out)) == len(load_file(adapter / "adapter_model.safetensors"))
    torch.testing.assert_close(everything(out), everything(adapter), rtol=0, atol=1e-7)


def test_it_reaches_a_worker_without_its_weights(family, vectors):
    vector = ModelLoader()(str(vectors["a"]))
    expected = vector.read(EMBEDDING)
    assert len(sent := pickle.dumps(vector)) < 100_000
    assert torch.equal(pickle.loads(sent).read(EMBEDDING), expected)


@pytest.mark.parametrize(
    ("model", "out", "message"),
    [
        ({"w": torch.zeros(3)}, "out.safetensors", "same weights"),
        ({"w": torch.ones(4)}, "out.safetensors", r"\(4,\).*As --base"),
        ({"w": torch.ones(3), "more": torch.ones(3)}, "out.safetensors", "more"),
        ({"w": torch.full((3,), torch.nan)}, "out.safetensors", "NaN"),
        ({"w": torch.ones(3)}, "out.pt", "End its name in .safetensors"),
        ({"w": torch.ones(3)}, "base.safetensors", "base.safetensors"),
    ],
)
def test_wrong_input_writes_nothing(tmp_path, monkeypatch, model, out, message):
    monkeypatch.chdir(tmp_path)
    save_file(model, "tuned.safetensors")
    save_file({"w": torch.zeros(3)}, "base.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        evomerge.save_task_vector("tuned.safetensors", out, base="base.safetensors", overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
