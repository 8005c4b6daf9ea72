"""Train a base and two fine-tunes with ESPnet, search for their merge, and decode it with ESPnet's own inference.

python -m experiments.espnet.run RECIPE_FOLDER TASK RESULT.json
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import jiwer
import yaml

from experiments.espnet.recipe import decode, read_texts, train, write_tokens
from experiments.espnet.speech import write_set

DOMAINS = ("noisy", "whistling")
SIZES = {"train": 640, "valid": 16, "dev": 60, "test": 200}
DECODING = {
    "asr": {"beam_size": 2, "ctc_weight": 0.3},
    "s2t": {"beam_size": 2, "ctc_weight": 0.0, "lang_sym": "<eng>"},
    "s2t_ctc": {"beam_size": 1, "lang_sym": "<eng>"},
}


def train_family(recipe: Path, task: str) -> None:
    """The base hears clean speech, and each fine-tune its own domain. What is there already is kept."""
    if not (recipe / "data").exists():
        write_tokens(recipe)
        for channel in ("clean", *DOMAINS):
            for split, count in SIZES.items():
                write_set(recipe / "data" / f"{channel}_{split}", channel, count)
    for channel in ("clean", *DOMAINS):
        base, epochs, rate = (None, 12, 0.003) if channel == "clean" else (f"{task}_clean", 4, 0.001)
        if not (recipe / f"exp/{task}_{channel}/valid.loss.ave.pth").exists():
            sets = f"{channel}_train", f"{channel}_valid"
            train(recipe, task, f"{task}_{channel}", sets, base, max_epoch=epochs, optim_conf={"lr": rate})


def search(recipe: Path, task: str) -> Path:
    study, run = recipe / f"{task}.yaml", recipe / f"runs/{task}"
    content = {
        "base_model": f"exp/{task}_clean",
        "models": {name: f"exp/{task}_{name}" for name in DOMAINS},
        "domains": {name: {split: f"data/{name}_{split}" for split in ("dev", "test")} for name in DOMAINS},
        "evaluator": {"decoding": DECODING[task]},
        "baselines": [*DOMAINS, "soup", "regmean"],
        "search": {"trials": 30, "workers": 1},
    }
    study.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "evomerge", "search", study, "--out", run], check=True)
    return run


def score_with_espnet(recipe: Path, task: str, model: Path) -> dict[str, object]:
    """A copy of the folder, from which the recipe's files cannot be reached."""
    references = {name: read_texts(recipe / f"data/{name}_test/text") for name in DOMAINS}
    with tempfile.TemporaryDirectory() as scratch:
        copy, wavs = shutil.copytree(model, Path(scratch, "model")), Path(scratch, "wav.scp")
        wavs.write_bytes(b"".join((recipe / f"data/{name}_test/wav.scp").read_bytes() for name in DOMAINS))
        heard = decode(task, copy / "model.pth", copy, wavs, DECODING[task])
    rates = {name: jiwer.wer(list(said.values()), [heard[key] for key in said]) for name, said in references.items()}
    return {"mean": fmean(rates.values()), "domains": rates}


def main(recipe: Path, task: str, result: Path) -> None:
    started = time.process_time()
    train_family(recipe, task)
    print(f"Training took {time.process_time() - started:.0f} s of processor time.", file=sys.stderr)
    run = search(recipe, task)
    summary = json.loads((run / "summary.json").read_text(encoding="utf-8"))
    rows = {**summary["baselines"], "winner": summary["best"]}
    content = {
        "task": task,
        "decoding": DECODING[task],
        "trials": summary["trials"],
        "test": {name: {key: row["test"][key] for key in ("mean", "domains")} for name, row in rows.items()},
        "winner by ESPnet's inference": score_with_espnet(recipe, task, run / "best"),
        "versions": {name: version(name) for name in ("espnet", "torch")},
    }
    result.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(sys.argv[3]))
