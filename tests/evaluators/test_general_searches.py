"""From `init` to a deployed merge, for each family that the general evaluator serves."""

import json
import shutil

import jiwer
import peft
import pytest
import soundfile
import torch
import transformers
from ctc_models import noises
from general_models import FAMILIES, load_stock, save, stock_texts
from safetensors.torch import load_file

import evomerge
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.normalizers import plain
from evomerge.searching.trials import TrialLog
from evomerge.study.loaded import LoadedStudy
from tiny import edit_json

_SECONDS = {"train": (0.9, 0.7), "dev": (0.5, 0.8), "test": (0.6, 0.4)}


def save_domain(folder, speak, seed):
    """Noises whose references are what `speak` makes of them. Returns the test clips and their references."""
    folder.mkdir(parents=True)
    for offset, (split, seconds) in enumerate(_SECONDS.items()):
        clips = noises(*seconds, seed=3 * seed + offset)
        texts = [plain(text).strip() or "a" for text in speak(clips)] if split != "train" else ["a"] * len(clips)
        with (folder / f"{split}.jsonl").open("w") as file:
            for index, (clip, text) in enumerate(zip(clips, texts, strict=True)):
                soundfile.write(folder / f"{split}{index}.wav", clip, 16000, "FLOAT")
                print(json.dumps({"audio_filepath": f"{split}{index}.wav", "text": text}), file=file)
    return clips, texts


def init(folder, speakers):
    """A study of `base` and the models in `speakers`, each with a domain of its own."""
    tests = {name: save_domain(folder / "data" / name, speak, n) for n, (name, speak) in enumerate(speakers.items())}
    models, data = ({name: place / name for name in speakers} for place in (folder, folder / "data"))
    return evomerge.init(models, data, folder / "study.yaml", base=folder / "base", language="en"), tests


def search_and_deploy(family, folder, families=FAMILIES, stock=stock_texts):
    base = save(family, folder / "base", families=families)
    parents = {name: save(family, folder / name, seed, families=families) for seed, name in enumerate("ab", 1)}
    study, tests = init(folder, {name: lambda clips, own=own: stock(own, clips) for name, own in parents.items()})
    with study.open("a") as file:
        file.write("baselines: [soup]\n")
    summary = evomerge.search(study, run := folder / "run", trials=2)

    assert TrialLog(run / "study.db").trials[0].candidate.label == "regmean"
    [refit] = json.loads((run / "run.json").read_text())["refits"].values()
    corrected = load_file(run / refit["corrections"])
    [trial] = evomerge.export(run, folder / "trial", trial=0)
    merged, *others = (load_file(model / "model.safetensors") for model in (trial, base, *parents.values()))
    changed = [name for name in merged if not torch.equal(others[0][name], others[1][name])]
    assert len(changed) > 10
    assert not [name for name in changed if any(torch.equal(merged[name], other[name]) for other in others)]
    assert len(corrected.keys() & changed) > 10

    for name, (clips, references) in tests.items():
        heard = [plain(text) for text in stock(run / "best", clips)]
        assert jiwer.wer(references, heard) == pytest.approx(summary.best.test.domains[name])
    assert {file.name for file in base.iterdir()} <= {file.name for file in (run / "best").iterdir()}
    return run, corrected


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "parakeet_rnnt"])
def test_a_default_search_merges_all_that_changed_and_its_winner_scores_alike_in_transformers(family, tmp_path):
    run, corrected = search_and_deploy(family, tmp_path)
    if family in ("parakeet_ctc", "parakeet_tdt", "moonshine"):
        recognise = transformers.pipeline("automatic-speech-recognition", str(run / "best"), device="cpu")
        [clip] = noises(0.5)
        greedy = {"num_beams": 1, "max_new_tokens": 6} if family == "moonshine" else {}
        assert plain(recognise(clip, **greedy)["text"]) == plain(stock_texts(run / "best", [clip])[0])
    if family == "parakeet_ctc":
        convolution = "encoder.layers.1.conv.pointwise_conv2.weight"
        assert corrected[convolution].shape == (16, 16, 1)
        own = json.loads((run / "run.json").read_text())["calibrations"]["a"]["statistics"]
        assert convolution in Statistics(run / own)


def _adapted(base, folder, seed, targets):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    (model := peft.get_peft_model(load_stock(base), config)).save_pretrained(folder)
    return model.merge_and_unload()


def test_a_language_model_that_is_frozen_under_adapters_is_not_searched_calibrated_or_corrected(tmp_path):
    base = save("granite_speech", tmp_path / "base")
    targets = r"model\.(encoder.*to_q|projector\.linear)"
    models = {name: _adapted(base, tmp_path / name, seed, targets) for seed, name in enumerate("ab")}
    study, _ = init(
        tmp_path, {name: lambda clips, m=m: stock_texts(base, clips, model=m) for name, m in models.items()}
    )
    study.write_text(study.read_text().replace("seed: 0", "seed: 0\n  directions: true") + "baselines: [soup]\n")
    assert {one.name.partition("/")[0] for one in LoadedStudy(study, {}).space.dimensions} == {"encoder", "projector"}
    summary = evomerge.search(study, tmp_path / "run", trials=2)
    assert "No model has changed the decoder, so that is not searched." in summary.notes
    stored = [name for file in (tmp_path / "run" / "statistics").iterdir() for name in load_file(file)]
    assert any(name.startswith("projector.") for name in stored)
    assert not any("language_model" in name for name in stored)


def test_fine_tunes_in_half_precision_count_as_frozen_where_they_only_round_the_base(tmp_path):
    save("qwen3_asr", tmp_path / "base")
    for seed, name in enumerate("ab", 1):
        load_stock(save("qwen3_asr", tmp_path / name, seed, only="projector")).bfloat16().save_pretrained(
            tmp_path / name
        )
    study, _ = init(tmp_path, dict.fromkeys("ab", lambda clips: ["a"] * len(clips)))
    assert LoadedStudy(study, {}).modules == ["projector"]
    study.write_text(study.read_text() + "space: {fix: {encoder/method: ties}}\n")
    assert LoadedStudy(study, {}).modules == ["encoder", "projector"]


@pytest.mark.parametrize("family", ["voxtral", "granite_speech", "qwen3_asr"])
def test_an_adapter_of_a_speech_llm_is_applied_under_the_names_of_its_files(family, tmp_path):
    base = save(family, tmp_path / "base")
    expected = _adapted(base, tmp_path / "adapter", 0, ["q_proj", "down_proj"]).state_dict()
    merged = evomerge.merge({"merge_method": "passthrough", "models": [f"{base}+{tmp_path}/adapter"]}, tmp_path / "out")
    torch.testing.assert_close(load_stock(merged).state_dict(), expected)


def test_the_adapter_beside_granites_weights_is_a_part_of_the_model(tmp_path):
    base = save("granite_speech", tmp_path / "base")
    expected = _adapted(base, tmp_path / "adapter", 0, ["q_proj", "v_proj"])
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(tmp_path / "adapter" / name, base)
    edit_json(base / "adapter_config.json", base_model_name_or_path="/on/another/machine")
    edit_json(base / "config.json", has_lora_adapter=True)
    assert ModelLoader()(str(base)).config["has_lora_adapter"] is False
    merged = evomerge.merge({"merge_method": "passthrough", "models": [str(base)]}, tmp_path / "out")
    torch.testing.assert_close(load_stock(merged).state_dict(), expected.state_dict())
