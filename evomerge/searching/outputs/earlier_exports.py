"""Which files of a run are as they were exported, if its `best/` has a record that lists none."""

from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.destination import RECORD_NAME
from evomerge.checkpoints.views import as_companion
from evomerge.checkpoints.writer import ledger_of
from evomerge.config.documents import format_yaml
from evomerge.files import hash_file, hash_values, read_json
from evomerge.ledger import Ledger
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord


def earlier_ledger(folder: RunFolder, record: RunRecord, reference: Checkpoint, merge: Checkpoint) -> Ledger:
    """That of `best/`, from what else the run knows. `best.yaml` is added to the run's own, if it is unchanged."""
    best = folder.best_model
    recipe = read_json(best / RECORD_NAME)["recipe"]
    is_as_exported = hash_values(recipe) == record.exported
    if not is_as_exported:
        return Ledger(best, best / RECORD_NAME)
    if _holds(folder.best_recipe, format_yaml(recipe).encode()):
        folder.ledger.note({folder.best_recipe.name: hash_file(folder.best_recipe)})
    copies = [*reference.companions().items(), *(("config.json", as_companion(m.config)) for m in (reference, merge))]
    unchanged = {name: hash_file(best / name) for name, content in copies if _holds(best / name, content)}
    return ledger_of(best, record.exported_weights | unchanged)


def _holds(file: Path, content: Path | bytes) -> bool:
    return file.is_file() and file.read_bytes() == (content if isinstance(content, bytes) else content.read_bytes())
