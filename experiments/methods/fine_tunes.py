"""Full fine-tunes and jointly trained models for a study of LoRA experts, and the studies that compare methods on both.

python -m experiments.methods.fine_tunes STUDY UNSEEN OUT [--jobs N]

Each kind of model gets the best of three learning rates on dev. OUT gets `lora/` and `full/`, each with a `study.yaml`
to search, and a `methods/study.yaml` in which the guarded domains have no say, as in the papers' tuning.
"""

import argparse
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

import evomerge
from evomerge.tensors.device import choose_device
from experiments.corpus.studies import Study, read_study, train_sets, write_study
from experiments.corpus.train_experts import MORE_STEPS, STEPS
from experiments.speed.records import write_result
from experiments.training import FULL_WINDOW, Training, train_into

_RATES = {"experts": (1e-5, 3e-5, 1e-4), "joint": (1e-5, 3e-5, 1e-4), "joint-lora": (3e-4, 1e-3, 3e-3)}
_LONGER = 2
"""A full fine-tune gets so many times the steps of a LoRA expert. A joint model gets its experts' steps together."""


@dataclass(frozen=True)
class Job:
    kind: str
    rate: float
    domains: tuple[str, ...]

    def folder(self, out: Path) -> Path:
        return out / "models" / f"{self.kind}-{self.rate:g}" / "-".join(self.domains)

    def run(self, study: Study, out: Path) -> float:
        """Its mean error rate on its own domains' dev sets."""
        sets, is_lora, device = train_sets(study), self.kind == "joint-lora", choose_device("auto")
        steps = {name: MORE_STEPS.get(name, STEPS) * (1 if is_lora else _LONGER) for name in self.domains}
        # Each language is heard about as often as its own expert hears it.
        passes = {name: steps[name] / len(sets[name]) for name in self.domains}
        clips = [*chain(*(sets[name] * round(passes[name] / min(passes.values())) for name in self.domains))]
        window = {"short_window": FULL_WINDOW} if device == "cuda" else {}
        settings = Training(study["base_model"], sum(steps.values()), self.rate, 0, is_lora, device=device, **window)
        train_into(self.folder(out), clips, settings)
        dev = [study["domains"][name]["dev"] for name in self.domains]
        model = f"{study['base_model']}+{self.folder(out)}" if is_lora else self.folder(out)
        return evomerge.evaluate(model, dev, **study["evaluator"]).mean


def write_studies(folder: Path, study: Study) -> None:
    (folder / "methods").mkdir(parents=True, exist_ok=True)
    write_study(folder, study)
    domains = {
        name: {**domain, "weight": 0, "max_regression": None} if "max_regression" in domain else domain
        for name, domain in study["domains"].items()
    }
    domains = {name: {k: v for k, v in domain.items() if v is not None} for name, domain in domains.items()}
    baselines = [*study["models"], study["baselines"][-1]]
    write_study(folder / "methods", study | {"domains": domains, "baselines": baselines})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("unseen", type=Path, help="the output of experiments.corpus.unseen")
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="how many models to train at once")
    args = parser.parse_args()
    study, out = read_study(args.study), args.out.resolve()
    names = tuple(train_sets(study))
    jobs = [Job(kind, rate, names) for kind in ("joint", "joint-lora") for rate in _RATES[kind]]
    jobs += [Job("experts", rate, (name,)) for rate in _RATES["experts"] for name in names]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {job: pool.submit(job.run, study, out) for job in jobs}
    scores: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job, future in futures.items():
        scores[job.kind][job.rate].append(future.result())
    dev = {kind: {rate: round(fmean(own), 4) for rate, own in rates.items()} for kind, rates in scores.items()}
    write_result(out / "learning-rates.json", dev)

    def best(kind: str, domains: tuple[str, ...]) -> str:
        return str(Job(kind, min(dev[kind], key=dev[kind].__getitem__), domains).folder(out))

    for test in sorted(args.unseen.resolve().glob("*/test.jsonl")):
        study["domains"][test.parent.name] = {"test": str(test), "language": test.parent.name}
    usual = [*names, "soup", "ties", "regmean"]
    write_studies(out / "lora", study | {"baselines": [*usual, {"joint": best("joint-lora", names)}]})
    experts = {name: best("experts", (name,)) for name in names}
    write_studies(out / "full", study | {"models": experts, "baselines": [*usual, {"joint": best("joint", names)}]})


if __name__ == "__main__":
    main()
