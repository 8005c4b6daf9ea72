"""How many copies of each kind are found, which clips of a corpus are taken for copies, and at what cost.

Name the manifests of a corpus of real speech.
"""

import argparse
import io
import random
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path

import av
import numpy as np
import soundfile

from evomerge.speech.audio import Waveform, read_audio, resampled
from evomerge.speech.fingerprint_index import FingerprintIndex
from evomerge.speech.fingerprints import FRAMES_PER_SECOND, Fingerprint, fingerprint
from evomerge.speech.formats import read_data
from evomerge.speech.utterance import Utterance
from experiments.speed.records import processor, write_result

RATE = 16000


def encoded(samples: Waveform, codec: str, container: str, rate: int, bit_rate: int) -> Waveform:
    """Through a codec and back, with its delay."""
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(resampled(samples, RATE, rate)[None], format="fltp", layout="mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(buffer.getvalue())) as file:
        frames = list(file.decode(audio=0))
    return resampled(np.concatenate([one.to_ndarray()[0] for one in frames]), frames[0].sample_rate, RATE)


def saved(samples: Waveform, rate: int, container: str, subtype: str) -> Waveform:
    soundfile.write(buffer := io.BytesIO(), resampled(samples, RATE, rate).clip(-1, 1), rate, subtype, format=container)
    return resampled(soundfile.read(io.BytesIO(buffer.getvalue()), dtype="float32")[0], rate, RATE)


def padded(samples: Waveform) -> Waveform:
    return np.pad(samples, (random.randrange(RATE), random.randrange(RATE)))


def noisy(samples: Waveform, decibels: float) -> Waveform:
    noise = np.random.default_rng(0).standard_normal(len(samples), np.float32)
    return samples + noise * samples.std() / 10 ** (decibels / 20)


def trimmed(samples: Waveform) -> Waveform:
    loud = np.flatnonzero(abs(samples) > abs(samples).max() / 10)
    return samples[loud[0] : loud[-1]]


def without_pauses(samples: Waveform) -> Waveform:
    blocks = samples[: len(samples) // 1600 * 1600].reshape(-1, 1600)
    return blocks[blocks.std(axis=1) > blocks.std(axis=1).max() / 30].ravel()


def segment(samples: Waveform, seconds: float) -> Waveform:
    speech, count = trimmed(samples), round(seconds * RATE)
    start = random.randrange(max(1, len(speech) - count))
    return speech[start : start + count]


mp3 = partial(encoded, codec="libmp3lame", container="mp3", rate=22050, bit_rate=32000)
KINDS: dict[str, Callable[[Waveform], Waveform]] = {
    "mp3_32k": mp3,
    "aac_32k": partial(encoded, codec="aac", container="adts", rate=16000, bit_rate=32000),
    "opus_24k": partial(encoded, codec="libopus", container="ogg", rate=16000, bit_rate=24000),
    "opus_12k": partial(encoded, codec="libopus", container="ogg", rate=16000, bit_rate=12000),
    "vorbis": partial(saved, rate=16000, container="OGG", subtype="VORBIS"),
    "mu_law_8khz": partial(saved, rate=8000, container="WAV", subtype="ULAW"),
    "gsm_8khz": partial(saved, rate=8000, container="WAV", subtype="GSM610"),
    "20db_quieter_44khz": lambda samples: saved(samples / 10, 44100, "WAV", "PCM_16"),
    "silence_added": padded,
    "silence_trimmed": trimmed,
    "pauses_removed": without_pauses,
    "segment_2s": partial(segment, seconds=2),
    "segment_1s": partial(segment, seconds=1),
    "segment_1s_mp3": lambda samples: mp3(segment(samples, 1)),
    "segment_0.5s": partial(segment, seconds=0.5),
    "noise_20db_below": partial(noisy, decibels=20),
    "noise_10db_below": partial(noisy, decibels=10),
    "10_percent_faster": partial(resampled, source_rate=17600, rate=RATE),
}


def recall(utterances: Sequence[Utterance], index: FingerprintIndex, copies: int) -> dict[str, float]:
    found: Counter[str] = Counter()
    for number in random.sample(range(len(utterances)), copies):
        samples = read_audio(utterances[number], RATE)
        for kind, copy in KINDS.items():
            found[kind] += number in index.matches(fingerprint(copy(samples), RATE))
    return {kind: round(found[kind] / copies, 3) for kind in KINDS}


def at_scale(speech: Sequence[Waveform], prints: Sequence[Fingerprint], hours: float) -> dict[str, float]:
    """The corpus against as much other speech, which is made of it by changes of speed. `speech` is at 4 kHz."""
    own_hours = sum(map(len, prints)) / FRAMES_PER_SECOND / 3600
    rates = (round(4000 * 1.02 ** (sign * step)) for step in count(3) for sign in (1, -1))
    others = [fingerprint(one, rate) for rate in islice(rates, round(hours / own_hours)) for one in speech]
    tracemalloc.start()
    began = time.process_time()
    index = FingerprintIndex(others)
    built = time.process_time()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    wrong = sum(any(other % len(prints) != own for other in index.matches(one)) for own, one in enumerate(prints))
    return {
        "hours": round(sum(map(len, others)) / FRAMES_PER_SECOND / 3600, 1),
        "fingerprints_mb": round(sum(one.nbytes for one in others) / 1e6),
        "index_peak_mb": round(peak / 1e6),
        "index_cpu_seconds": round(built - began, 1),
        "look_up_cpu_seconds_per_hour": round((time.process_time() - built) / own_hours, 1),
        "clips_matched_wrongly": wrong,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=200, help="of each kind")
    parser.add_argument("--hours", type=float, default=100)
    parser.add_argument("--out", type=Path, default=Path("experiments/results/copies.json"))
    args = parser.parse_args()
    random.seed(0)
    sets = [(f"{path.parent.name} {path.stem}", read_data(path)) for path in args.manifests]
    utterances = [one for _, own in sets for one in own]
    names = [f"{name} {Path(one.audio.name).stem}" for name, own in sets for one in own]

    prints, speech = [], []
    costs = {"decode": 0.0, "fingerprint": 0.0}
    for utterance in utterances:
        began = time.process_time()
        samples = read_audio(utterance, RATE)
        decoded = time.process_time()
        prints.append(fingerprint(samples, RATE))
        costs["decode"] += decoded - began
        costs["fingerprint"] += time.process_time() - decoded
        speech.append(resampled(samples, RATE, 4000))
    hours = sum(map(len, speech)) / 4000 / 3600

    began = time.process_time()
    index = FingerprintIndex(prints)
    pairs = {(min(own, other), max(own, other)) for own, one in enumerate(prints) for other in index.matches(one)}
    costs["look_up"] = time.process_time() - began
    texts = Counter(one.text.casefold() for one in utterances)
    result = {
        "processor": processor(),
        "domains": sorted({path.parent.name for path in args.manifests}),
        "clips": len(utterances),
        "hours": round(hours, 2),
        "clips_whose_text_recurs": sum(times for times in texts.values() if times > 1),
        "matched_pairs": [[names[one], names[other]] for one, other in sorted(pairs) if one != other],
        "cpu_seconds_per_hour": {step: round(seconds / hours, 1) for step, seconds in costs.items()},
        "copies_of_each_kind": args.copies,
        "recall": recall(utterances, index, args.copies),
        "at_scale": at_scale(speech, prints, args.hours),
    }
    write_result(args.out, result)


if __name__ == "__main__":
    main()
