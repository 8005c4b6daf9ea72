"""From `init` to a deployed merge, for each family that the general evaluator serves."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from ctc_models import noises
from general_models import FAMILIES, load_stock, save, stock_texts
from general_searches import init, search_and_deploy
from safetensors.torch import load_file

import evomerge
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.normalizers import plain
from evomerge.study.loaded import LoadedStudy
from evomerge.study.modules import frozen_modules
from tiny import edit_json, save_clips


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


def _adapted(base, folder, seed, targets, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    (model := peft.get_peft_model(load_stock(base), config)).save_pretrained(folder)
    return model.merge_and_unload()


def test_a_language_model_that_is_frozen_under_adapters_is_not_searched_solved_or_corrected(tmp_path):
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
    assert {name.partition("/")[0] for name in stored if "language_model" in name} == {"inputs"}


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


def test_an_encoder_whose_running_statistics_have_moved_is_not_frozen(tmp_path):
    base = ModelLoader()(str(save("granite_speech", tmp_path / "base")))
    model = load_stock(save("granite_speech", tmp_path / "a", 1, only="projector"))
    model.model.encoder.layers[1].conv.batch_norm.running_mean += 1
    model.save_pretrained(tmp_path / "moved")
    modules = ["encoder", "projector", "decoder"]
    frozen = [frozen_modules(modules, base, [ModelLoader()(str(tmp_path / name))]) for name in ("a", "moved")]
    assert frozen == [["encoder", "decoder"], ["decoder"]]


def test_a_prompt_takes_each_clips_own_language(tmp_path):
    model, options = save("granite_speech", tmp_path / "model"), {"prompt": "in {language}"}
    clips = save_clips(tmp_path / "set.jsonl", ["a"], lang="fr")
    assert evomerge.evaluate(model, clips, evaluator=options).domains[str(clips)].utterances == 1
    with pytest.raises(evomerge.InputError, match="this speech has none"):
        evomerge.evaluate(model, save_clips(clips, ["a"]), evaluator=options)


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

    query, value = (f"language_model.model.layers.0.self_attn.{layer}_proj.weight" for layer in "qv")
    successor = _adapted(save("granite_speech", tmp_path / "bare"), tmp_path / "successor", 1, ["q_proj"])
    edit_json(tmp_path / "successor" / "adapter_config.json", base_model_name_or_path=str(base))
    for load in (ModelLoader(), ModelLoader(str(base))):
        model = load(str(tmp_path / "successor"))
        torch.testing.assert_close(model.read(query), successor.get_decoder().layers[0].self_attn.q_proj.weight)
        torch.testing.assert_close(model.read(value), expected.get_decoder().layers[0].self_attn.v_proj.weight)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("family", ["granite_speech", "qwen3_asr"])
@pytest.mark.parametrize(("targets", "saved"), [(["embed_tokens"], None), (["q_proj"], ["lm_head"])])
def test_an_adapter_of_a_tied_embedding_or_output_layer_gives_the_trained_model(family, targets, saved, tmp_path):
    base = save(family, tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=saved, init_lora_weights=False)
    trained = peft.get_peft_model(load_stock(base), config).eval()
    for weight in trained.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    trained.save_pretrained(tmp_path / "adapter")
    merged = evomerge.merge({"merge_method": "passthrough", "models": [str(tmp_path / "adapter")]}, tmp_path / "out")
    tokens = torch.tensor([[8, 9, 10]])
    logits = [model(input_ids=tokens).logits for model in (load_stock(merged), trained)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
