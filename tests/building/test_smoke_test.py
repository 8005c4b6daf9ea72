import shutil

import pytest
from safetensors.torch import save_file

import evomerge
from evomerge.building import smoke_test
from evomerge.evaluation.evaluator import Transcript
from evomerge.merging.merged import MergedCheckpoint
from tiny import edit_json, record, save_clips, save_fine_tune, stock_transcripts, weights


def soup(*models, **parameters):
    return {"merge_method": "linear", "parameters": {"weight": 1, **parameters}, "models": list(map(str, models))}


@pytest.fixture(scope="module")
def terse(family, tmp_path_factory):
    """Copies of `a` and `b` that stop after a few tokens, and a manifest of `a`'s transcripts."""
    folder = tmp_path_factory.mktemp("terse")
    for name in "ab":
        shutil.copytree(family / name, folder / name)
        edit_json(folder / name / "generation_config.json", max_new_tokens=5)
    manifest = save_clips(folder / "dev.jsonl", [""] * 3)
    save_clips(manifest, stock_transcripts(folder / "a", manifest, "fr", 5))
    return folder


def test_a_merge_is_transcribed_beside_a_parent_and_computed_only_once(terse, tmp_path, monkeypatch):
    reads, read = [], MergedCheckpoint.read_with_inputs
    monkeypatch.setattr(MergedCheckpoint, "read_with_inputs", lambda self, n: reads.append(n) or read(self, n))
    recipe = {"merge_method": "slerp", "models": [str(terse / name) for name in "ab"], "parameters": {"t": 1e-6}}
    out = evomerge.merge(recipe, tmp_path / "out", data=terse / "dev.jsonl", language="fr")
    report = record(out)["validation"]["transcription"]
    assert report["passed"]
    assert [(parent["model"], parent["cer"]) for parent in report["parents"]] == [("a", 0)]
    assert report["merge"]["cer"] == 0
    assert sorted(reads) == sorted(weights(out))


def test_clips_are_scored_by_the_rules_of_their_language(terse, tmp_path, monkeypatch):
    monkeypatch.setattr(
        smoke_test, "transcribe_within_memory", lambda _, clips: [Transcript("\u0131l\u0131k", ()) for _ in clips]
    )
    clips = save_clips(tmp_path / "tr.jsonl", ["ILIK"])
    out = evomerge.merge(soup(terse / "a"), tmp_path / "out", data=clips, language="tr")
    assert record(out)["validation"]["transcription"]["merge"]["cer"] == 0


def stuck_on_token(folder, copy, token):
    """A copy of a model whose last norm gives one token's embedding, whatever the audio."""
    tensors = weights(shutil.copytree(folder, copy))
    tensors["model.decoder.embed_tokens.weight"][token] *= 20
    tensors["model.decoder.layer_norm.weight"].zero_()
    tensors["model.decoder.layer_norm.bias"] = tensors["model.decoder.embed_tokens.weight"][token].clone()
    save_file(tensors, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize(("token", "message"), [(13, "is empty for 3 of 3"), (7751, "runs away for 3 of 3")])
def test_empty_and_runaway_transcripts_fail(token, message, terse, tmp_path):
    model = stuck_on_token(terse / "a", tmp_path / "broken", token)  # A full stop, or " hello".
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


def test_a_merge_is_not_blamed_for_running_away_where_every_parent_does(family, tmp_path, caplog):
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / name) for name in "ab"]}
    out = evomerge.merge(recipe, tmp_path / "out", data=save_clips(tmp_path / "set.jsonl", ["un"]), language="fr")
    report = record(out)["validation"]["transcription"]
    assert [one["runaway"] for one in (report["merge"], *report["parents"])] == [1, 1, 1]
    assert "these clips cannot judge the merge" in caplog.text
