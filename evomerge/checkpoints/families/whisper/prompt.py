"""The language and task that a Whisper's configs give Transformers' `generate` when its caller names none."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import Prompt
from evomerge.checkpoints.prompts import DETECTED, prompt_of
from evomerge.checkpoints.views import View, as_companion, read_companion
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError
from evomerge.speech.language_codes import own_code

GENERATION = "generation_config.json"
PROMPT_KEYS = ("language", "task", "forced_decoder_ids")

_FORCED = "forced_decoder_ids"
_LANGUAGE_TOKEN = re.compile(r"<\|[a-z]{2,3}\|>")


class _Settings(BaseModel):
    """The keys of a generation config that decide the prompt."""

    language: str | list[str] | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    is_multilingual: bool | None = None


def in_language(prompt: Prompt, language: str, model: Checkpoint) -> Prompt:
    """With the language that a recipe names."""
    if language.lower() == DETECTED:
        return Prompt(None, prompt.task)
    token = own_code(language, _languages(model))
    if not token:
        raise InputError(
            f"{model.label} has no token for the language '{language}'. Correct `language`, or write `{DETECTED}`."
        )
    return Prompt(token, prompt.task)


def prompted(model: Checkpoint, prompt: Prompt) -> Checkpoint:
    """With configs by which `generate` decodes as the evaluator does, from this prompt. Such files keep their bytes."""
    files, config = dict(model.companions()), dict(model.config)
    original = read_companion(files, GENERATION)
    # Under this flag, Transformers discards the keys that only Whisper has.
    generation = {key: value for key, value in original.items() if not (key == "_from_model_config" and value)}
    if original and not (generation.get("max_length") or generation.get("max_new_tokens")):
        generation["max_length"] = config.get("max_target_positions", 448)  # Transformers would stop after 20 tokens.
    settings = _settings(model, generation)
    if settings.is_multilingual is False:
        generation = {key: value for key, value in generation.items() if key not in ("language", "task")}
    elif settings.lang_to_id and settings.task_to_id:
        prompt = prompt if prompt.language in settings.lang_to_id else Prompt(None, prompt.task)
        if _stated(settings, _named(settings)) != prompt:
            config.pop(_FORCED, None)
            generation = {key: value for key, value in generation.items() if key not in PROMPT_KEYS}
            generation["task"] = prompt.task
            if prompt.language:
                generation["language"] = prompt.spelling or prompt.language
    elif prompt != prompt_of(model, model):
        # Without the tables of languages and tasks, `generate` takes a prompt only as ids.
        rows: dict[str | None, int] = {token: row for row, token in read_vocabulary(model).items()}
        ids = [rows.get(token) for token in (prompt.language, f"<|{prompt.task}|>", "<|notimestamps|>")]
        config[_FORCED] = None if None in ids else [[place, row] for place, row in enumerate(ids, 1)]
        generation = {key: value for key, value in generation.items() if key not in PROMPT_KEYS}
    if generation != original:
        files[GENERATION] = as_companion(generation)
    return View(model, config, files)


def own_prompt(model: Checkpoint, reference: Checkpoint) -> Prompt | None:
    """None if its files say nothing."""
    generation = read_companion(model.companions(), GENERATION) if model.folder else {}
    older = model.config.get(_FORCED)
    # OpenAI's config.json names English, and fine-tunes in any language inherit that.
    if not generation and model is not reference and older in (None, reference.config.get(_FORCED)):
        return None
    settings = _settings(model, generation | ({_FORCED: older} if generation.get(_FORCED) is None else {}))
    if settings.is_multilingual is False or not (settings.language or settings.task or settings.forced_decoder_ids):
        return Prompt()
    names = _named(settings) or _named(_settings_of(reference)) or read_vocabulary(model) or read_vocabulary(reference)
    if stated := _stated(settings, names):
        return stated
    return Prompt(_forced_language(settings, names))


def _stated(settings: _Settings, names: Mapping[int, str]) -> Prompt | None:
    """None if `generate` would have no task in its prompt. `language` and `task` both set the forced ids aside."""
    if settings.language or settings.task:
        written = settings.language if isinstance(settings.language, str) else None
        token = own_code(written, settings.lang_to_id or _among(names)) if written else None
        return Prompt(token or written, settings.task or "transcribe", written)
    task = names.get(dict(settings.forced_decoder_ids or ()).get(2) or -1)
    if task not in ("<|transcribe|>", "<|translate|>"):
        return None
    return Prompt(_forced_language(settings, names), task.strip("<|>"))


def _forced_language(settings: _Settings, names: Mapping[int, str]) -> str | None:
    token = names.get(dict(settings.forced_decoder_ids or ()).get(1) or -1)
    return token if token in (settings.lang_to_id or _among(names)) else None


def _named(settings: _Settings) -> dict[int, str]:
    """The tokens of languages and tasks, by id."""
    tasks = {row: f"<|{task}|>" for task, row in (settings.task_to_id or {}).items()}
    return {row: token for token, row in (settings.lang_to_id or {}).items()} | tasks


def _languages(model: Checkpoint) -> list[str]:
    settings = _settings_of(model)
    if settings.is_multilingual is False:
        return ["<|en|>"]
    return list(settings.lang_to_id or _among(read_vocabulary(model)))


def _among(names: Mapping[int, str]) -> list[str]:
    return list(filter(_LANGUAGE_TOKEN.fullmatch, names.values()))


def _settings_of(model: Checkpoint) -> _Settings:
    return _settings(model, read_companion(model.companions(), GENERATION))


def _settings(model: Checkpoint, content: Mapping[str, Any]) -> _Settings:
    try:
        return _Settings.model_validate(content)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(
            f"{model.label}: `{error['loc'][0]}` in its configuration is not valid ({error['msg']}). Restore the file."
        ) from None
