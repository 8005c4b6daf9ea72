"""Time the same trials of a Parakeet CTC study with its resident evaluator, and through `decode.py` as a command.

    python -m experiments.families.trial_cost STUDY RESULT.json

A trial here is building a candidate and scoring a race's first sample. That is one call of the command, the fewest
that a trial can take. As in a search, half of the trials change the encoder, and half only what comes after it.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import open_workspace
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import Continuous, Start
from evomerge.workers.choice import PoolChoice
from experiments.corpus.studies import read_study, write_study
from experiments.speed.records import processor, write_result

COMMAND = [sys.executable, str(Path(__file__).with_name("decode.py")), "{model}", "{utterances}", "{output}"]
STEPS = (0.05, 0.1)


def timed_trials(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    folder.mkdir()
    write_study(folder, content | {"space": {"methods": ["task_arithmetic"]}, "baselines": []})
    study = LoadedStudy(folder / "study.yaml", {})
    origin, seconds = study.starts[0].point, {}
    with open_workspace(study, folder / "run", PoolChoice(is_local=True), study.inputs(), []) as workspace:
        signal = ProxySelector(workspace).signal
        plan = Whole(workspace.results, workspace.samples.for_round(1)[0], signal)
        workspace.scorer.complete([study.candidate(study.starts[0])], plan)
        for stage in ("decoder", "encoder"):
            moved = [one.name for one in study.space.dimensions if isinstance(one, Continuous) and one.stage == stage]
            started = time.perf_counter()
            for step in STEPS:
                point = {**origin, **dict.fromkeys(moved, 0.5 + step)}
                workspace.scorer.complete([study.candidate(Start(stage, point))], plan)
            seconds[stage] = round((time.perf_counter() - started) / len(STEPS), 2)
    return {"signal": signal.name if signal else "exact", "clips": len(plan.subset.keys), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    content = read_study(args.study)
    with tempfile.TemporaryDirectory() as scratch:
        resident = timed_trials(content, Path(scratch, "resident"))
        command = timed_trials(content | {"evaluator": {"command": COMMAND}}, Path(scratch, "command"))
    ratio = fmean(command["seconds"].values()) / fmean(resident["seconds"].values())
    result = {"processor": processor(), "resident": resident, "command": command, "ratio": round(ratio, 2)}
    write_result(args.result, result)
    print(result)


if __name__ == "__main__":
    main()
