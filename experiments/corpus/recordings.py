"""The recordings in Debian's packages, with their published transcripts."""

import gzip
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16_000
FILES_PER_CALL = 100
_PROMPT = re.compile(r"^([\w/-]+):[ \t]+(.+)$", re.MULTILINE)
# The two fish have nearly all the lines, and the font of the subtitle tells them apart.
_DIALOGUE = re.compile(r'dialogId\("([^"]+)",\s*"font_(big|small)",.*\)\s*dialogStr\("(.*)"\)')


@dataclass(frozen=True)
class Recording:
    name: str
    file: Path
    text: str
    speaker: str

    def decode(self) -> np.ndarray:
        """Mono, at 16 kHz."""
        samples, rate = soundfile.read(self.file, dtype="float32", always_2d=True)
        return soxr.resample(samples.mean(axis=1), rate, RATE)


def prompt_packages(languages: Iterable[str]) -> list[str]:
    return [f"asterisk-core-sounds-{language}{part}" for language in languages for part in ("", "-g722")]


def unpack(folder: Path, packages: Iterable[str]) -> Path:
    """Downloads the packages without installing them, and returns their `usr/share`."""
    subprocess.run(["apt-get", "download", *packages], cwd=folder, check=True)
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, folder], check=True)
    return folder / "usr/share"


def prompts(share: Path, language: str) -> Iterator[Recording]:
    (voice,) = (share / "asterisk/sounds").glob(f"{language}_*_*_*")
    _g722_to_wav(sorted(voice.rglob("*.g722")))
    listing = share / f"doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    for name, text in _PROMPT.findall(gzip.decompress(listing.read_bytes()).decode()):
        yield Recording(name.replace("/", "-"), voice / f"{name}.wav", text.strip(), voice.name)


def dialogue(share: Path, language: str) -> Iterator[Recording]:
    game = share / "games/fillets-ng"
    for script in sorted(game.glob(f"script/*/dialogs_{language}.lua")):
        level = script.parent.name
        for name, speaker, text in _DIALOGUE.findall(script.read_text(encoding="utf-8")):
            yield Recording(f"{level}-{name}", game / "sound" / level / language / f"{name}.ogg", text.strip(), speaker)


def _g722_to_wav(files: list[Path]) -> None:
    """Many files to a call, since starting ffmpeg takes far longer than decoding a prompt."""
    for start in range(0, len(files), FILES_PER_CALL):
        inputs, outputs = [], []
        for index, file in enumerate(files[start : start + FILES_PER_CALL]):
            inputs += ["-f", "g722", "-i", file]
            outputs += ["-map", str(index), file.with_suffix(".wav")]
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *inputs, *outputs], check=True)
