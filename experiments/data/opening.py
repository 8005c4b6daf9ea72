"""How long a study with 100 hours of dev takes to open, in each format. `copies.py` times what a test set adds.

The clips last ten seconds, and are hard links to a few made of the demo's synthetic speech, or offsets into such.
"""

import argparse
import gzip
import io
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

import evomerge
from evomerge.speech.audio import read_audio, resampled
from evomerge.speech.formats import read_data
from evomerge.study.loaded import LoadedStudy
from experiments.speed.records import processor, write_result

DEMO = Path(evomerge.__file__).parent / "demo_data"
RATE, SECONDS, GROUP = 16000, 10, 100
"""A group of clips has one speaker, and makes one recording, chapter or row group."""


class Corpus:
    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        speech = np.concatenate([read_audio(one, RATE) for one in read_data(DEMO / "radio" / "dev.jsonl")])
        self.samples = speech[: RATE * SECONDS]
        self.rows = [(f"{n // GROUP}-1-{n:06}", f"{n // GROUP}", f"{n} " + "word " * 25) for n in range(count)]
        self._originals: dict[tuple[str, int], Path] = {}

    def encoded(self, suffix: str, repeats: int = 1) -> bytes:
        rate = 32000 if suffix == "mp3" else RATE
        kind = {"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {"format": suffix}
        soundfile.write(buffer := io.BytesIO(), resampled(np.tile(self.samples, repeats), RATE, rate), rate, **kind)
        return buffer.getvalue()

    def link(self, name: str, repeats: int = 1) -> str:
        path, key = self.folder / name, (name.rpartition(".")[2], repeats)
        path.parent.mkdir(parents=True, exist_ok=True)
        if key in self._originals:
            path.hardlink_to(self._originals[key])
        else:
            self._originals.setdefault(key, path).write_bytes(self.encoded(*key))
        return name

    def write(self, name: str, lines: Sequence[str]) -> Path:
        content = "".join(f"{line}\n" for line in lines).encode()
        (self.folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return self.folder / name


def nemo_opus(c: Corpus) -> Path:
    rows = [{"audio_filepath": c.link(f"a/{key}.opus"), "text": text, "speaker": who} for key, who, text in c.rows]
    return c.write("set.jsonl", list(map(json.dumps, rows)))


def kaldi_segments_wav(c: Corpus) -> Path:
    c.write("wav.scp", [f"{who} {c.link(f'a/{who}.wav', GROUP)}" for _, who, _ in c.rows[::GROUP]])
    starts = [n % GROUP * SECONDS for n in range(len(c.rows))]
    c.write("segments", [f"{key} {who} {at} {at + SECONDS}" for (key, who, _), at in zip(c.rows, starts, strict=True)])
    c.write("utt2spk", [f"{key} {who}" for key, who, _ in c.rows])
    return c.write("text", [f"{key} {text}" for key, _, text in c.rows]).parent


def lhotse_flac(c: Corpus) -> Path:
    cuts, span = [], {"start": 0, "duration": SECONDS, "channel": 0}
    for key, who, text in c.rows:
        sources = [{"type": "file", "channels": [0], "source": str(c.folder / c.link(f"a/{key}.flac"))}]
        said = [{"id": key, **span, "text": text, "speaker": who}]
        recording = {"id": key, "sources": sources, "duration": SECONDS}
        cuts.append(json.dumps({"id": key, **span, "supervisions": said, "recording": recording, "type": "MonoCut"}))
    return c.write("cuts.jsonl.gz", cuts)


def common_voice_mp3(c: Corpus) -> Path:
    rows = [f"{who}\t{Path(c.link(f'clips/{key}.mp3')).name}\t{text}" for key, who, text in c.rows]
    return c.write("set.tsv", ["client_id\tpath\tsentence", *rows])


def librispeech_flac(c: Corpus) -> Path:
    for first in range(0, len(c.rows), GROUP):
        rows = c.rows[first : first + GROUP]
        for key, who, _ in rows:
            c.link(f"{who}/1/{key}.flac")
        c.write(f"{who}/1/{who}-1.trans.txt", [f"{key} {text}" for key, _, text in rows])
    return c.folder


def audiofolder_wav(c: Corpus) -> Path:
    rows = [f"{c.link(f'a/{key}.wav')},{text},{who}" for key, who, text in c.rows]
    return c.write("metadata.csv", ["file_name,text,speaker", *rows]).parent


def parquet_flac(c: Corpus) -> Path:
    content, rows = c.encoded("flac"), c.rows[: 10 * GROUP]
    table = pyarrow.Table.from_pylist([{"audio": {"bytes": content, "path": key}, "text": t} for key, _, t in rows])
    pyarrow.parquet.write_table(table, first := c.folder / "00.parquet", row_group_size=GROUP, use_dictionary=False)
    for shard in range(1, len(c.rows) // len(rows)):
        (c.folder / f"{shard:02}.parquet").hardlink_to(first)
    return c.folder


WRITERS = nemo_opus, kaldi_segments_wav, lhotse_flac, common_voice_mp3, librispeech_flac, audiofolder_wav, parquet_flac


def timed(work: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {"seconds": round(time.perf_counter() - wall, 1), "cpu_seconds": round(time.process_time() - cpu, 1)}


def measure(writer: Callable[[Corpus], Path], hours: float) -> dict[str, object]:
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        (folder := Path(scratch, "dev")).mkdir()
        dev = str(writer(Corpus(folder, round(hours * 3600 / SECONDS))))
        models = {name: str(DEMO / "experts" / name) for name in ("radio", "birding")}
        domains = {"radio": {"dev": dev, "language": "en"}}
        study = {"base_model": "openai/whisper-tiny", "models": models, "domains": domains}
        (file := Path(scratch, "study.yaml")).write_text(json.dumps(study))
        return {"one_list": timed(lambda: read_data(dev)), "study": timed(lambda: LoadedStudy(file, {}))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=100)
    parser.add_argument("--out", type=Path, default=Path("experiments/results/opening-data.json"))
    args = parser.parse_args()
    measure(nemo_opus, 0.01)  # So that imports and downloads are not timed.
    results = {}
    for writer in WRITERS:
        results[writer.__name__] = measure(writer, args.hours)
        print(writer.__name__, results[writer.__name__], flush=True)
    write_result(
        args.out, {"hours": args.hours, "processor": processor(), "load": round(os.getloadavg()[1], 1), **results}
    )


if __name__ == "__main__":
    main()
