"""The same clips, laid out as each toolkit and corpus has them. Every writer returns what a user would name."""

import csv
import gzip
import io
import json
import tarfile
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

RATE = 16000
TEXTS = ['"Il a dit, oui', "NA", 'été; 12,5 "deux" fois', "1.50"]


@dataclass
class Clip:
    id: str
    speaker: str
    text: str
    samples: np.ndarray

    @property
    def seconds(self):
        return len(self.samples) / RATE


def make_clips(texts=TEXTS, per_speaker=2, seed=0):
    generator, clips = np.random.default_rng(seed), []
    for index, text in enumerate(texts):
        time, speaker = np.arange(4000 + 800 * (index % 7)) / RATE, str(10 + index // per_speaker)
        sound = 9000 * np.sin(2 * np.pi * generator.uniform(100, 6000) * time) + generator.normal(0, 300, len(time))
        clips.append(Clip(f"{speaker}-1-{index:04}", speaker, text, sound.astype(np.int16)))
    return clips


def encoded(samples, format="WAV"):
    soundfile.write(buffer := io.BytesIO(), samples, RATE, format=format)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "".join(f"{line}\n" for line in content).encode())
    return path


def save_audio(clips, folder, suffix="wav"):
    return [write(folder / f"{clip.id}.{suffix}", encoded(clip.samples, suffix)) for clip in clips]


def save_joined(clips, path):
    """One recording of them all, with pauses. Returns their starts."""
    parts = [part for clip in clips for part in (np.zeros(1600, np.int16), clip.samples)]
    write(path, encoded(np.concatenate(parts), path.suffix[1:]))
    return (np.cumsum([len(part) for part in parts])[::2] / RATE).tolist()


def save_table(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return path


def save_json(path, rows):
    return write(path, [json.dumps(row, ensure_ascii=False) for row in rows])


def save_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def save_kaldi(clips, folder, entries):
    write(folder / "text", [f"{clip.id} {clip.text}" for clip in clips])
    write(folder / "utt2spk", [f"{clip.id} {clip.speaker}" for clip in clips])
    write(folder / "wav.scp", [f"{key} {value}" for key, value in entries.items()])
    return folder


def kaldi(clips, root):
    save_audio(clips, root / "my audio")
    return save_kaldi(clips, root / "data/dev", {clip.id: f"my audio/{clip.id}.wav" for clip in clips})


def kaldi_segments(clips, root):
    starts = save_joined(clips, root / "talk.flac")
    ends = [*(start + clip.seconds for start, clip in zip(starts, clips[:-1], strict=False)), -1]
    write(root / "dev/segments", [f"{c.id} talk {a} {b}" for c, a, b in zip(clips, starts, ends, strict=True)])
    return save_kaldi(clips, root / "dev", {"talk": root / "talk.flac"})


def kaldi_commands(clips, root):
    save_audio(clips, root / "audio")
    write(root / "path.sh", [])
    folder = save_kaldi(clips, root / "data/dev", {clip.id: f"cat audio/{clip.id}.wav | cat |" for clip in clips})
    return {"path": str(folder), "allow_commands": True}


def espnet_archive(clips, root):
    """With entries of all three kinds."""
    content, entries = b"", {}
    for index, clip in enumerate(clips):
        flac = encoded(clip.samples, "FLAC")
        content += f"{clip.id} ".encode()
        entries[clip.id] = f"dump/raw/dev/data_wav.ark:{len(content)}"
        content += [flac, b"AUDIO\3" + len(flac).to_bytes(3, "little") + flac, encoded(clip.samples)][index % 3]
    write(root / "dump/raw/dev/data_wav.ark", content)
    return save_kaldi(clips, root / "dump/raw/dev", entries)


def nemo(clips, root):
    save_audio(clips, root)
    rows = [{"audio_filepath": f"{c.id}.wav", "duration": 0.2, "text": c.text, "speaker": c.speaker} for c in clips]
    return save_json(root / "dev.json", rows)


def nemo_offsets(clips, root):
    rows = [
        {"audio_filepath": "talk.wav", "offset": start, "duration": c.seconds, "text": c.text, "speaker": c.speaker}
        for c, start in zip(clips, save_joined(clips, root / "talk.wav"), strict=True)
    ]
    return save_json(root / "dev.jsonl", rows)


def nemo_tarred(clips, root):
    for shard in range(2):
        save_tar(root / f"audio_{shard}.tar", {f"{c.id}.wav": encoded(c.samples) for c in clips[shard::2]})
    rows = [
        {"audio_filepath": f"{c.id}.wav", "text": c.text, "speaker": c.speaker, "shard_id": index % 2}
        for index, c in enumerate(clips)
    ]
    return save_json(root / "tarred_audio_manifest.json", rows)


def lhotse_cuts(clips, root):
    """Two supervisions to a cut."""
    starts, cuts = save_joined(clips, root / "talk.flac"), []
    sources = [{"type": "file", "channels": [0], "source": str(root / "talk.flac")}]
    recording = {"id": "talk", "sources": sources, "sampling_rate": RATE, "duration": starts[-1] + clips[-1].seconds}
    for first in range(0, len(clips), 2):
        begin = starts[first] + 0.05
        supervisions = [
            {"id": c.id, "start": at - begin, "duration": c.seconds, "channel": 0, "text": c.text, "speaker": c.speaker}
            for c, at in zip(clips[first : first + 2], starts[first:], strict=False)
        ]
        times = {"start": begin, "duration": 0.5, "channel": 0}
        cuts.append(
            {"id": f"c{first}", **times, "supervisions": supervisions, "recording": recording, "type": "MonoCut"}
        )
    return cuts


def lhotse(clips, root):
    return write(root / "cuts.jsonl.gz", gzip.compress("\n".join(map(json.dumps, lhotse_cuts(clips, root))).encode()))


def common_voice(clips, root):
    """Its real clips are MP3, which would not give the same samples."""
    save_audio(clips, root / "clips")
    rows = [f"{c.speaker}\t{c.id}.wav\t{c.text}\t2\t0\t\tfr" for c in clips]
    return write(root / "dev.tsv", ["client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tlocale", *rows])


def _fleurs_list(clips, root):
    return write(root / "dev.tsv", [f"7\t{c.id}.wav\tRaw!\t{c.text}\tr a w |\t{len(c.samples)}\tMALE" for c in clips])


def fleurs(clips, root):
    save_audio(clips, root / "audio/dev")
    return _fleurs_list(clips, root)


def fleurs_packed(clips, root):
    save_tar(root / "audio/dev.tar.gz", {f"dev/{c.id}.wav": encoded(c.samples) for c in reversed(clips)})
    return _fleurs_list(clips, root)


def librispeech(clips, root):
    for speaker in {clip.speaker for clip in clips}:
        own = [clip for clip in clips if clip.speaker == speaker]
        save_audio(own, root / speaker / "1", "flac")
        write(root / speaker / "1" / f"{speaker}-1.trans.txt", [f"{clip.id} {clip.text}" for clip in own])
    return root


def audiofolder(clips, root):
    save_audio(clips, root / "data")
    rows = [(f"data/{c.id}.wav", c.text, c.speaker, 99) for c in clips]
    return save_table(root / "metadata.csv", [("file_name", "transcription", "speaker_id", "start"), *rows]).parent


def audiofolder_jsonl(clips, root):
    save_audio(clips, root)
    rows = [{"voice_file_name": f"{c.id}.wav", "sentence": c.text, "speaker": int(c.speaker)} for c in clips]
    return save_json(root / "metadata.jsonl", rows).parent


def audiofolder_parquet(clips, root):
    save_audio(clips, root)
    rows = [{"file_name": f"{c.id}.wav", "text": c.text, "speaker": c.speaker} for c in clips]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "metadata.parquet")
    return root


