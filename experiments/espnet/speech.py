"""A synthetic language that a tiny model learns in a minute: each word is a glide between two vowels."""

import zlib
from itertools import permutations
from pathlib import Path

import numpy as np
import soundfile

RATE = 8000
LONGEST = 2
"""In seconds."""

_FORMANTS = {"a": (750, 1250), "e": (480, 1900), "i": (290, 2350), "u": (330, 800)}
WORDS = ["".join(pair) for pair in permutations(_FORMANTS, 2)]


def _word(word: str, pitch: float, tract: float, random: np.random.Generator) -> np.ndarray:
    progress = np.linspace(0, 1, int(RATE * random.uniform(0.24, 0.34)))
    start, end = (np.array(_FORMANTS[vowel]) * tract * random.uniform(0.94, 1.06, 2) for vowel in word)
    formants = start + np.clip(2 * progress - 0.5, 0, 1)[:, None] * (end - start)
    harmonics = np.arange(pitch, RATE / 2, pitch)
    gains = (1 / (1 + ((harmonics[:, None, None] - formants) / 90) ** 2)).sum(axis=2)
    phases = 2 * np.pi * (harmonics[:, None] * np.arange(len(progress)) / RATE + random.random((len(harmonics), 1)))
    return (gains * np.sin(phases)).sum(axis=0) * np.sin(np.pi * progress) ** 0.5


def speak(words: list[str], channel: str, random: np.random.Generator) -> np.ndarray:
    """`channel` is clean, noisy (hiss as loud as the speech) or whistling (loud, short tones)."""
    pitch, tract = random.uniform(95, 210), random.uniform(0.93, 1.07)
    pieces = [np.zeros(RATE // 10)]
    for word in words:
        pieces += [_word(word, pitch, tract, random), np.zeros(int(RATE * random.uniform(0.05, 0.13)))]
    audio = np.concatenate(pieces)
    audio /= audio.std()
    if channel == "whistling":
        tone = np.hanning(RATE // 5)
        for start in random.integers(len(audio) - len(tone), size=2 * len(words)):
            frequency = random.uniform(300, 3000)
            audio[start : start + len(tone)] += 2 * tone * np.sin(2 * np.pi * frequency * np.arange(len(tone)) / RATE)
    audio += random.normal(0, 1.0 if channel == "noisy" else random.uniform(0.02, 0.2), len(audio))
    return audio * 0.05


def write_set(folder: Path, channel: str, count: int) -> None:
    """A Kaldi folder, with the further texts that OWSM's training reads. Its name is the seed."""
    random = np.random.default_rng(zlib.crc32(folder.name.encode()))
    (folder / "audio").mkdir(parents=True)
    texts = {}
    for number in range(count):
        key, words = f"{folder.name}-{number:04d}", list(random.choice(WORDS, random.integers(2, 5)))
        soundfile.write(folder / "audio" / f"{key}.wav", speak(words, channel, random), RATE)
        texts[key] = " ".join(words)
    lines = {
        "wav.scp": "{audio}/{key}.wav",
        "text": "{text}",
        "text.s2t": "<eng><asr><notimestamps> {text}",
        "text.s2t_ctc": "<eng><asr> {text}",
        "text.prev": "<na>",
    }
    for name, line in lines.items():
        rows = (f"{key} {line.format(audio=folder.resolve() / 'audio', key=key, text=texts[key])}\n" for key in texts)
        (folder / name).write_text("".join(rows), encoding="utf-8")
