"""Scoring one model, and transcribing with it."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evomerge.api.given import as_paths, as_reference, as_terms
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import Section, blame, lower_keys, read_yaml
from evomerge.errors import InputError
from evomerge.evaluation.counts import MetricName
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import open_normalizer
from evomerge.evaluation.single_model import Evaluation, Transcribed
from evomerge.evaluation.speech_set import SpeechSet, check_stated_language
from evomerge.evaluation.transcription import manifest_rows
from evomerge.files import make_folder
from evomerge.ledger import write_output
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.speech.formats import read_data
from evomerge.speech.source import DataSource
from evomerge.study.file import load_plugins
from evomerge.tensors.device import choose_device

_FIRST_KEY = b'{"data": '


class _Asked(Section):
    """The arguments of `evaluate` that are checked as a study's are."""

    evaluator: EvaluatorOptions = EvaluatorOptions()
    metric: MetricName | None = None


def evaluate(
    model: Any,
    data: Any,
    *,
    data_options: Mapping[str, Any] | None = None,
    language: str | None = None,
    normalizer: str | None = None,
    metric: str | None = None,
    max_new_tokens: int | None = None,
    beam_size: int | None = None,
    evaluator: str | Path | Mapping[str, Any] | None = None,
    reference: str | Path | None = None,
    terms: str | Path | Iterable[str] = (),
    hypotheses: str | Path | None = None,
    overwrite: bool = False,
    worst: int = 0,
    device: str = "auto",
    on_progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score a model or adapter on one or more data sets.

    The model may be a loaded one of Transformers or PEFT. A set may be a `datasets.Dataset`, a DataFrame or a list of
    rows, and several may come as a list or by name.

    `data_options` are keys of a data set, such as `format` or `limit`, and apply to each.
    `evaluator` is that section of a study, or a file that has it; the other arguments override it. `reference`
    supplies the configuration and tokenizer that a bare file or a trainer's checkpoint lacks, and is an adapter's base.
    `terms` is a term list, or its file. `hypotheses` is a JSON Lines file to write.
    `on_progress` gets the utterances done, and their total.
    """
    given = {"normalizer": normalizer, "max_new_tokens": max_new_tokens, "beam_size": beam_size}
    options, usual_reference = _decoding(evaluator, given)
    listed = as_terms(terms)
    chosen = _Asked.parse({"metric": metric}).metric
    normalize = open_normalizer(options.normalizer, Path.cwd() if normalizer else options.folder)
    with as_paths(data) as paths, as_reference(model, reference) as model:
        if not paths:
            raise InputError("there is nothing to score. Name at least one data set.")
        sources = {name: _source(path, data_options or {}) for name, path in paths.items()}
        checkpoint, supplier, decoder = _opened(model, reference or usual_reference(), options, device)
        check_stated_language(language, decoder)
        sets = {name: SpeechSet(source, language, decoder, normalize, terms=listed) for name, source in sources.items()}
        ModelCompatibilityAnalyzer().check(supplier, [checkpoint])
        if hypotheses:
            lists = [Path(source.path) for source in sources.values()]
            _check_output(Path(hypotheses), [*lists, *checkpoint.files, *supplier.files], overwrite)
        decoded = Transcribed(checkpoint, decoder, sets, on_progress)
    if hypotheses:
        write_output(Path(hypotheses), _json_lines(decoded.rows()))
    return decoded.evaluation(chosen, max(worst, 0))


def transcribe(
    model: Any,
    audio: Any,
    out: str | Path | None = None,
    *,
    language: str | None = None,
    max_new_tokens: int | None = None,
    beam_size: int | None = None,
    evaluator: str | Path | Mapping[str, Any] | None = None,
    reference: str | Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
    on_progress: Callable[[int, int], None] | None = None,
) -> list[dict[str, Any]]:
    """Transcribe audio files, folders or data sets. Returns the rows of a manifest, and writes them to `out`.

    The other arguments are those of `evaluate`.
    """
    options, usual_reference = _decoding(evaluator, {"max_new_tokens": max_new_tokens, "beam_size": beam_size})
    with as_paths(audio) as paths, as_reference(model, reference) as model:
        sources = list(map(DataSource.of, paths.values()))
        if not sources:
            raise InputError("there is nothing to transcribe. Name audio files, a folder or a data set.")
        if out:
            _check_manifest(Path(out), [Path(source.path) for source in sources], overwrite)
        utterances = [one for source in sources for one in read_data(source, language, labelled=False)]
        checkpoint, supplier, decoder = _opened(model, reference or usual_reference(), options, device)
        ModelCompatibilityAnalyzer().check(supplier, [checkpoint])
        rows = list(manifest_rows(checkpoint, decoder, utterances, on_progress))
    if out:
        write_output(Path(out), _json_lines(rows))
    return rows


def _json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _decoding(
    evaluator: str | Path | Mapping[str, Any] | None, given: Mapping[str, object]
) -> tuple[EvaluatorOptions, Callable[[], str | None]]:
    """With a way to find the reference model that they imply."""
    study = Path(evaluator) if isinstance(evaluator, str | Path) else None
    content = lower_keys(read_yaml(study)) if study else {"evaluator": evaluator}
    options = _options(content, study, given)
    return options, lambda: _reference_of(content, study) if study and options.command else None


def _opened(
    model: str | Path, reference: str | Path | None, options: EvaluatorOptions, device: str
) -> tuple[Checkpoint, Checkpoint, Evaluator]:
    """The model, the one that supplies its configuration and tokenizer, and their evaluator."""
    load = ModelLoader(str(reference) if reference else None)
    checkpoint = load(str(model))
    supplier = load(str(reference or model))
    return checkpoint, supplier, open_evaluator(supplier, options, choose_device(device))


def _source(written: str | Path, options: Mapping[str, Any]) -> DataSource:
    given = {key: value for key, value in options.items() if value is not None}
    return DataSource.of(given | DataSource.of(written).model_dump(exclude_unset=True))


def _options(content: object, file: Path | None, given: Mapping[str, object]) -> EvaluatorOptions:
    if not (isinstance(content, Mapping) and "evaluator" in content):
        raise InputError(f"{file} has no `evaluator:` section. Name a study that has one, or leave this out.")
    if file:
        load_plugins(content, file)
    written = _Asked.parse({"evaluator": content["evaluator"]}, file).evaluator.model_dump()
    options = EvaluatorOptions.parse(written | {key: value for key, value in given.items() if value is not None})
    return options.seen_from(file.parent) if file else options


def _reference_of(content: Mapping[str, object], study: Path) -> str | None:
    """A command is given a model in the format of its study's reference, whatever format the model is stored in."""
    for key in ("reference", "base_model"):
        if content.get(key):
            with blame(study, key):
                return locate(str(content[key]), [study.parent])
    return None


def _check_output(path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if path.is_dir() or path.resolve() in [file.resolve() for file in inputs]:
        raise InputError(f"{path} is a folder or an input. Name a new file for the hypotheses.")
    if path.exists() and not _begins_as_hypotheses(path):
        raise InputError(f"{path} exists, and is not a file of hypotheses. Name a new file.")
    _check_writable(path, overwrite)


def _check_manifest(path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if path.suffix.lower() not in (".jsonl", ".json") or path.is_dir():
        raise InputError(f"--out {path}: a manifest is a file of JSON Lines. End its name in .jsonl.")
    if path.resolve() in [file.resolve() for file in inputs]:
        raise InputError(f"{path} is an input. Name a new file.")
    _check_writable(path, overwrite)


def _check_writable(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Name a new file, or replace it with --overwrite.")
    make_folder(path.parent)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent}: cannot write here. Choose another place.")


def _begins_as_hypotheses(path: Path) -> bool:
    """Any other file may be one that a set or a study needs. One of these that was edited is set aside, not lost."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _FIRST_KEY.startswith(file.read(len(_FIRST_KEY)))
