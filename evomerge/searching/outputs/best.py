"""A run's `best/` and `best.yaml`."""

import logging
import shutil

from evomerge.building.model_card import Scores, model_card
from evomerge.building.provenance import named_models
from evomerge.building.publishing import publish
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.destination import CARD_NAME, Destination
from evomerge.checkpoints.earlier_records import predates_ledgers
from evomerge.checkpoints.writer import ledger_of
from evomerge.config.documents import format_yaml
from evomerge.files import hash_values, staged
from evomerge.merging.merged import MergedCheckpoint
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.searching.leaderboard import Finalist
from evomerge.searching.outputs.card_scores import card_scores
from evomerge.searching.outputs.earlier_exports import earlier_ledger
from evomerge.searching.outputs.export import as_scored, standalone
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunWriter
from evomerge.store.summary import Summary
from evomerge.study.loaded import LoadedStudy
from evomerge.tensors.keeping import release_free_pages

_log = logging.getLogger("evomerge")

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".nemo")
_PROVISIONAL = (
    "This is trial 0 of a search, and is provisional. It beat the base on a small sample of dev. It has not been "
    "scored on all of dev, so it may break a guard."
)


class BestExport:
    """Keeps the leader of a search exported. While the leader stays the same, the user's edits stay in place."""

    def __init__(self, study: LoadedStudy, folder: RunFolder, writer: RunWriter) -> None:
        self._study = study
        self._folder = folder
        self._writer = writer
        self._merge: MergedCheckpoint | None = None
        """The last that was written. An adapter's card would have to compute all its layers again."""

    def export(self, leader: Candidate, refitted_trial: int | None = None) -> None:
        folder = self._folder
        recipe = self._standalone(leader, refitted_trial)
        key = hash_values(recipe.content())
        if self._writer.record.exported != key or not self._has_exported_weights():
            self._writer.set_exported(key, self._replace_model(leader, recipe))
        if not folder.best_recipe.exists():
            folder.ledger.write_text(folder.best_recipe, format_yaml(recipe.content()))

    def update_card(self, leader: Finalist, summary: Summary) -> None:
        """`best/` is written with a card that has no scores, and gets them as they come."""
        scores = card_scores(summary, self._writer.record, leader.trial, leader.refitted)
        recipe = self._standalone(leader.candidate, leader.refitted_trial)
        is_exported = self._writer.record.exported == hash_values(recipe.content())
        if is_exported and not self._write_card(leader.candidate, recipe, scores) and summary.complete:
            _log.warning(
                f"{self._folder.best_model} has been edited, so the scores in its {CARD_NAME} are not updated."
            )

    def export_provisionally(self, first: Candidate) -> None:
        self.export(first)
        self._write_card(first, self._standalone(first, None), Scores([_PROVISIONAL]))

    def _write_card(self, exported: Candidate, recipe: Recipe, scores: Scores) -> bool:
        """Unless the user has edited it. Returns whether it was written."""
        best = self._folder.best_model
        ledger, card = ledger_of(best), best / CARD_NAME
        if not ledger.is_kept or ledger.would_lose(card):
            return False
        if not (self._merge and self._merge.fingerprint == exported.fingerprint):
            self._merge = self._study.engine.build(exported.recipe)
        ledger.write_text(card, model_card(recipe, self._merge, scores, as_adapter=bool(recipe.adapter)))
        return True

    def _replace_model(self, leader: Candidate, recipe: Recipe) -> dict[str, str]:
        """Returns the hashes of the weight files."""
        study, folder, record = self._study, self._folder, self._writer.record
        best = folder.best_model
        merge = self._merge = study.engine.build(leader.recipe)
        parents: dict[str, Checkpoint] = {
            record.models[name]: study.checkpoints[name] for name in named_models(leader.recipe)
        }
        is_earlier = predates_ledgers(Destination(best))
        with staged(best) as new:
            publish(merge, recipe, parents, new, shown=best)
            release_free_pages()
            study.file_guard.check()
            weights = {name: one for name, one in ledger_of(new).hashes.items() if name.endswith(_WEIGHT_SUFFIXES)}
            ledger = earlier_ledger(folder, record, study.reference, merge) if is_earlier else ledger_of(best)
            is_same_model = weights == record.exported_weights and self._has_exported_weights()
            # While the files are replaced, nothing may claim that they are those of an earlier winner.
            self._writer.set_exported(None, record.exported_weights)
            folder.ledger.vacate(folder.best_recipe)
            if not is_same_model:
                folder.ledger.vacate(folder.summary)
            if is_earlier and is_same_model and ledger.would_lose(best, new):
                shutil.rmtree(new)
                _log.warning(
                    f"{best} may have been edited, so it is left as an earlier evomerge wrote it, with your local "
                    "paths. For a folder to upload, use `evomerge export`."
                )
            else:
                ledger.make_way(best, new)
        return weights

    def _has_exported_weights(self) -> bool:
        return self._folder.has_weights(self._writer.record.exported_weights)

    def _standalone(self, leader: Candidate, refitted_trial: int | None) -> Recipe:
        return as_scored(standalone(leader.recipe, self._writer.record, refitted_trial), leader.fingerprint)
