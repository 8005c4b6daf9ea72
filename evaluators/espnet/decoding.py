"""A study's decoding options, checked against ESPnet's `Speech2Text`, and the building of one."""

import inspect
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from evomerge.checkpoints.formats.espnet_config import CONFIG_NAME, EspnetConfig, format_config, read_config
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.errors import InputError, suggest
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.files import find_path, hash_file, hash_values
from evomerge.limits import BEAM_SIZE
from evomerge.speech.language_codes import own_code

from .toolkit import check_buildable, espnet_module, quietly

_PROGRAMS = {"asr": "bin.asr_inference", "s2t": "bin.s2t_inference", "s2t_ctc": "bin.s2t_inference_ctc"}
_FILES = ("lm_train_config", "lm_file", "ngram_file")
_LANGUAGE = re.compile(r"<(?!(?:asr|eos|na|sop|sos|unk)>)[a-zA-Z][\w-]*>")
"""OWSM's other symbols look alike, and some are the codes of languages too."""

_REFUSED = {
    **dict.fromkeys(
        ("asr_train_config", "asr_model_file", "s2t_train_config", "s2t_model_file", "token_type", "bpemodel"),
        "the reference model and its config.yaml decide it",
    ),
    "device": "it belongs at the top level of the study",
    "dtype": "candidates are decoded in float32",
    **dict.fromkeys(("quantize_asr_model", "quantize_s2t_model"), "a quantised model cannot take on other weights"),
    **dict.fromkeys(("enh_s2t_task", "multi_asr"), "there is one transcript for each clip"),
}


