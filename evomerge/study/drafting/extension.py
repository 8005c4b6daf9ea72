"""The study that adds models to an earlier run's winner."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evomerge.checkpoints.sources import locate
from evomerge.config.documents import NO_FILE, lower_keys
from evomerge.errors import InputError
from evomerge.store.run_record import RunRecord
from evomerge.study.drafting.draft import as_text
from evomerge.study.drafting.naming import Entries, parse_entries
from evomerge.study.earlier_runs import EARLIER_LIMIT, EarlierRun
from evomerge.study.space import BASE

EARLIER = "the earlier winner"

_GUARD = {"weight": 0, "max_regression": EARLIER_LIMIT}


def place_of(run: EarlierRun) -> Path:
    """Where such a study stands. The paths in the settings that it takes over start there."""
    record = run.record
    return Path(record.settings.folder if record.settings else Path(record.study or ".").parent, NO_FILE)


def base_of(run: EarlierRun) -> str:
    base = run.record.models[BASE]
    try:
        return locate(base, [Path.cwd()])
    except InputError:
        raise InputError(
            f"the base of {run.folder.path} is no longer at {base}. Say where it is, with --base."
        ) from None


def extending(run: EarlierRun, draft: Mapping[str, Any], languages: Entries) -> dict[str, Any]:
    """`draft` has the new models and data. A domain that the run had too is a guard, unless a model has its name.

    Such a domain is scored as it was, but for a language that `languages` gives it by name.
    """
    content = as_text(draft, None)
    models, domains = content["models"], content["domains"]
    if EARLIER in models:
        raise InputError(f"--model: the name '{EARLIER}' is taken. Choose another.")
    old = [name for name in domains if name in run.domains and name not in models]
    new = [name for name, sets in domains.items() if name not in old and _has_dev(sets)]
    if not new:
        raise InputError("--data has no dev set of a new domain. Add one, or give it the new model's name.")
    named = dict(parse_entries(languages, "--language"))
    for name in domains.keys() & run.domains.keys():
        earlier = {key: value for key, value in run.domains[name].items() if value}
        domains[name] |= earlier | ({"language": named[name]} if name in named else {})
    guards = [name for name in old if _has_dev(domains[name])]
    for name in guards:
        domains[name] |= _GUARD
    parents = {name: {"path": path, "domains": new if len(models) == 1 else None} for name, path in models.items()}
    winner = {EARLIER: {"path": str(run.folder.path.resolve()), "domains": guards}}
    return {**content, **_settings_of(run), "models": winner | parents}


def _has_dev(sets: Mapping[str, Any]) -> bool:
    return bool(sets.keys() & {"dev", "data"})


def _settings_of(run: EarlierRun) -> dict[str, Any]:
    inputs = run.record.inputs
    written = run.record.settings.content if run.record.settings else {}
    return {
        "out_dtype": inputs.get("out_dtype"),
        "adapter": inputs.get("adapter"),
        "plugins": written.get("plugins"),
        "evaluator": written.get("evaluator") or _section(run.record, "evaluator"),
        "space": {"modules": inputs.get("space.modules")},
        "search": {
            key: lower_keys(written.get("search") or {}).get(key) for key in ("sample", "screening", "directions")
        },
    }


def _section(record: RunRecord, name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in record.inputs.items() if key.startswith(f"{name}.")}
