import hashlib
import json
import shutil
from importlib.metadata import version

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import evomerge
from evomerge.building import smoke_test as audition
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import Transcript
from evomerge.merging.merged import MergedCheckpoint
from evomerge.merging.validation import compare
from evomerge.strategies.interpolation import Linear
from tiny import DEMO, WHISPER, edit_json, record, save_clips, save_fine_tune, stock_transcripts, weights


def soup(*models, **parameters):
    return {"merge_method": "linear", "parameters": {"weight": 1, **parameters}, "models": list(map(str, models))}


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def light(family, tmp_path_factory):
    """Two fine-tunes that stay within 3% of the base, as real ones do."""
    folder = tmp_path_factory.mktemp("light")
    return [save_fine_tune(family / "base", folder / name, seed, 0.01) for seed, name in enumerate("xy")]


def test_the_record_has_the_recipe_the_parents_hashes_the_versions_and_the_report(family, tmp_path):
    recipe = {**soup(family / "a", family / "b"), "merge_method": "ties", "base_model": str(family / "base")}
    stored = record(evomerge.merge(recipe, tmp_path / "out"))
    assert stored["format"] == 1
    assert stored["parents"] == [
        {
            "name": name,
            "fingerprint": ModelLoader()(str(family / name)).fingerprint,
            "files": {
                "model.safetensors": hashlib.sha256((family / name / "model.safetensors").read_bytes()).hexdigest()
            },
        }
        for name in ("base", "a", "b")
    ]
    assert stored["versions"]["torch"] == version("torch")
    report = stored["validation"]
    assert (report["passed"], report["failures"], report["transcription"]) == (True, [], None)
    assert report["shapes"]["tensors"] == len(weights(tmp_path / "out")) > report["distributions"]["tensors"] > 20

    again = evomerge.merge(evomerge.Recipe.parse(stored["recipe"]).located([family]), tmp_path / "again")
    assert {f.name: f.read_bytes() for f in again.iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tensor: tensor[None], "linear gave the shape"),
        (lambda tensor: tensor * torch.nan, "the merged model"),
        (lambda tensor: tensor / 0, "the merged model"),
    ],
)
def test_a_method_that_gives_a_wrong_shape_or_no_number_writes_nothing(fault, message, light, tmp_path, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda _, parents, *__: fault(parents.stored[0]))
    with pytest.raises((evomerge.InputError, evomerge.RunError), match=message):
        evomerge.merge(soup(*light), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_plug_in_merges_into_shards_or_one_file_with_the_record_beside_it(light, tmp_path, cli, request):
    (tmp_path / "mine.py").write_text(
        "from evomerge.strategies import interpolation\n"
        "class Mine(interpolation.Linear):\n    name, aliases = 'mine', ()\n"
    )
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({**soup(*light), "merge_method": "mine"}))
    request.addfinalizer(lambda: evomerge.unload_method("mine"))
    assert cli("merge", recipe, tmp_path / "out", "--max-shard-gib", 0.001, "--plugin", tmp_path / "mine.py")[0] == 0
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    assert cli("merge", recipe, tmp_path / "one.pt", "--format", "pytorch")[0] == 0
    assert "model.encoder.conv1.weight" in torch.load(tmp_path / "one.pt")
    beside = json.loads((tmp_path / "one.pt.evomerge.json").read_text())
    assert {key for key, value in record(tmp_path / "out").items() if beside[key] != value} == {"written", "seal"}


