"""Whether every method gives a sane model at its defaults: the size of its change, and its dev WER.

python -m experiments.methods.defaults STUDY RESULT [--only ROW...] [--decode ROW...] [--clips N] [--device cuda]

The change is measured on the matrices of one encoder layer and one decoder layer. `size` is its norm as a multiple of
the longest task vector's, and `shares` are its projections on each task vector. A parameter without a default gets the
centre of its search range. Methods of one or two models get the first ones. A row is a method, or a method with
settings, such as `tsv_m:restrain=false` or `linear:weight=0.3:normalize=false`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import read_yaml
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.single_model import Transcribed
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.speech.source import DataSource
from evomerge.strategies.parameters import RESTRAIN
from evomerge.strategies.registry import all_strategies, find_strategy

_BASE, _ALL = "base", "all"
_LAYERS = ("encoder.layers.2.", "decoder.layers.1.")
_TOKENS = 48


class Survey:
    def __init__(self, file: Path, clips: int, device: str) -> None:
        study = read_yaml(file)
        load = ModelLoader(study["base_model"])
        self.base = load(study["base_model"])
        self.parents = {name: load(locate(path, [file.parent])) for name, path in study["models"].items()}
        self._engine = MergeEngine(lambda name: self.parents.get(name, self.base), device=device, memo_bytes=2**29)
        matrices = [name for name, info in self.base.tensors.items() if len(info.shape) == 2]
        self._names = [name for name in matrices if any(layer in name for layer in _LAYERS)]
        self._taus = torch.stack([self._change(parent) for parent in self.parents.values()])
        self._evaluator = open_evaluator(self.base, EvaluatorOptions(max_new_tokens=_TOKENS), device)
        self._sets = {}
        for name in self.parents:
            domain = study["domains"][name]
            source = DataSource.of({"path": str(file.parent / domain["dev"]), "limit": clips})
            self._sets[name] = SpeechSet(source, domain["language"], self._evaluator, plain)

    def model(self, row: str) -> Checkpoint:
        if row == _BASE:
            return self.base
        method, *settings = row.split(":")
        strategy = find_strategy(method)
        models = list(self.parents)[: strategy.model_count]
        required = (one for one in strategy.parameters if one.default is None)
        parameters: dict[str, Any] = {one.name: one.search.at(0.5, len(models)) for one in required if one.search}
        parameters |= dict(setting.split("=") for setting in settings)
        origin = {"base_model": _BASE} if strategy.base_role in ("origin", "optional") else {}
        content = {"merge_method": method, "models": models, "parameters": parameters, **origin}
        return self._engine.build(Recipe.parse(content))

    def geometry(self, model: Checkpoint) -> dict[str, Any]:
        delta = self._change(model)
        shares = self._taus @ delta / self._taus.square().sum(dim=1)
        size = delta.norm() / self._taus.norm(dim=1).max()
        return {"size": round(float(size), 2), "shares": [round(share, 2) for share in shares.tolist()]}

    def dev_wer(self, model: Checkpoint) -> float:
        """In per cent, as the mean over the parents' domains."""
        return round(100 * Transcribed(model, self._evaluator, self._sets, None).evaluation("wer", 0).mean, 1)

    def _change(self, model: Checkpoint) -> torch.Tensor:
        return torch.cat([(model.read(name).cpu() - self.base.read(name)).flatten() for name in self._names])


def all_rows() -> list[str]:
    unrestrained = [f"{one.name}:restrain=false" for one in all_strategies() if RESTRAIN in one.parameters]
    return [_BASE, *(one.name for one in all_strategies()), *unrestrained, "sce:floor=0", "model_stock:clip=true"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="its models must be named after their domains")
    parser.add_argument("result", type=Path)
    parser.add_argument("--only", nargs="+", default=all_rows(), help="the rows that are measured")
    parser.add_argument("--decode", nargs="*", default=[], help=f"those whose dev WER is measured too, or {_ALL}")
    parser.add_argument("--clips", type=int, default=4, help="of each dev set")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    survey = Survey(args.study.resolve(), args.clips, args.device)
    rows: dict[str, dict[str, Any]] = {}
    for row in args.only:
        model = survey.model(row)
        rows[row] = survey.geometry(model)
        if row in args.decode or _ALL in args.decode:
            rows[row]["dev_wer"] = survey.dev_wer(model)
        print(row, rows[row], flush=True)
        result = {"parents": list(survey.parents), "clips": args.clips, "device": args.device, "rows": rows}
        args.result.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
