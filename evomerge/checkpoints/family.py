"""The description of a model family, and how a model's own is found."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import field, fields, replace
from functools import cache, lru_cache, reduce
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict
from pydantic.dataclasses import dataclass

from evomerge.checkpoints import families
from evomerge.errors import InputError

if TYPE_CHECKING:
    from evomerge.checkpoints.checkpoint import Checkpoint

_Patterns = tuple[Annotated[str, AfterValidator(lambda pattern: re.compile(pattern).pattern)], ...]
"""Regular expressions, which are sought anywhere in a tensor's name."""

Companions = Mapping[str, Path | bytes]
"""The files beside a model's weights and config, by name: a file to copy, or its content."""

Origins = Sequence[tuple["Checkpoint", int]]
"""For each layer of a new stack, the model that it comes from and its number there."""


@dataclass(frozen=True)
class Prompt:
    """The language and task that a model's own files force on its decoder."""

    language: str | None = None
    """Its token, such as `<|fr|>`. None if the model detects it."""

    task: str = "transcribe"
    spelling: str | None = field(default=None, compare=False)
    """The language as a generation config wrote it."""


@dataclass(frozen=True, eq=False, kw_only=True, config=ConfigDict(extra="forbid"))
class Family:
    """What sets some kinds of model apart. Its tuples and tables add to those of the common families."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type` in its models' `config.json`."""

    is_common: bool = False
    """Whether its tuples and tables hold for every model, as its tensors occur in bare files or within other models."""

    transcribes: bool = False
    """Whether its models recognise speech, whatever their `architectures`."""

    is_ctc_encoder: bool = False
    """Whether a model is an audio encoder, on which a fine-tune may put a CTC head with a vocabulary of its own."""

    is_transposed: bool | None = None
    """Whether its matrices are stored as (inputs, outputs). None if that is not known."""

    modules: Mapping[str, str] = field(default_factory=dict)
    """The module for a part of a name. The first such part of the name counts."""

    module_patterns: Mapping[str, str] = field(default_factory=dict)
    """As `modules`, for regular expressions that match a whole part. They do not apply to recipes of format 1."""

    roles: Mapping[str, _Patterns] = field(default_factory=dict)
    """Patterns for `norm`, `cross_attention`, `attention`, `mlp` and `embedding`. The first role to match counts."""

    stacks: _Patterns = ()
    """Patterns of the lists of layers that neither a usual name nor a repeated block reveals."""

    inputs: _Patterns = ()
    """Patterns of the tensors that come before the layers."""

    inputs_unless: Mapping[str, _Patterns] = field(default_factory=dict)
    """More of them, for the models in whose config a key is false."""

    statistics: _Patterns = ()
    """Patterns of the tensors that are measured or fixed, and so are not merged."""

    training_aids: _Patterns = ()
    """Patterns of the tensors that transcription does not use, and that a file may lack."""

    output_layers: tuple[str, ...] = ()
    """The last names of the layers that give the logits, and may be tied to the token embedding."""

    token_layers: tuple[str, ...] = ()
    """The last names of the other layers that have a row for each token."""

    ties: Mapping[str, str] = field(default_factory=dict)
    """Names that some files hold and others leave out, each with the tensor that it then equals."""

    tie_signs: Mapping[str, str] = field(default_factory=dict)
    """For such a name, a prefix of other names which shows that it stands for its tied tensor where that is missing."""

    ctc_head: _Patterns = ()
    """Patterns of the tensors that are trained for one CTC vocabulary."""

    ctc_signs: _Patterns = ()
    """Patterns that must all occur in a model for `ctc_head` to be its module `ctc`."""

    feed_forward: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The second matrix of a feed-forward block, with the first ones."""

    feed_forward_keys: tuple[str, ...] = ()
    """The config's keys for the width of those blocks."""

    depth_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The config's keys for the number of layers in each module."""

    front_end_keys: tuple[str, ...] = ()
    """The config's keys for the audio features, in which merged models must agree."""

    fixed_keys: tuple[str, ...] = ()
    """Its other keys in which they must agree."""

    head_adapter_keys: tuple[str, ...] = ()
    """Its keys that add layers to the CTC head."""

    token_spellings: Mapping[str, str] = field(default_factory=dict)
    """The standard spelling of tokens that its tokenizers spell in several ways."""

    implied_tokens: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The tokens that follow the last other one. They are known by their ids, so a tokenizer need not list them."""

    own_adapter_key: str | None = None
    """The config's key that says whether an adapter beside the weights is a part of the model."""

    instruction: str = "Transcribe the speech."
    """What a speech LLM is asked, unless its processor has a request of its own."""

    def own_prompt(self, model: "Checkpoint", reference: "Checkpoint") -> Prompt | None:
        """None if the model's files state none."""
        return None

    def prompted(self, model: "Checkpoint", prompt: Prompt, language: str | None = None) -> "Checkpoint":
        """The model with files that force this prompt, in the `language` that a recipe may name."""
        if language:
            raise InputError(f"{model.label} is of a kind that cannot force a `language`. Remove that.")
        return model

    def in_language_of(self, model: "Checkpoint", reference: "Checkpoint") -> "Checkpoint":
        """A model with a CTC head for each language, under the head for the reference's."""
        return model

    def restacked_files(self, files: Companions, modules: Sequence[str], origins: Origins) -> Companions:
        """The companion files, once the stack in `modules` has the layers of `origins`."""
        return files

    def merged_files(self, merge: "Checkpoint", files: Companions) -> Companions:
        """The companion files of a merge, given those of its reference."""
        return files

    def exported(self, config: Mapping[str, Any], files: Companions) -> tuple[Mapping[str, Any], Companions]:
        """The config and the companion files as they are written to a folder."""
        return config, files

    def _extending(self, other: "Family") -> Self:
        names = (own.name for own in fields(Family) if own.name != "model_types")
        return replace(self, **{name: _joined(getattr(other, name), getattr(self, name)) for name in names})


