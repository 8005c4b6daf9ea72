"""A default search over two fine-tunes of a small model, from `init` on."""

import json

import jiwer
import pytest
import soundfile
import torch
from ctc_models import noises
from general_models import FAMILIES, save, stock_texts
from safetensors.torch import load_file

import evomerge
from evomerge.evaluation.normalizers import plain
from evomerge.searching.trials import TrialLog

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
