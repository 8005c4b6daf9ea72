"""A refit of Conformers whose fine-tunes have, or have not, updated their BatchNorms."""

import pytest
import soundfile
import torch
import transformers
from ctc_models import noises
from general_models import load_stock, save

import evomerge
from evomerge import Recipe

NORM = "encoder.layers.0.conv.norm."


def measure(model, batch):
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm1d)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(**batch)
    return model.eval()


@pytest.mark.parametrize("updated", [True, False])
def test_running_statistics_are_measured_anew_only_if_the_fine_tunes_did_so(updated, tmp_path):
    base, teachers = save("parakeet_ctc", tmp_path / "base"), []
    processor = transformers.AutoProcessor.from_pretrained(base)
    for seed, name in enumerate("ab", 1):
        clips = noises(2, 2, seed=seed)
        folder = save("parakeet_ctc", tmp_path / name, seed, only="feed_forward2")
        if updated:
            measure(load_stock(folder), processor(clips, sampling_rate=16000)).save_pretrained(folder)
        for index, clip in enumerate(clips):
            soundfile.write(tmp_path / f"{name}{index}.wav", clip, 16000)
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"audio_filepath": "{name}{n}.wav"}}\n' for n in range(2)))
        teachers.append({"model": str(folder), "audio": str(tmp_path / f"{name}.jsonl")})
    content = {"merge_method": "task_arithmetic", "base_model": str(base), "parameters": {"weight": 0.5}}
    content |= {"models": [one["model"] for one in teachers], "refit": {"teachers": teachers, "share": 2}}
    merged, own, first = (
        load_stock(folder).state_dict()
        for folder in (evomerge.merge(Recipe.parse(content), tmp_path / "out"), base, tmp_path / "a")
    )
    for name in (f"{NORM}running_mean", f"{NORM}running_var"):
        if updated:
            assert (merged[name] - first[name]).norm() < 0.3 * (own[name] - first[name]).norm()
        else:
            assert torch.equal(merged[name], own[name])
    frozen = "encoder.layers.0.feed_forward1.linear1.weight"
    assert torch.equal(merged[frozen], own[frozen])