@lru_cache(maxsize=2**16)
def matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


@cache
def family_of(model_type: str | None = None) -> Family:
    """With the common families' rules in it. Those are all that a bare file or an unknown type gets."""
    owners = {name: family for name, family in known_families().items() if model_type in family.model_types}
    if len(owners) > 1:
        raise InputError(f"the families {' and '.join(owners)} both describe {model_type}. Uninstall one plug-in.")
    common = [family for family in known_families().values() if family.is_common]
    return reduce(Family._extending, reversed(common), next(iter(owners.values()), Family()))


@cache
def for_format(family: Family, format: int) -> Family:
    """As a recipe of this format knows it."""
    return family if format > 1 else replace(family, module_patterns={})


@cache
def known_families() -> dict[str, Family]:
    """The `FAMILY` of each module in `families`, the generic one first, and then those of installed plug-ins."""
    names = sorted((module.name for module in pkgutil.iter_modules(families.__path__)), key="generic".__ne__)
    found = {name: import_module(f"{families.__name__}.{name}").FAMILY for name in names}
    for entry in sorted(entry_points(group="evomerge.families"), key=lambda entry: entry.name):
        try:
            family = entry.load()
            if not isinstance(family, Family):
                raise TypeError("it is not an instance of `evomerge.Family`")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the family '{entry.name}' fails to load ({cause}). Mend it, or uninstall it.") from None
        found[entry.value] = family
    return found


def _joined(common: Any, own: Any) -> Any:
    """Tuples and tables hold the entries of both, and any other value is the family's own."""
    if isinstance(common, tuple):
        return tuple(dict.fromkeys((*common, *own)))
    if isinstance(common, Mapping):
        return {**common, **{key: _joined(common.get(key), value) for key, value in own.items()}}
    return own
