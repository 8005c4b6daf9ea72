"""The plug-in point at which weights and audio become text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeVar, runtime_checkable

from pydantic import Field, PositiveInt, PrivateAttr, field_validator

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.documents import FieldError, Section
from evomerge.config.plugins import EVALUATORS, Plugin, check_attributes, load_plugin, plugin_names
from evomerge.config.schemas import Described, choice
from evomerge.errors import InputError
from evomerge.evaluation.normalizers import NormalizerName
from evomerge.limits import BEAM_SIZE, COMMAND_SECONDS
from evomerge.speech.audio import Waveform

_Item = TypeVar("_Item")

EXPECTED = "expected-errors"
_GENERAL = "transformers"
"""The evaluator that is asked last, since it accepts what others are made for."""


def in_batches(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class EvaluatorOptions(Section):
    """The `evaluator` section of a study."""

    unsupported: ClassVar[Mapping[str, str]] = {"device": "Move it to the top level of the study."}

    kind: Annotated[str, Described(lambda: choice(plugin_names(EVALUATORS)))] | None = None
    """By default `command` if there is one, else that which suits the reference model."""

    normalizer: NormalizerName = "plain"
    """What is done to both texts before errors are counted."""

    max_new_tokens: PositiveInt | None = None
    """The longest transcript, in tokens. By default the model's limit."""

    beam_size: Annotated[int, Field(gt=0, le=BEAM_SIZE)] | None = None
    """For finalists and reported figures."""

    decoding: dict[str, Any] = Field(default_factory=dict)
    """Passed through to the toolkit's decoder."""

    prompt: str | None = None
    """What a speech LLM is asked. `{language}` stands for the name of the clip's language."""

    trust_remote_code: bool | None = None
    """Whether the Python files in the reference model's repository may be run."""

    command: Annotated[list[str], Field(min_length=1)] | None = None
    """Your own decoder and its arguments, among them '{model}', '{utterances}' and '{output}'."""

    timeout: Annotated[float, Field(gt=0, le=COMMAND_SECONDS)] | None = None
    """In seconds, for one call of the command."""

    sample_rate: Annotated[int, Field(ge=4000, le=192000)] | None = None
    """In hertz, of the audio that the command gets. By default 16000."""

    longest_clip: Annotated[float, Field(ge=1)] | None = None
    """In seconds. Longer clips are decoded in pieces, cut at pauses."""

    _folder: Path | None = PrivateAttr(None)

    @field_validator("command", mode="before")
    @classmethod
    def _check_command(cls, command: object) -> object:
        if isinstance(command, str):
            raise FieldError(
                "no shell reads it. Write the program and its arguments as a list: [python, decode.py, ...]."
            )
        return command

    @property
    def folder(self) -> Path:
        """Where relative paths in these options start."""
        return self._folder or Path.cwd()

    def seen_from(self, folder: Path) -> Self:
        located = self.model_copy()
        located._folder = folder.resolve()
        return located


@dataclass(frozen=True)
class Transcript:
    """A model's hypothesis for one clip."""

    text: str
    tokens: tuple[int, ...] = ()
    """Handed back later as a draft."""


