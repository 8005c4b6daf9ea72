"""Decoding by the user's own program, which gets a checkpoint and a list of WAV files."""

import io
import json
import math
import os
import re
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray

from evomerge.checkpoints.checkpoint import Checkpoint, Storage
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.prompts import prompt_of
from evomerge.checkpoints.views import View
from evomerge.checkpoints.writer import write_scratch
from evomerge.config.imports import Imports
from evomerge.errors import InputError, RunError
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, Transcript
from evomerge.files import hash_file, hash_values
from evomerge.speech.audio import Waveform

from .processes import Ending, Scratch, run

_REQUIRED = ("{model}", "{utterances}", "{output}")
_PLACEHOLDER = re.compile(r"\{(model|utterances|output|device)\}")
_SUFFIXES = {"safetensors": ".safetensors", "pytorch": ".pt", "openai": ".pt", "gguf": ".gguf", "nemo": ".nemo"}
_EXAMPLE = '[python, decode.py, "{model}", "{utterances}", "{output}"]'
_DEFAULT_SECONDS = 3600.0


@dataclass(frozen=True)
class _Clip:
    """The 16-bit samples of one clip, and its language."""

    samples: NDArray[np.int16]
    language: str | None


class _AsReference(View):
    """A candidate's weights, with the reference's names, format and other files."""

    def __init__(self, candidate: Checkpoint, reference: Checkpoint) -> None:
        described = reference.family.prompted(reference, prompt_of(candidate, reference))
        super().__init__(candidate, described.config, described.companions())
        self._storage = reference.stored_as

    @property
    def stored_as(self) -> Storage:
        return self._storage