def parquet(clips, root):
    """In two shards. One row has only a path, one only bytes, and the others a path that leads nowhere."""
    audio = [{"bytes": encoded(c.samples, "FLAC"), "path": f"/gone/{c.id}.flac"} for c in clips]
    audio[0], audio[1]["path"] = {"bytes": None, "path": save_audio(clips[:1], root)[0].name}, None
    rows = [
        {"path": "x.mp3", "audio": one, "normalized_text": c.text, "speaker_id": int(c.speaker), "begin_time": 99.0}
        for one, c in zip(audio, clips, strict=True)
    ]
    for shard, some in enumerate((rows[:-1], rows[-1:])):
        table = pyarrow.Table.from_pylist(some)
        pyarrow.parquet.write_table(table, root / f"dev-0000{shard}-of-00002.parquet", row_group_size=2)
    return root


def plain_csv(clips, root):
    save_audio(clips, root / "enregistrés")
    rows = [(f"enregistrés/{c.id}.wav", c.text, c.speaker) for c in clips]
    return save_table(root / "dev.csv", [("audio", "text", "speaker"), *rows])


def tsv_segments(clips, root):
    starts = save_joined(clips, root / "talk.wav")
    rows = [("talk.wav", at, at + c.seconds, c.speaker, c.text) for c, at in zip(clips, starts, strict=True)]
    return save_table(root / "dev.tsv", [("File", "Start (s)", "End (s)", "Spk", "Transcript"), *rows], delimiter="\t")


def named_columns(clips, root):
    save_audio(clips, root / "wavs")
    rows = [(c.text, "not this", c.speaker, f"{c.id}.wav") for c in clips]
    path = save_table(root / "list.dat", [("said", "text", "who", "take"), *rows], delimiter=";")
    columns = {"audio": "take", "text": "said", "speaker": "who"}
    return {"path": str(path), "format": "csv", "columns": columns, "audio_folder": "wavs"}


def numbered_columns(clips, root):
    save_audio(clips, root)
    path = save_table(root / "list.txt", [(f"{c.id}.wav", c.speaker, c.text) for c in clips], delimiter="|")
    return {"path": str(path), "columns": {"audio": 1, "speaker": 2, "text": 3}}


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(kaldi, kaldi_segments, kaldi_commands, espnet_archive, nemo, nemo_offsets, nemo_tarred, lhotse),
        *(common_voice, fleurs, fleurs_packed, librispeech, audiofolder, audiofolder_jsonl, audiofolder_parquet),
        *(parquet, plain_csv, tsv_segments, named_columns, numbered_columns),
    )
}