class Evaluator(Plugin):
    """Turns a model's weights and audio into text.

    It is made once, to check and prepare data, and a pickled copy goes to each worker to load and transcribe.
    Files that a worker will read must be held as `Path`s, which on a cluster point to the node's copies.
    """

    plugin_group = EVALUATORS

    takes: ClassVar[tuple[str, ...]] = ()
    """The options that it understands, beside `kind` and `normalizer`. Others are refused."""

    sample_rate: int
    longest_clip: float
    """In seconds, and may be infinite. It is given longer clips in pieces."""

    batch_size: int
    """Fixed for a device, so that which utterances are decoded together does not depend on the workers."""

    slow_to_start: bool = False
    """Whether every call has a high fixed cost. If so, it gets batches that are as full as can be."""

    time_limit: float = 0
    """The seconds after which it gives up on a batch by itself, or 0 if it never does."""

    fingerprint: str
    """A hash of whatever, apart from weights, audio and options, decides its transcripts."""

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        """Raise InputError if the reference lacks something that decoding needs. Load no weights."""

    @staticmethod
    def accepts(reference: Checkpoint, /) -> bool:
        """Whether to use it for this model where no `kind` is named."""
        return False

    @staticmethod
    def skeleton(model: Checkpoint, /) -> Any:
        """A PyTorch model without values, if the tensors' names and shapes do not show what PEFT would find in it."""
        return None

    def check_language(self, language: str | None) -> None:
        """Raise InputError if the model cannot be asked for it."""

    @abstractmethod
    def prepare(self, audio: Waveform, language: str | None) -> Any:
        """Whatever `transcribe` needs of one utterance that does not depend on the weights."""

    @abstractmethod
    def load(self, candidate: Checkpoint) -> None:
        """Take on these weights. Tensors whose identity is that of the last load need not be read."""

    @abstractmethod
    def transcribe(self, prepared: Sequence[Any], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        """A draft is another model's tokens for the utterance, or empty. It may save time, but not change the text."""


class Proxy(ABC):
    """A way to decode that is faster than `transcribe`, and may give other text. Only its evaluator looks inside."""

    is_trusted: bool = False
    """Whether it is never dropped, and the others are checked against it in place of `transcribe`.

    Only the last of an evaluator's proxies may be, as greedy decoding is beside a beam search.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """Shown to the user. Its scores are stored under it."""


@runtime_checkable
class SupportsProxies(Protocol):
    """An evaluator that has proxies. The search ranks candidates by one for as long as it proves faithful."""

    def proxies(self, examples: Sequence[Any]) -> Sequence[Proxy]:
        """The fastest first. `examples` are some prepared utterances, the same throughout a run."""

    def screen(self, prepared: Sequence[Any], drafts: Sequence[Sequence[int]], proxy: Any) -> list[Transcript]:
        """As `transcribe`, by a pickled copy of one of the proxies."""


@runtime_checkable
class SupportsExpectedErrors(Protocol):
    """An evaluator that can tell, without decoding, how many errors a model is likely to make. Races go by that."""

    def expected_errors(self, prepared: Sequence[Any], references: Sequence[str], proxy: Any) -> list[float]:
        """For each clip, along its normalised reference. `proxy` is one of the evaluator's own, or None."""


@runtime_checkable
class SupportsRelease(Protocol):
    """An evaluator that has caches."""

    def release(self) -> None:
        """Give up what is kept only to save time, since memory is short. The loaded weights stay."""


def release(evaluator: Evaluator) -> None:
    if isinstance(evaluator, SupportsRelease):
        evaluator.release()


@dataclass(frozen=True)
class Expected(Proxy):
    """Expected errors in place of decoding, at the fidelity of another proxy or else in full."""

    within: Proxy | None

    @property
    def name(self) -> str:
        return f"{EXPECTED}-{self.within.name}" if self.within else EXPECTED


def open_evaluator(reference: Checkpoint, options: EvaluatorOptions, device: str = "cpu") -> Evaluator:
    kind = options.kind.lower() if options.kind else "command" if options.command else _kind_of(reference)
    plugin = load_plugin(EVALUATORS, kind)
    for key in options.model_dump(exclude_defaults=True, exclude={"kind", "normalizer", *plugin.takes}):
        raise InputError(f"the {kind} evaluator has no use for `{key}`. Remove it.")
    evaluator = plugin(reference, options, device)
    check_attributes(evaluator, Evaluator)
    return evaluator


def skeleton_of(model: Checkpoint) -> Any:
    """By the evaluator that suits it, if any does."""
    kind = _accepting(model)
    return load_plugin(EVALUATORS, kind).skeleton(model) if kind else None


def _accepting(reference: Checkpoint) -> str | None:
    kinds = sorted(plugin_names(EVALUATORS), key=_GENERAL.__eq__)
    return next((kind for kind in kinds if load_plugin(EVALUATORS, kind).accepts(reference)), None)


def _kind_of(reference: Checkpoint) -> str:
    if kind := _accepting(reference):
        return kind
    if not reference.config:
        raise InputError(
            f"{reference.label} has no config.json or tokenizer to decode with. "
            "Name a model folder that has them as the reference (`reference:` in a study, --reference for evaluate), "
            "or decode with your own program (`evaluator: {command: [...]}`)."
        )
    raise InputError(
        f"{reference.label} is a {reference.config.get('model_type')} model, which no evaluator can score. "
        "Load the file of one that can (--plugin), or decode with your own program (`evaluator: {command: [...]}`)."
    )


@runtime_checkable
class RunsProgram(Protocol):
    """An evaluator whose transcripts depend on more than its fingerprint holds. They are not shared between runs."""

    def code_files(self) -> Mapping[str, Path]:
        """As much of the program's code as can be found, by names that survive a move."""


def code_files(evaluator: Evaluator) -> Mapping[str, Path]:
    return evaluator.code_files() if isinstance(evaluator, RunsProgram) else {}
