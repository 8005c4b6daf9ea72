"""A study of small Whispers that goes through calibration, races, finalists and the refit in a minute.

python -m experiments.faults.small_study FOLDER
"""

import sys
from pathlib import Path

import evomerge
from experiments.tiny_whisper import save_fine_tune, save_study, save_whisper


def write_study(folder: Path, trials: int, workers: int) -> Path:
    """Each domain is spoken as another blend of the two parents hears it, so the winner needs both."""
    base, speakers = save_whisper(folder / "base"), folder / "speakers"
    parents = [save_fine_tune(base, folder / name, seed, scale=0.02) for seed, name in enumerate("ab", 1)]
    for name, weights in {"a": (0.9, 0.5), "b": (0.7, 0.8)}.items():
        models = [{"model": str(one), "parameters": {"weight": w}} for one, w in zip(parents, weights, strict=True)]
        evomerge.merge({"merge_method": "task_arithmetic", "base_model": str(base), "models": models}, speakers / name)
    study = save_study(speakers, folder)
    # A parent that is named after a domain is calibrated on it.
    text = study.read_text().replace(f"{speakers}/", "").replace("  a:", "  fr:").replace("  b:", "  it:")
    limits = f"baselines: [soup]\nsearch: {{trials: {trials}, workers: {workers}, "
    study.write_text(text.replace(f"{folder}/", "").replace("search: {", limits))
    return study


if __name__ == "__main__":
    print(write_study(Path(sys.argv[1]).resolve(), trials=30, workers=2))
