"""The scores of an exported adapter that is another model than the run has scored."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from evomerge.building.model_card import Scores, literal, table
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.documents import NO_FILE
from evomerge.errors import InputError
from evomerge.evaluation.single_model import Transcribed
from evomerge.printing import printable
from evomerge.searching.outputs.card_scores import percent
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import ModelResult, Split
from evomerge.study.loaded import LoadedStudy

_log = logging.getLogger("evomerge")

_CODE_KEYS = ("plugins", "command", "trust_remote_code", "allow_commands")
_SCORING_INPUTS = ("domains.", "evaluator.", "clips left out")


class AdapterScorer:
    """Decodes a run's sets in this process, with that run's settings and clips."""

    def __init__(self, folder: RunFolder, device: str) -> None:
        self._folder = folder
        self._device = device

    def scores(self, adapter: Checkpoint, name: str, whole: ModelResult | None, rank: int | None) -> Scores:
        """On test if the `whole` trial was scored there, and else on dev. They are logged too.

        `rank` is that at which the run scored it, if the run was of adapters.
        """
        study = self._study
        split: Split = "test" if whole and whole.test else "dev"
        sets = {domain: one for domain, one in study.data[split].items() if not one.unlabelled} if study else {}
        if not (study and sets):
            return Scores([f"This adapter is made from {name} of a search, and has not been scored."])
        _log.warning(f"Scoring the adapter on the {sum(map(len, sets.values())):,} {split} clips.")
        scored = Transcribed(adapter, study.evaluator, sets, None).evaluation(None, worst=0).domains
        rates = {"This adapter": {domain: getattr(one, study.metrics[domain]) for domain, one in scored.items()}}
        if whole and (result := getattr(whole, split)):
            rates[f"As searched, at rank {rank}" if rank else "Before truncation"] = {
                domain: result.domains[domain] for domain in sets
            }

        rows = []
        for model, own in rates.items():
            figures = list(map(percent, [*own.values(), study.objective.mean(own)]))
            rows.append([model, *figures])
            listed = ", ".join(f"{part} {figure}" for part, figure in zip([*own, "mean"], figures, strict=True))
            _log.warning(printable(f"{model}, errors on {split} in %: {listed}."))
        header = ["Errors, %", *(f"{literal(domain)} {study.metrics[domain].upper()}" for domain in sets), "Mean"]
        about = f"This adapter is made from {name} of a search. The search's decision and guards did not judge it."
        return Scores([about, f"### {split.capitalize()}", table(header, rows)])

    @cached_property
    def _study(self) -> LoadedStudy | None:
        try:
            return self._reopened()
        except InputError as error:
            _log.warning(f"The adapter is not scored: {error} `evomerge evaluate` scores it on any data.")
            return None

    def _reopened(self) -> LoadedStudy:
        record = self._folder.record()
        if not record.settings:
            raise InputError("the run does not record its study. Its search command, run again, adds that.")
        if _runs_code(record.settings.content):
            raise InputError("the run's study runs code of its own, which an export does not.")
        file = Path(record.settings.folder, NO_FILE)
        study = LoadedStudy(file, {}, self._device, out=self._folder.path, content=record.settings.content)
        for key, value in study.inputs().items():
            if key.startswith(_SCORING_INPUTS) and record.inputs.get(key) != value:
                raise InputError(f"the run's data has changed since the search ({key}).")
        return study


def _runs_code(content: object) -> bool:
    if isinstance(content, list):
        return any(map(_runs_code, content))
    if not isinstance(content, Mapping):
        return False
    return any(
        (key.lower() in _CODE_KEYS and value)
        or (key.lower() == "normalizer" and ":" in str(value))
        or _runs_code(value)
        for key, value in content.items()
    )
