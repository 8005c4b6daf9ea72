"""`run-format-1.tar.gz` is a search of six trials on the study of `tones.py`, with its inputs. Never make it anew."""

import os
import sys
import tarfile
from pathlib import Path

import evomerge
from evomerge.files import hash_file, read_json
from evomerge.searching.trials import TrialLog


def holds(new, old):
    """Later versions may add keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old


def test_a_run_of_format_1_is_shown_exported_and_extended_in_another_place(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with tarfile.open(Path(__file__).with_name("run-format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    study, run = tmp_path / "study.yaml", tmp_path / "run"
    stored, trials = read_json(run / "summary.json"), TrialLog(run / "study.db").trials
    weights = hash_file(run / "best" / "model.safetensors")

    summary = evomerge.search(study, run, trials=6).model_dump()
    assert (len(trials), stored["best"]["test"]["mean"]) == (6, 0)
    assert all(holds(summary[key], stored[key]) for key in ("best", "baselines", "trials", "finalists"))
    assert summary["baselines"]["soup"]["test"]["contrast"]["mean"] == {"mean": -1, "interval": None}
    [exported] = evomerge.export(run, tmp_path / "exported")
    rebuilt = evomerge.merge(run / "best.yaml", tmp_path / "rebuilt")
    assert {hash_file(folder / "model.safetensors") for folder in (exported, rebuilt)} == {weights}

    assert evomerge.search(study, run, trials=8, workers=1).trials == 8
    assert TrialLog(run / "study.db").trials[:6] == trials