def test_odd_weights_are_refused_unless_forced(light, tmp_path, cli, caplog):
    evomerge.Recipe.parse(soup(*light, normalize=False)).save(recipe := tmp_path / "sum.yaml")
    status, _, err = cli("merge", recipe, tmp_path / "out")
    assert (status, "2 times the size of its parents" in err) == (2, True)
    assert list(tmp_path.iterdir()) == [recipe]

    assert cli("merge", recipe, tmp_path / "out", "--force")[0] == 0
    assert "FAILED VALIDATION" in caplog.text
    report = record(tmp_path / "out")["validation"]
    worst = report["distributions"]["worst"][0]
    assert not (report["passed"] or report["distributions"]["passed"])
    assert worst["size"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("total", [0.8, 0.9, 1.1, 1.2])
def test_weights_that_miss_a_sum_of_one_by_a_tenth_are_refused(total, light, tmp_path):
    with pytest.raises(evomerge.InputError, match=r"tensors are about [\d.]+ times their parents") as refusal:
        evomerge.merge(soup(*light, weight=total / 2, normalize=False), tmp_path / "out")
    assert float(str(refusal.value).partition("about ")[2].split()[0]) == pytest.approx(total, abs=0.01)
    evomerge.merge(soup(*light, weight=0.5 + (total - 1) / 20, normalize=False), tmp_path / "out")


@pytest.mark.parametrize(
    "fault",
    [torch.zeros_like, torch.neg, torch.t, lambda t: t * 2, lambda t: t / 3, lambda t: t + 1],
    ids=["zeros", "negated", "transposed", "doubled", "shrunk", "shifted"],
)
def test_each_kind_of_damage_is_odd(fault):
    parents = [noise(0, 300, 300) + 0.03 * noise(seed, 300, 300) for seed in (1, 2)]
    assert not compare("w", parents[0].clone(), parents).is_odd
    assert compare("w", fault(parents[0]), parents).is_odd


def test_the_figures_are_those_of_the_tensors_whatever_their_dtypes_and_strides():
    a, b = (1 + noise(1, 20, 30)).half(), (1 + noise(2, 30, 20)).bfloat16().T
    merged = 3 * a.float()
    found = compare("w", merged, [a, b])
    size = max(float(parent.float().square().mean().sqrt()) for parent in (a, b))
    assert (found.mean, found.std) == pytest.approx((float(merged.mean()), float(merged.std(correction=0))))
    assert found.parent_means == pytest.approx([float(parent.float().mean()) for parent in (a, b)])
    assert found.distance == pytest.approx(float((merged - a).square().mean().sqrt()) / size)


@given(
    st.lists(st.floats(-2, 2), min_size=1, max_size=10),
    st.sampled_from([0, 1e-6, 0.02, 1]),
    st.sampled_from([1e-4, 1e-2, 1]),
    st.sampled_from([16, 384, 5000]),
)
def test_adding_or_subtracting_experts_is_never_odd_even_on_a_base_of_zeros(scales, base_size, step, entries):
    base = base_size * noise(0, entries)
    deltas = [step * noise(seed, entries) for seed in range(1, len(scales) + 1)]
    merged = base + sum(scale * delta for scale, delta in zip(scales, deltas, strict=True))
    comparison = compare("w", merged, [base, *(base + delta for delta in deltas)])
    assert not (comparison and (comparison.is_odd or comparison.is_rescaled))


@pytest.mark.parametrize(
    ("method", "parameters"),
    [("ties", {"density": 0.2, "lambda": 2}), ("dare", {"density": 0.1}), ("task_arithmetic", {"weight": -1})],
)
def test_bold_merges_of_real_adapters_pass(method, parameters, tmp_path):
    recipe = {**soup(*(DEMO / "experts").iterdir(), **parameters), "merge_method": method, "base_model": WHISPER}
    stored = record(evomerge.merge(recipe, tmp_path / "out"))
    assert stored["validation"]["distributions"]["tensors"] > 0
    assert set(stored["parents"][1]["files"]) == {"model.safetensors", "adapter_model.safetensors"}
    shutil.rmtree(tmp_path / "out")


@pytest.fixture(scope="module")
def terse(family, tmp_path_factory):
    """Copies of `a` and `b` that stop after a few tokens, and a manifest of what `a` hears."""
    folder = tmp_path_factory.mktemp("terse")
    for name in "ab":
        shutil.copytree(family / name, folder / name)
        edit_json(folder / name / "generation_config.json", max_new_tokens=5)
    manifest = save_clips(folder / "dev.jsonl", [""] * 3)
    save_clips(manifest, stock_transcripts(folder / "a", manifest, "fr", 5))
    return folder


def test_a_merge_is_heard_beside_a_parent_and_computed_only_once(terse, tmp_path, monkeypatch):
    reads, read = [], MergedCheckpoint.read_with_inputs
    monkeypatch.setattr(MergedCheckpoint, "read_with_inputs", lambda self, n: reads.append(n) or read(self, n))
    recipe = {"merge_method": "slerp", "models": [str(terse / name) for name in "ab"], "parameters": {"t": 1e-6}}
    out = evomerge.merge(recipe, tmp_path / "out", data=terse / "dev.jsonl", language="fr")
    heard = record(out)["validation"]["transcription"]
    assert heard["passed"]
    assert [(parent["model"], parent["cer"]) for parent in heard["parents"]] == [("a", 0)]
    assert heard["merge"]["cer"] == 0
    assert sorted(reads) == sorted(weights(out))


def test_clips_are_scored_by_the_rules_of_their_language(terse, tmp_path, monkeypatch):
    monkeypatch.setattr(audition, "transcribe", lambda _, clips: [Transcript("\u0131l\u0131k", ()) for _ in clips])
    clips = save_clips(tmp_path / "tr.jsonl", ["ILIK"])
    out = evomerge.merge(soup(terse / "a"), tmp_path / "out", data=clips, language="tr")
    assert record(out)["validation"]["transcription"]["merge"]["cer"] == 0


def only_says(folder, copy, token):
    """A copy of a model whose last norm gives one token's embedding, whatever it hears."""
    tensors = weights(shutil.copytree(folder, copy))
    tensors["model.decoder.embed_tokens.weight"][token] *= 20
    tensors["model.decoder.layer_norm.weight"].zero_()
    tensors["model.decoder.layer_norm.bias"] = tensors["model.decoder.embed_tokens.weight"][token].clone()
    save_file(tensors, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize(("token", "message"), [(13, "is empty for 3 of 3"), (7751, "runs away for 3 of 3")])
def test_empty_and_runaway_transcripts_fail(token, message, terse, tmp_path):
    model = only_says(terse / "a", tmp_path / "broken", token)  # A full stop, or " hello".
    edit_json(model / "generation_config.json", max_new_tokens=60)
    with pytest.raises(evomerge.InputError, match=message):
        evomerge.merge(soup(model), tmp_path / "out", data=terse / "dev.jsonl", language="fr")
    assert not (tmp_path / "out").exists()


def test_a_merge_far_worse_than_its_parents_fails_though_its_weights_look_sound(terse, tmp_path):
    twin = save_fine_tune(terse / "a", tmp_path / "twin", 1, 1e-6)
    recipe = {**soup(twin, weight=35_000), "merge_method": "task_arithmetic", "base_model": str(terse / "a")}
    options = {"data": terse / "dev.jsonl", "language": "fr"}
    with pytest.raises(evomerge.InputError, match="of 3 clips wrong, and its worst parent 0%"):
        evomerge.merge(recipe, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    report = record(evomerge.merge(recipe, tmp_path / "out", strict=False, **options))["validation"]
    assert (report["distributions"]["passed"], report["transcription"]["passed"]) == (True, False)


def test_bad_data_is_found_before_any_tensor_is_merged(terse, tmp_path, monkeypatch):
    monkeypatch.delattr(MergedCheckpoint, "read_with_inputs")
    silent = save_clips(tmp_path / "silent.jsonl", ["", "..."])
    for options, message in [
        ({"data": silent}, "every transcript is empty"),
        ({"data": tmp_path / "gone.jsonl"}, "No such file"),
        ({"data": terse / "dev.jsonl", "language": "frrench"}, "frrench"),
        ({"language": "fr"}, "Name a manifest too"),
    ]:
        with pytest.raises(evomerge.InputError, match=message):
            evomerge.merge(soup(terse / "a", terse / "b"), tmp_path / "out", **options)


def test_a_copy_that_the_recipe_silences_is_not_odd(family, tmp_path):
    recipe = {"merge_method": "passthrough", "parameters": {"scale": [{"filter": "fc2", "value": 0}]}}
    out = evomerge.merge({**recipe, "models": [str(family / "a")]}, tmp_path / "out")
    assert not weights(out)["model.encoder.layers.0.fc2.weight"].any()


def test_a_merge_is_not_blamed_for_running_away_where_every_parent_does(family, tmp_path, caplog):
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / name) for name in "ab"]}
    out = evomerge.merge(recipe, tmp_path / "out", data=save_clips(tmp_path / "set.jsonl", ["un"]), language="fr")
    heard = record(out)["validation"]["transcription"]
    assert [one["runaway"] for one in (heard["merge"], *heard["parents"])] == [1, 1, 1]
    assert "these clips cannot judge the merge" in caplog.text