class Decoding:
    """The checked settings with which an ESPnet model is decoded."""

    def __init__(self, config: EspnetConfig, options: EvaluatorOptions) -> None:
        check_buildable(config)
        self._config, self._files, self._tokens = config, config.files(), frozenset(config.tokens)
        self._languages = list(filter(_LANGUAGE.fullmatch, config.tokens))
        given = {key: value for key, value in options.decoding.items() if value is not None}
        if options.beam_size and given.setdefault("beam_size", options.beam_size) != options.beam_size:
            raise InputError("`beam_size` and `decoding.beam_size` differ. Remove one.")
        self._greedy = config.task == "s2t_ctc" and given.get("beam_size", 1) == 1
        if self._greedy:
            given.pop("beam_size", None)
        parameters = _parameters(self._class())
        self._given = {key: self._checked(key, value, parameters, options.folder) for key, value in given.items()}
        if config.task != "s2t_ctc":
            self._fit_ctc_weight()
        self.settings = {key: parameter.default for key, parameter in parameters.items()} | self._given
        """Those that were given, and ESPnet's defaults for the rest."""

        self._check_values()
        self._check_language_model()

    @property
    def digest(self) -> str:
        """Of the files that it reads, wherever they lie, and of the prompt, which calibration uses too."""
        files = self._files | {key: self._given[key] for key in _FILES if key in self._given}
        prompt = [self.settings.get(key) for key in ("lang_sym", "task_sym")]
        return hash_values({name: hash_file(path) for name, path in files.items()}, prompt)

    @property
    def has_plain_beam(self) -> bool:
        """Whether it is ESPnet's usual beam search, with a beam above 1."""
        others = self.settings.get("time_sync"), self.settings.get("partial_ar"), self.settings.get("streaming")
        return self.settings.get("beam_size", 1) > 1 and not any(others) and self._config.get("decoder") != "transducer"

    def language_symbol(self, language: str | None) -> str | None:
        """OWSM's token for it: `<eng>`, or in early versions `<en>`. None for a model that is told no language."""
        if self._config.task == "asr":
            return None
        written = language or self.settings["lang_sym"]
        if symbol := own_code(written, self._languages):
            return symbol
        raise InputError(
            f"{self._config.path} has no token for the language '{written.strip('<>')}'. "
            "Give a `language` that it has one for."
        )

    def build(self, device: str) -> Any:
        """A `Speech2Text` whose model has no weights yet."""
        settings, content = dict(self._given), self._config.pointing_to(self._files) | {"init": None}
        with tempfile.TemporaryDirectory(prefix="evomerge") as scratch, quietly():
            (config := Path(scratch, CONFIG_NAME)).write_bytes(format_config(content))
            if "lm_file" in settings:
                # ESPnet would unpickle the file, and so run any code in it.
                tensors = {name: tensor.clone() for name, tensor in WeightFile(settings["lm_file"]).tensors.items()}
                settings["lm_file"] = Path(scratch, "lm.pth")
                torch.save(tensors, settings["lm_file"])
            try:
                return self._class()(config, device=device, **settings)
            except Exception as error:  # A config can make ESPnet's constructors raise nearly anything.
                raise InputError(
                    f"{self._config.path}: ESPnet cannot build this model with these decoding options "
                    f"({type(error).__name__}: {error}). Check that ESPnet's own inference runs with them."
                ) from None

    def _class(self) -> Any:
        program = espnet_module(_PROGRAMS[self._config.task])
        return program.Speech2TextGreedySearch if self._greedy else program.Speech2Text

    def _checked(self, key: str, value: object, parameters: Mapping[str, inspect.Parameter], folder: Path) -> Any:
        place = f"decoding.{key}"
        if key in _REFUSED:
            raise InputError(f"{place} cannot be set: {_REFUSED[key]}. Remove it.")
        if key not in parameters:
            with_beam = _parameters(espnet_module(_PROGRAMS[self._config.task]).Speech2Text)
            if key in with_beam:
                raise InputError(f"{place} has no effect on greedy decoding. Set `beam_size` above 1, or remove it.")
            remedy = suggest(key, with_beam.keys() - _REFUSED.keys())
            raise InputError(f"{place}: ESPnet's {self._config.task} inference has no such option. {remedy}")
        if key in _FILES:
            if not ((path := find_path(str(value), [folder, *self._config.path.parents])) and path.is_file()):
                raise InputError(f"{place}: there is no file '{value}' (looked from {folder}). Correct the path.")
            return path
        if key == "lang_sym":
            value = own_code(str(value), self._languages) or value
        if key in ("lang_sym", "task_sym"):
            value = f"<{str(value).strip('<>')}>"
            if value not in self._tokens:
                symbols = [token for token in self._config.tokens if token.startswith("<") and token[1:2].isalpha()]
                raise InputError(f"{place}: the model has no token {value}. {suggest(value, symbols)}")
        try:
            return TypeAdapter(parameters[key].annotation).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{place}: {error.errors()[0]['msg']}, not {value!r}.") from None

    def _fit_ctc_weight(self) -> None:
        """A model that was trained on one of its two losses alone has no other head."""
        trained = self._config.get("model_conf", "ctc_weight") if self._config.get("decoder") else 1
        alone = trained in (0, 1) and self._config.get("decoder") != "transducer"
        if alone and self._given.setdefault("ctc_weight", float(trained)) != trained:
            raise InputError(
                f"decoding.ctc_weight: the model has no {'decoder' if trained else 'CTC head'}. Remove it."
            )

    def _check_values(self) -> None:
        if (task := self.settings.get("task_sym")) and task not in self._tokens:
            raise InputError(f"{self._config.path} has no token {task}. Set `decoding.task_sym` to one of its tasks.")
        if not 0 <= self.settings.get("ctc_weight", 0) <= 1:
            raise InputError("decoding.ctc_weight is a share. Give one from 0 to 1.")
        for key in ("beam_size", "nbest"):
            if not 1 <= self.settings.get(key, 1) <= BEAM_SIZE:
                raise InputError(f"decoding.{key} is {self.settings[key]}. Give at least 1, and at most {BEAM_SIZE}.")

    def _check_language_model(self) -> None:
        """ESPnet passes over half a language model in silence, or decodes with random weights."""
        for file, weight in {"lm_file": "lm_weight", "ngram_file": "ngram_weight"}.items():
            if file in self._given and weight not in self._given and not self.settings[weight]:
                raise InputError(f"decoding.{file} has no effect, since `{weight}` is 0 by default. Set it.")
        if "lm_file" not in self._given:
            if "lm_train_config" in self._given:
                raise InputError("decoding.lm_train_config has no weights. Add `lm_file`.")
            return
        weights = self._given["lm_file"]
        config = read_config(self._given.setdefault("lm_train_config", weights.with_name(CONFIG_NAME)))
        check_buildable(config)
        if not (config.get("lm") and all(name.startswith("lm.") for name in WeightFile(weights).tensors)):
            raise InputError(f"decoding.lm_file: {weights} with {config.path} is no ESPnet language model. Name one.")
        if config.tokens != self._config.tokens:
            raise InputError(
                f"decoding.lm_file: {config.path} has another token list than {self._config.path}. "
                "Use a language model that was trained with the recogniser's."
            )


def _parameters(speech2text: type) -> dict[str, inspect.Parameter]:
    """Greedy search has `**kwargs`, with which it ignores what it does not know."""
    return {key: one for key, one in inspect.signature(speech2text).parameters.items() if one.kind != one.VAR_KEYWORD}
