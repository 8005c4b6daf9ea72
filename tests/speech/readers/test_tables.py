"""Lists of clips, saved as people save them."""

import csv
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from speech.corpora import WRITERS, make_clips, save_json, save_table, write

from evomerge import InputError
from evomerge.speech.formats import read_data
from evomerge.speech.source import DataSource

LISTS = (".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".scp", "")


def described(source):
    utterances = read_data(DataSource.of(source))
    return [(u.id, u.text, str(u.audio), u.offset, u.duration, u.speaker, u.language) for u in utterances]


def lists_in(folder):
    return [file for file in folder.rglob("*") if file.is_file() and file.suffix in LISTS]


@pytest.mark.parametrize("name", [name for name in WRITERS if "parquet" not in name and name != "lhotse"])
def test_windows_line_ends_a_byte_order_mark_and_empty_rows_change_nothing(name, tmp_path):
    source = WRITERS[name](make_clips(), tmp_path)
    clean = described(source)
    for file in lists_in(tmp_path):
        text = file.read_text().replace("\n", "\n \n")
        file.write_text(f"\n{text}".rstrip(), encoding="utf-8-sig", newline="\r\n")
    assert described(source) == clean


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("name", ["common_voice", "fleurs", "audiofolder", "plain_csv", "tsv_segments"])
def test_a_table_that_went_through_a_spreadsheet_reads_the_same(name, separator, tmp_path):
    source = WRITERS[name](make_clips(), tmp_path)
    clean, [file] = described(source), lists_in(tmp_path)
    quoting = csv.QUOTE_NONE if name in ("common_voice", "fleurs") else csv.QUOTE_MINIMAL
    rows = list(
        csv.reader(file.read_text().splitlines(), delimiter="\t" if "tsv" in file.name else ",", quoting=quoting)
    )
    if name != "fleurs":
        rows[0] = [f"{column.upper().replace('_', ' ')} " for column in rows[0]]
    if name == "tsv_segments" and separator == ";":
        rows = [[row[0], row[1].replace(".", ","), row[2].replace(".", ","), *row[3:]] for row in rows]
    rows = [["Audio file", "checked in May"], [], *([*row, ""] for row in rows), [""] * 4]
    save_table(file, rows, delimiter=separator, quoting=csv.QUOTE_ALL)
    assert described(source) == clean


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("as_array", [False, True])
def test_json_may_be_an_array_or_indented_and_its_keys_in_any_case(as_array, indent, tmp_path):
    path = WRITERS["nemo_offsets"](make_clips(["été", "two\u2028lines"]), tmp_path)
    clean = described(path)
    rows = [
        {key.upper(): value for key, value in json.loads(line).items()} for line in path.read_text().split("\n")[:-1]
    ]
    path.write_text("\n".join(json.dumps(one, indent=indent) for one in ([rows] if as_array else rows)))
    assert described(path) == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "audio,text\na.wav,yes, please", "line 2: it has 3 fields where the table has 2"),
        ("a.csv", "audio,text\na.wav", "line 2: it has 1 fields"),
        ("a.csv", 'audio,text\na.wav,"yes\nb.wav,no"', "line 2: a quote is left open"),
        ("a.csv", 'audio,text\na.wav,ok\nb.wav,"yes" he said', "line 3: a quote is open or misplaced"),
        ("a.csv", "audio,text\n,yes", "line 2: `audio` has no value"),
        ("a.csv", "audio,words\na.wav,yes", "line 1: `text` is missing. It has: audio, words"),
        ("a.csv", "audio,Text,text\na.wav,yes,no", "`Text` is there twice"),
        ("a.csv", "a.wav,text\nb.wav,file\naudio,text", "no header with known columns"),
        ("a.csv", "audio,text,start_ms\na.wav,yes,100", "`start_ms` may be where the clips start"),
        ("a.csv", 'audio,text,start\na.wav,yes,"1,500"', "`offset` is '1,500'"),
        ("a.csv", "audio,text,start\na.wav,yes,00:01:30", "`offset` is '00:01:30'"),
        ("a.csv", "audio,text", "no utterances"),
        ("a.csv", "", "no utterances"),
        ("a.csv", "audio,text\né.wav,a".encode("cp1252"), "Save it as UTF-8"),
        ("a.tsv", "audio\ttext\na.wav\ttwo\nlines", "line 3: it has 1 fields"),
        ("a.csv", "audio,text,start,end\na.wav,x,,2\na.wav,y,2,4", "line 2: `offset` has no value"),
        ("a.jsonl", "\n\n", "no utterances"),
        ("a.jsonl", "\n[1]", "line 2: not a JSON object"),
        ("a.jsonl", "{'audio': 'a.wav'}", "line 1: not a JSON object"),
        ("a.jsonl", '{"audio": "a.wav", "text": "\\ud800"}', "is not text"),
        ("a.json", '[{"audio": "a.wav", "text": "a"},', "not closed"),
        ("a.jsonl", "é".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_data(write(tmp_path / name, content if isinstance(content, bytes) else [content]))


@pytest.mark.parametrize("name", ["common_voice", "fleurs"])
@pytest.mark.parametrize("at", [0, 3])
def test_quotes_in_a_tsv_join_only_what_belongs_to_one_row(name, at, tmp_path):
    texts = ['"open', 'and closed"', '"Yes," he said.', "plain"]
    for gap in "\t\n":
        expected = [*texts[:at], f"one{gap}row", *texts[at:]]
        written = [f'"{text}"' if gap in text else text for text in expected]
        assert [one.text for one in read_data(WRITERS[name](make_clips(written), tmp_path))] == expected


def test_a_first_segment_may_leave_its_offset_out(tmp_path):
    rows = [{"duration": 2}, {"offset": 2, "duration": 3}, {"audio_filepath": "b.wav", "offset": None, "duration": 1}]
    path = save_json(tmp_path / "a.json", [{"audio_filepath": "a.wav", "text": "", **row} for row in rows])
    assert [(one.offset, one.duration) for one in read_data(path)] == [(0, 2), (2, 3), (0, None)]


def test_a_usual_column_can_be_ignored(tmp_path):
    path = write(tmp_path / "a.csv", ["audio,text,start_time,language", "a.wav,yes,9:30,Klingon"])
    [one] = read_data(DataSource.of({"path": path, "columns": {"offset": "none", "language": "none"}}))
    assert (one.offset, one.language) == (0, None)


@given(
    st.lists(st.text(' ,;|"\\#aé1\t\n', max_size=8).map(str.strip), min_size=1, max_size=4), st.sampled_from(",;|\t")
)
def test_any_text_survives_any_separator(texts, separator):
    with tempfile.TemporaryDirectory() as folder:
        rows = [("text", "audio"), *((text, f"{number}.wav") for number, text in enumerate(texts))]
        table = save_table(Path(folder, "a.csv"), rows, delimiter=separator)
        assert [one.text for one in read_data(DataSource(path=str(table), blank_text="silence"))] == texts


@pytest.mark.parametrize("name", ["kaldi_segments", "nemo_offsets", "tsv_segments", "plain_csv", "fleurs"])
def test_a_damaged_list_is_read_or_refused_and_never_crashes(name, tmp_path):
    source = WRITERS[name](make_clips(), tmp_path)
    files = {file: file.read_text() for file in sorted(lists_in(tmp_path))}

    @given(
        st.sampled_from(list(files)), st.integers(0, 300), st.integers(0, 9), st.text('\0\t\n ",;:[]{}-.9²', max_size=3)
    )
    def damage(file, start, length, inserted):
        start %= len(files[file])
        file.write_text(files[file][:start] + inserted + files[file][start + length :])
        with suppress(InputError):
            assert all(isinstance(one.text, str) and one.offset >= 0 for one in read_data(source))
        file.write_text(files[file])

    damage()


@pytest.mark.parametrize("times", ["start_time,stop_time", "start,finish", "from,to", "onset,offset", "seg_start,x"])
def test_times_under_unusual_names_are_read_or_refused_and_never_passed_over(times, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"audio,text,{times}\ntalk.wav,one,0,1.5\ntalk.wav,two,2,3\n")
    columns = dict(zip(("offset", "end"), times.split(","), strict=True))
    if times == "start_time,stop_time":
        columns = {}
    else:
        with pytest.raises(InputError, match=r"a\.csv, line [13]: .*columns: \{offset: "):
            read_data(path)
    assert [row[3:5] for row in described({"path": str(path), "columns": columns})] == [(0, 1.5), (2, 1)]


def test_the_tags_of_an_owsm_dump_are_no_words(tmp_path):
    (tmp_path / "wav.scp").write_text("a a.wav\nb b.wav\nc c.wav\n")
    texts = ["a <eng><asr><0.00> one<1.20><1.24> two<2.00>", "b <nolang><asr><notimestamps> <unk> 3", "c <unk> <s> x"]
    (tmp_path / "text").write_text("\n".join(texts))
    read = [(one.text, one.language) for one in read_data(tmp_path)]
    assert read == [("one two", "eng"), ("<unk> 3", None), ("<unk> <s> x", None)]
