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

from evomerge.documents import Mistake
from evomerge.errors import InputError, suggest
from evomerge.files import find_path, hash_file
from evomerge.plugins import PythonFile
from evomerge.schemas import Described, choice, matching

Normalizer = Callable[[str], str]


def plain(text: str) -> str:
    """NFKC and lower case, with punctuation and symbols as spaces. Combining marks stay: in Hindi they are vowels."""
    folded = unicodedata.normalize("NFKC", text).lower()
    return none(folded.translate({ord(sign): " " for sign in set(folded) if unicodedata.category(sign)[0] in "PS"}))


def none(text: str) -> str:
    """Only white space is evened out, since jiwer does not split words at a lone tab."""
    return " ".join(text.split())


def english(text: str) -> str:
    return none(_whispers("english", "EnglishTextNormalizer")(text))


def basic(text: str) -> str:
    return none(_whispers("basic", "BasicTextNormalizer")(text))


@cache
def _whispers(module: str, name: str) -> Normalizer:
    return getattr(import_module(f"whisper_normalizer.{module}"), name)()


NORMALIZERS: dict[str, Normalizer] = {"plain": plain, "english": english, "basic": basic, "none": none}


def _check_name(name: str) -> str:
    if name.lower() in NORMALIZERS:
        return name.lower()
    if not (":" in name and name.rpartition(":")[2].isidentifier()):
        remedy = f"{suggest(name, NORMALIZERS)} Write your own as FILE.py:FUNCTION."
        raise Mistake(f"unknown normalizer '{name}'. {remedy}")
    return name


NormalizerName = Annotated[
    str, AfterValidator(_check_name), Described(lambda: {"anyOf": [choice(list(NORMALIZERS)), matching(":[^:/ ]+$")]})
]


@dataclass(frozen=True)
class OwnNormalizer:
    name: str
    function: Callable[[str], object]
    version: str
    """A hash of the file that defines it."""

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
    return OwnNormalizer(name, function, hash_file(Path(file)) if file else "")
