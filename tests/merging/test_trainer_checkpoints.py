"""A trainer's `checkpoint-N`, whose tokenizer lies one folder up or nowhere."""

import json
import shutil

import peft
import pytest
import torch
from ctc_models import LETTERS, make, noises, save, save_spoken, shaken, stock_texts

import evomerge
from evomerge import InputError
from evomerge.study.loaded import LoadedStudy
from tiny import Listener, edit_json, save_clips, weights

REORDERED = [*LETTERS[:5], *LETTERS[:4:-1]]
HEAD = "lm_head.weight"


def tuned(seed, tokens=LETTERS):
    model = shaken(make("wav2vec2"), seed, 0.03)
    for weight in model.lm_head.parameters():
        weight.data = weight.data[[LETTERS.index(token) for token in tokens]]
    return model


def as_checkpoint(run, name="checkpoint-500"):
    """Leaves all but the config and the weights in the run's folder."""
    (run / name).mkdir()
    for file in ("config.json", "model.safetensors"):
        shutil.move(run / file, run / name)
    return run / name


def alone(model, folder):
    model.save_pretrained(folder)
    return folder


def soup(*models, **keys):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models))} | {
        key: str(value) for key, value in keys.items()
    }


def mean_head(*seeds):
    return sum(tuned(seed).lm_head.weight.data for seed in seeds) / len(seeds)


def test_a_whispers_files_are_found_one_folder_up_and_reach_the_export(family, tmp_path):
    checkpoint = as_checkpoint(shutil.copytree(family / "a", tmp_path / "run"))
    clips = save_clips(tmp_path / "set.jsonl", ["a"])
    assert Listener(checkpoint, clips, "fr", 3).texts() == Listener(family / "a", clips, "fr", 3).texts()
    out = evomerge.merge(soup(checkpoint), tmp_path / "out")
    for name in ("tokenizer.json", "preprocessor_config.json", "generation_config.json", "normalizer.json"):
        assert (out / name).read_bytes() == (family / "a" / name).read_bytes()


def test_heads_are_aligned_by_the_vocabularies_above_them(tmp_path):
    a = as_checkpoint(save(tuned(1), tmp_path / "a"))
    b = as_checkpoint(save(tuned(2, REORDERED), tmp_path / "b", REORDERED))
    out = evomerge.merge(soup(a, b), tmp_path / "out")
    torch.testing.assert_close(weights(out)[HEAD], mean_head(1, 2))
    assert stock_texts(out, noises(0.3))


def test_a_checkpoint_is_scored_with_the_vocabulary_above_it_and_a_resume_checks_that(tmp_path):
    save_spoken(tmp_path / "b.jsonl", save(tuned(2, REORDERED), tmp_path / "b", REORDERED), seed=0)
    b = as_checkpoint(tmp_path / "b")
    assert evomerge.evaluate(b, tmp_path / "b.jsonl").mean == 0

    save(make("wav2vec2"), tmp_path / "base")
    study = {"base_model": "base", "models": {"a": str(save(tuned(1), tmp_path / "a")), "b": str(b)}}
    (tmp_path / "study.yaml").write_text(json.dumps(study | {"domains": {"calls": {"dev": "b.jsonl"}}}))
    before = LoadedStudy(tmp_path / "study.yaml", {}).inputs()
    edit_json(tmp_path / "b" / "vocab.json", a=REORDERED.index("b"), b=REORDERED.index("a"))
    assert LoadedStudy(tmp_path / "study.yaml", {}).inputs() != before


@pytest.mark.parametrize("keys", [{}, {"tokenizer_source": "union"}, {"base_model": "base"}])
def test_a_head_whose_letters_cannot_be_known_is_refused(keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(make("wav2vec2"), tmp_path / "base")
    a, b = save(tuned(1), tmp_path / "a"), alone(tuned(2, REORDERED), tmp_path / "b" / "checkpoint-5")
    with pytest.raises(InputError, match=r"checkpoint-5 has no vocab\.json"):
        evomerge.merge(soup(a, b, **keys), "out")
    assert evomerge.merge({"modules": {"encoder": soup(a, b)}, **keys}, "out")


def test_a_vocabulary_above_another_folder_or_of_a_later_run_is_not_taken(tmp_path):
    a, run = save(tuned(1), tmp_path / "a"), save(make("wav2vec2", vocab_size=33), tmp_path / "run", [*LETTERS, "é"])
    for b in (alone(tuned(2), run / "checkpoint-5"), alone(tuned(2), a / "other")):
        with pytest.raises(InputError, match=r"has no vocab\.json"):
            evomerge.merge(soup(a, b), tmp_path / "out")


def test_checkpoints_with_no_vocabulary_merge_only_within_one_run(tmp_path):
    names = ("a/checkpoint-1", "a/checkpoint-2", "b/checkpoint-1")
    first, second, other = (alone(tuned(seed), tmp_path / name) for seed, name in enumerate(names))
    with pytest.raises(InputError, match=r"has no vocab\.json"):
        evomerge.merge(soup(first, other), tmp_path / "out")
    torch.testing.assert_close(weights(evomerge.merge(soup(first, second), tmp_path / "out"))[HEAD], mean_head(0, 1))


def test_a_head_that_was_tuned_from_the_bases_has_the_bases_letters(tmp_path):
    base, b = save(make("wav2vec2"), tmp_path / "base"), alone(tuned(2), tmp_path / "b")
    a = save(tuned(1, REORDERED), tmp_path / "a", REORDERED)
    halves = {"merge_method": "task_arithmetic", "parameters": {"weight": 0.5}}
    out = evomerge.merge(soup(a, b, base_model=base, reference=a) | halves, tmp_path / "out")
    torch.testing.assert_close(weights(out)[HEAD], mean_head(1, 2)[[LETTERS.index(token) for token in REORDERED]])


def test_an_adapter_with_a_head_of_its_own_is_aligned_by_its_own_vocabulary(tmp_path):
    base = save(make("wav2vec2"), tmp_path / "base")
    options = peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft.get_peft_model(tuned(2, REORDERED), options).save_pretrained(adapter := tmp_path / "run" / "checkpoint-5")
    (tmp_path / "run" / "vocab.json").write_text(json.dumps({token: row for row, token in enumerate(REORDERED)}))
    out = evomerge.merge(soup(adapter, base_model=base, merge_method="task_arithmetic"), tmp_path / "out")
    torch.testing.assert_close(weights(out)[HEAD], mean_head(2))
