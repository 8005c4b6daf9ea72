"""A blank cell is missing data."""

import math

import pyarrow
import pyarrow.parquet
import pytest
from speech.corpora import WRITERS, make_clips, save_json, save_table

from evomerge import InputError
from evomerge.speech.formats import read_data
from evomerge.speech.source import DataSource

BLANKS = ["", " ", "\u00a0", "\u200b", "NaN", "#N/A", None, math.nan]


def as_csv(folder, rows):
    cells = [["NaN" if cell is math.nan else cell for cell in row.values()] for row in rows]
    return save_table(folder / "set.csv", [list(rows[0]), *cells])


def as_json(folder, rows):
    return save_json(folder / "set.jsonl", rows)


def as_parquet(folder, rows):
    columns = {key: pyarrow.array([row[key] for row in rows], from_pandas=True) for key in rows[0]}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "set.parquet")
    return folder / "set.parquet"


each_table = pytest.mark.parametrize("save", [as_csv, as_json, as_parquet])


@pytest.mark.parametrize("name", WRITERS)
def test_a_clip_without_a_transcript_is_left_out_and_named_in_every_format(name, tmp_path, caplog):
    source = DataSource.of(WRITERS[name](make_clips(["one", "", "[noise]", "NA"]), tmp_path))
    assert [one.text for one in read_data(source)] == ["one", "[noise]", "NA"]
    assert "`text` has no value, so this clip is left out (1 of 4 in all)" in caplog.text
    assert len(read_data(source, labelled=False)) == 4
    assert read_data(source.model_copy(update={"blank_text": "silence"}))[1].text == ""


@each_table
@pytest.mark.parametrize("blank", BLANKS)
def test_a_blank_is_no_transcript_speaker_language_or_id(save, blank, tmp_path):
    rows = [
        {"audio": "a.wav", "text": "one", "speaker": "NA", "lang": "nan", "id": "first"},
        {"audio": "b.wav", "text": "two", "speaker": blank, "lang": blank, "id": blank},
        {"audio": "c.wav", "text": blank, "speaker": "NA", "lang": "nan", "id": "third"},
    ]
    found = [(one.text, one.speaker, one.language, one.id) for one in read_data(save(tmp_path, rows))]
    assert found == [("one", "NA", "nan", "first"), ("two", None, None, "b.wav")]


@each_table
@pytest.mark.parametrize("blank", ["", " ", None])
@pytest.mark.parametrize("role", ["audio", "offset", "end"])
def test_a_blank_path_or_time_is_refused(save, blank, role, tmp_path):
    first = {"audio": "talk.wav", "text": "one", "offset": "0", "end": "1"}
    second = {"audio": "talk.wav", "text": "two", "offset": "2", "end": "3", role: blank}
    with pytest.raises(InputError, match=f"`{role}` has no value"):
        read_data(save(tmp_path, [first, second]))


@each_table
def test_a_set_with_no_transcript_is_refused(save, tmp_path):
    rows = [{"audio": name, "text": None} for name in ("a.wav", "b.wav")]
    with pytest.raises(InputError, match=r"nor can any other of the set.*blank_text: silence"):
        read_data(save(tmp_path, rows))


def test_empty_strings_throughout_a_manifest_are_a_set_of_noise(tmp_path):
    rows = [{"audio": "a.wav", "text": ""}, {"audio": "b.wav", "text": ""}]
    assert len(read_data(as_json(tmp_path, rows))) == 2


def test_the_default_meaning_is_no_part_of_what_a_stored_run_is_known_by():
    assert "blank_text" not in DataSource(path="a.csv").model_dump()
    assert DataSource(path="a.csv", blank_text="silence").model_dump()["blank_text"] == "silence"


def test_a_split_is_the_same_with_and_without_transcripts(tmp_path):
    rows = [{"audio": f"{number}.wav", "text": "word" * (number % 3)} for number in range(30)]
    source = DataSource(path=str(as_csv(tmp_path, rows)), test_share=0.5, part="test")
    transcribed = {row["audio"] for row in rows if row["text"]}
    assert {one.id for one in read_data(source)} == {one.id for one in read_data(source, labelled=False)} & transcribed