class CommandEvaluator(Evaluator):
    """Writes each candidate to disk, and has the user's program decode it."""

    takes = ("command", "timeout", "sample_rate", "longest_clip")
    batch_size = 256
    slow_to_start = True

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        if not options.command:
            raise InputError(f"`command` is missing. Add it, as in `command: {_EXAMPLE}`.")
        self._reference, self._device, self._folder = reference, device, options.folder
        self._written, self.time_limit = options.command, options.timeout or _DEFAULT_SECONDS
        if any("\0" in argument for argument in self._written):
            raise InputError("`command` holds a null character. Put single quotes round text with backslashes.")
        program = _find_program(self._written[0], self._folder)
        for placeholder in _REQUIRED:
            if not any(placeholder in argument for argument in self._written[1:]):
                raise InputError(f"`command` has no {placeholder}. Give it all three, as in {_EXAMPLE}.")
        self.sample_rate = options.sample_rate or 16000
        self.longest_clip = options.longest_clip or math.inf
        self._program = str(program)
        self._travelling = [
            self._folder / name for name in _named_files(self._written, self._folder) if not os.path.isabs(name)
        ]
        """Only pickling reads it: a cluster's nodes get the files held as paths. Absolute ones must exist there."""

        self._travelling += [file for file in self.code_files().values() if file.is_relative_to(self._folder)]
        files = (self._folder / name for name in _named_files(self._written[1:], self._folder))
        named = [program, *files, *reference.companions().values()]
        self.fingerprint = hash_values(
            self._written, list(map(_digest, named)), reference.config, self.sample_rate, options.longest_clip
        )
        self._scratch: Scratch | None = None
        self._loaded: tuple[str, Path] | None = None
        """The fingerprint of the candidate that is on disk, and its path."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has scratch files of its own."""
        return {**vars(self), "_scratch": None, "_loaded": None}

    def code_files(self) -> dict[str, Path]:
        """The Python scripts that the command names, and the user's modules that these import, by name."""
        search_path = [self._folder / entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        files = {}
        for name in filter(lambda name: name.endswith(".py"), _named_files(self._written, self._folder)):
            script = files[name] = self._folder / name
            package = ".".join(Path(name).parent.parts) if "-m" in self._written else ""
            folders = [script.resolve().parent, self._folder, *search_path]
            files |= Imports(script.read_bytes(), package, folders, runs_here=False).files
        return files

    def check_language(self, language: str | None) -> None:
        """Only the program knows."""

    def prepare(self, audio: Waveform, language: str | None) -> _Clip:
        return _Clip(np.clip(np.rint(audio * 2**15), -(2**15), 2**15 - 1).astype(np.int16), language)

    def load(self, candidate: Checkpoint) -> None:
        if self._loaded and self._loaded[0] == candidate.fingerprint:
            return
        self._scratch, self._loaded = self._scratch or Scratch(), None
        home = self._scratch.path / "candidate"
        shutil.rmtree(home, ignore_errors=True)  # First, so that the disk never holds two.
        format = self._reference.stored_as.format
        path = home / ("model" if self._reference.folder else f"model{_SUFFIXES[format]}")
        write_scratch(_AsReference(candidate, self._reference), Destination(path, format, max_shard_gib=math.inf))
        self._loaded = candidate.fingerprint, path

    def transcribe(self, prepared: Sequence[_Clip], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        assert self._scratch and self._loaded
        if not prepared:
            return []
        with tempfile.TemporaryDirectory(dir=self._scratch.path) as batch:
            utterances, output = Path(batch, "utterances.jsonl"), Path(batch, "output.jsonl")
            ids = self._write_utterances(prepared, utterances)
            values = {"model": self._loaded[1], "utterances": utterances, "output": output, "device": self._device}
            ending = self._run([_PLACEHOLDER.sub(lambda found: str(values[found[1]]), a) for a in self._written[1:]])
            if ending.status != 0:
                raise self._failure(self._describe(ending.status), ending)
            try:
                return [Transcript(text, ()) for text in _read_texts(output, ids)]
            except _BadOutput as fault:
                remedy = 'It must write a line {"id": ..., "text": ...} in UTF-8 for each utterance.'
                raise self._failure(f"{fault}. {remedy}", ending) from None

    def _write_utterances(self, clips: Sequence[_Clip], path: Path) -> list[str]:
        ids, rate = [f"utt{index:04}" for index in range(len(clips))], self.sample_rate
        try:
            with path.open("w", encoding="utf-8") as file:
                for id, clip in zip(ids, clips, strict=True):
                    # Through memory, since libsndfile would not say that a disk is full.
                    soundfile.write(wav := io.BytesIO(), clip.samples, rate, "PCM_16", format="WAV")
                    (audio := path.with_name(f"{id}.wav")).write_bytes(wav.getvalue())
                    row = {"id": id, "audio_filepath": str(audio), "duration": len(clip.samples) / rate}
                    file.write(json.dumps({**row, "language": clip.language}) + "\n")
        except OSError as error:
            raise RunError(f"{path.parent} could not be written ({error}). Free some space, or set TMPDIR.") from None
        return ids

    def _run(self, arguments: Sequence[str]) -> Ending:
        # The workers share the cores, and each decoder would otherwise take them all.
        variables = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PWD": str(self._folder)}
        program = self._program if os.path.exists(self._program) else _find_program(self._written[0], self._folder)
        try:
            return run([str(program), *arguments], self._folder, variables, self.time_limit)
        except OSError as error:
            remedy = "If it is a script, check its #! line, or name its interpreter before it."
            raise RunError(f"{program} could not be started ({error.strerror}). {remedy}") from None

    def _describe(self, status: int | None) -> str:
        if status is None:
            return f"was stopped after {self.time_limit:g} s. If it needs longer, raise `timeout`."
        if status < 0:
            hint = " If memory ran out, lower --workers." * (-status == signal.SIGKILL)
            return f"was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
        return f"ended with exit status {status}."

    def _failure(self, fault: str, ending: Ending) -> RunError:
        tail = f" Its last lines:\n{ending.last_lines}" if ending.last_lines else ""
        return RunError(f"the command `{shlex.join(self._written)}` {fault}{tail}")


def _find_program(name: str, folder: Path) -> Path:
    """As a shell in `folder` would. Links are kept, since a virtual environment's Python is one."""
    own = folder / os.path.expanduser(name)
    if found := shutil.which(own if "/" in name else name):
        return Path(found).absolute()
    if os.path.isfile(own):
        remedy = f"Write ./{name}" if os.access(own, os.X_OK) else "It is not executable: use `chmod +x`"
        raise InputError(f"'{name}' cannot be run as it is. {remedy}, or name its interpreter before it.")
    remedy = "Make each argument an entry of the list." if " " in name else "Install it, or give its full path."
    raise InputError(
        f"there is no program '{name}' (looked {f'from {folder}' if '/' in name else 'on PATH'}). {remedy}"
    )


def _named_files(arguments: Sequence[str], folder: Path) -> Iterator[str]:
    """Those of `FILE`, `--option=FILE`, `key=FILE` and Python's `-m MODULE`."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        module = [f"{argument.replace('.', '/')}{end}" for end in (".py", "/__main__.py")] if before == "-m" else []
        names = [argument, argument.partition("=")[2], *module]
        yield from (name for name in names if os.path.isfile(folder / name))


def _digest(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hash_values(content.hex())
    try:
        return hash_file(content)
    except OSError as error:
        raise InputError(f"{content}: {error.strerror}. Make it readable.") from None


class _BadOutput(Exception):
    """What is wrong with the file that the program wrote."""


def _read_texts(path: Path, ids: Sequence[str]) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise _BadOutput(f"wrote an output that is not UTF-8 (byte {error.start})") from None
    except OSError:
        raise _BadOutput("wrote no file at {output}") from None
    texts: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            id, text = _read_row(line, number)
            if id in texts or id not in ids:
                raise _BadOutput(f"wrote the {'repeated' if id in texts else 'unknown'} id {id!r:.60} on line {number}")
            texts[id] = text
    if missing := [id for id in ids if id not in texts]:
        raise _BadOutput(f"wrote no transcript for {len(missing)} of {len(ids)} utterances, the first {missing[0]}")
    return [texts[id] for id in ids]


def _read_row(line: str, number: int) -> tuple[str, str]:
    try:
        match json.loads(line):
            case {"id": str(id), "text": str(text)}:
                text.encode()  # JSON can spell half of a surrogate pair, which no file of results could hold.
                return id, text
    except ValueError:
        pass
    raise _BadOutput(f"wrote {line!r:.80} on line {number} of its output")
