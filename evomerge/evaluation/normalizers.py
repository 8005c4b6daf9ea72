"""What is done to references and hypotheses before errors are counted."""

import inspect
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from evomerge.config.documents import FieldError
from evomerge.config.plugins import PythonFile, code_version
from evomerge.config.schemas import Described, choice, matching
from evomerge.errors import InputError, suggest
from evomerge.evaluation.markup import unescaped, visible, without_markers
from evomerge.evaluation.orthography import folded, respelt
from evomerge.files import find_path, hash_file

Normalizer = Callable[[str], str]

_APOSTROPHES = "\u02bb\u02bc"
"""Letters to Unicode, but Ukrainian and Uzbek are as often typed with punctuation in their place."""


def plain(text: str, language: str | None = None) -> str:
    """The spoken words, in lower case. Marks that are not optional stay: in Hindi they are vowels."""
    return none(folded(" ".join(_words(text)), language))


def _words(text: str) -> list[str]:
    spoken = without_markers(unicodedata.normalize("NFKC", visible(unescaped(text))))
    signs = [sign for sign in set(spoken) if unicodedata.category(sign)[0] in "PS" or sign in _APOSTROPHES]
    return spoken.translate(dict.fromkeys(map(ord, signs), " ")).split()


def normalize_reference(text: str, normalize: Normalizer, language: str | None) -> str:
    return plain(text, language) if normalize is plain else normalize(text)


def normalize_pair(reference: str, hypothesis: str, normalize: Normalizer, language: str | None) -> tuple[str, str]:
    """As they are compared. The reference comes out the same whatever the hypothesis is."""
    if normalize is not plain:
        return normalize(reference), normalize(hypothesis)
    words = respelt(_words(hypothesis), _words(reference), language)
    return plain(reference, language), none(folded(" ".join(words), language))


def none(text: str) -> str:
    """Only white space is evened out, since jiwer does not split words at a lone tab."""
    return " ".join(text.split())


def english(text: str) -> str:
    return none(_whispers("english", "EnglishTextNormalizer")(visible(text)))


def basic(text: str) -> str:
    return none(_whispers("basic", "BasicTextNormalizer")(visible(text)))


@cache
def _whispers(module: str, name: str) -> Normalizer:
    return getattr(import_module(f"whisper_normalizer.{module}"), name)()


NORMALIZERS: dict[str, Normalizer] = {"plain": plain, "english": english, "basic": basic, "none": none}


def _check_name(name: str) -> str:
    if name.lower() in NORMALIZERS:
        return name.lower()
    if not (":" in name and name.rpartition(":")[2].isidentifier()):
        remedy = f"{suggest(name, NORMALIZERS)} Write your own as FILE.py:FUNCTION."
        raise FieldError(f"unknown normalizer '{name}'. {remedy}")
    return name


NormalizerName = Annotated[
    str, AfterValidator(_check_name), Described(lambda: {"anyOf": [choice(list(NORMALIZERS)), matching(":[^:/ ]+$")]})
]


@dataclass(frozen=True)
class OwnNormalizer:
    """A user's function as a normalizer. `version` is a hash of its file, and of what that imports."""

    name: str
    function: Callable[[str], object]
    version: str

    def __call__(self, text: str) -> str:
        try:
            result = self.function(text)
        except Exception as error:
            raise InputError(f"{self.name} fails on {text!r:.80} ({type(error).__name__}: {error}).") from None
        if not isinstance(result, str):
            raise InputError(f"{self.name} returns {result!r:.40} for {text!r:.80}. Have it return a string.")
        return none(result)


def open_normalizer(name: str, folder: Path) -> Normalizer:
    """One of ours, `FILE.py:FUNCTION` from `folder`, or `MODULE:FUNCTION`. The last two run the user's code."""
    if name in NORMALIZERS:
        return NORMALIZERS[name]
    place, _, attribute = name.rpartition(":")
    if place.lower().endswith(".py"):
        module = PythonFile.read(find_path(place, [folder]) or folder / place).run()
    else:
        try:
            module = import_module(place)
        except Exception as error:
            raise InputError(f"'{place}' cannot be imported ({error}). Install it, or name a .py file.") from None
    if not callable(function := getattr(module, attribute, None)) or inspect.isclass(function):
        own = [key for key, value in vars(module).items() if inspect.isroutine(value)]
        raise InputError(f"{place} has no function '{attribute}'. {suggest(attribute, own) if own else 'Define it.'}")
    file = getattr(module, "__file__", None)
    return OwnNormalizer(name, function, code_version(module, alone=hash_file(Path(file)) if file else ""))
