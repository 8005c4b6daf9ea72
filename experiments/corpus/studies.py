"""Read a study so that it can be rewritten in another folder, and write studies and manifests."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evomerge.config.documents import format_yaml, read_yaml
from evomerge.speech.formats import read_data
from evomerge.speech.utterance import Utterance

Study = dict[str, Any]


def read_study(file: Path) -> Study:
    """With its paths made absolute."""
    study = read_yaml(file)
    for key in study.keys() & {"base_model", "reference", "models", "baselines"}:
        study[key] = _anchored(study[key], file.parent)
    for domain in study["domains"].values():
        for split in domain.keys() & {"dev", "test", "train"}:
            domain[split] = _anchored(domain[split], file.parent)
    return study


def train_sets(study: Study) -> dict[str, list[Utterance]]:
    """The `train.jsonl` beside each dev set. Guarded domains are left to the base model, unless all are guarded."""
    domains = {name: domain for name, domain in study["domains"].items() if domain.get("dev")}
    unguarded = {name: domain for name, domain in domains.items() if domain.get("max_regression") is None}
    return {
        name: read_data(Path(domain["dev"]).with_name("train.jsonl"), domain.get("language"))
        for name, domain in (unguarded or domains).items()
    }


def write_study(folder: Path, study: Study) -> None:
    (folder / "study.yaml").write_text(format_yaml(study), encoding="utf-8")
    print(f"Wrote {folder / 'study.yaml'}")


def manifest_row(clip: Utterance) -> dict[str, Any]:
    row = {"audio_filepath": str(clip.audio), "text": clip.text, "lang": clip.language, "speaker": clip.speaker}
    if clip.offset or clip.duration:
        row |= {"offset": clip.offset, "duration": clip.duration}
    return {key: value for key, value in row.items() if value is not None}


def write_manifest(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def _anchored(value: Any, folder: Path) -> Any:
    """Strings that name nothing in the folder, such as hub ids, stay as they are."""
    if isinstance(value, dict):
        return {key: _anchored(item, folder) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if (folder / value).exists():
        return str((folder / value).resolve())
    base, plus, adapter = value.partition("+")
    return f"{_anchored(base, folder)}+{_anchored(adapter, folder)}" if plus else value
