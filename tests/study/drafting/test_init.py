import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jsonschema import validate

import evomerge
from evomerge import InputError
from evomerge.config.documents import read_yaml
from evomerge.study.drafting.draft import as_text, draft_models
from evomerge.study.drafting.naming import name_all, parse_entries
from evomerge.study.drafting.sets import find_sets
from evomerge.study.drafting.text import study_text
from evomerge.study.file import Study
from evomerge.study.loaded import LoadedStudy
from tiny import DEMO, save_clips
from tones import save_tones

DECODER = [sys.executable, "decode.py", "words.txt", "{model}", "{utterances}", "{output}"]
MODELS = ["--base", "base.safetensors", "--model", "low.safetensors", "--model", "high.safetensors"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def tones(here):
    (save_tones(here) / "study.yaml").unlink()
    return here


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).mkdir() if name.endswith("/") else Path(name).touch()


def test_a_study_for_whisper_is_ready_as_written_and_with_its_suggestions(family, here, cli):
    for seed, name in enumerate(("a/dev", "a/test", "talks")):
        save_clips(here / f"{name}.jsonl", ["un deux"] * 4, seed)
    models = ["--base", family / "base", "--model", family / "a", "--model", f"talks={family / 'b'}"]
    languages = ["--language", "a=fr", "--language", "it"]
    status, out, _ = cli("init", *models, "--data", "a", "--data", "talks.jsonl", *languages, "--out", "my study.yaml")
    assert (status, shlex.split(out.splitlines()[-1])) == (0, ["evomerge", "search", "my study.yaml"])
    content, text = read_yaml(file := here / "my study.yaml"), file.read_text()
    assert content["domains"] == {
        "a": {"dev": "a/dev.jsonl", "test": "a/test.jsonl", "language": "fr"},
        "talks": {"data": "talks.jsonl", "language": "it"},
    }
    schema = json.loads((here / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")).read_text())
    validate(content, schema)
    assert [len(sets["talks"]) for sets in LoadedStudy(file, {}).listed.values()] == [2, 2]

    for key in ("general", "beam_size", "space", "minutes"):
        assert f"# {key}:" in text
        text = text.replace(f"# {key}:", f"{key}:")
    file.write_text(text)
    validate(read_yaml(file), schema)
    assert Study.parse(read_yaml(file)).domains["general"].max_regression == 0.01


def test_a_study_in_another_folder_passes_check_after_the_tree_has_moved(tones, tmp_path, monkeypatch, cli):
    data = ["--data", "low", "--data", f"{tones}/high/dev.jsonl,high/test.jsonl"]
    assert cli("init", *MODELS, *data, "--out", "studies/new/a.yaml", "--", *DECODER)[0] == 0
    monkeypatch.chdir(tmp_path)
    moved = tones.rename(tmp_path / "moved") / "studies/new/a.yaml"
    assert read_yaml(moved)["models"] == {"low": "../../low.safetensors", "high": "../../high.safetensors"}
    assert cli("check", moved)[0] == 0


def test_a_table_s_own_columns_are_passed_on(tones):
    Path("calls.csv").write_text("clip;said\n1.wav;do\n2.wav;do ré\n", encoding="utf-8")
    reading = {"columns": {"audio": "clip", "text": "said"}, "audio_folder": "low"}
    study = evomerge.init("low.safetensors", "calls.csv", base="base.safetensors", command=DECODER, **reading)
    texts = {one.text for sets in LoadedStudy(study, {}).data.values() for one in sets["calls"].utterances}
    assert texts == {"do", "do ré"}


def test_a_study_is_replaced_only_when_asked(tones, cli):
    Path("study.yaml").write_text("mine")
    status, _, error = cli("init", *MODELS, "--data", "low", "--", *DECODER)
    assert (status, Path("study.yaml").read_text()) == (2, "mine") and "--overwrite" in error
    assert cli("init", *MODELS, "--data", "low", "--overwrite", "--", *DECODER)[0] == 0
    assert list(read_yaml(Path("study.yaml"))["domains"]) == ["low"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data lwo", "--data lwo: there is no file 'lwo'"),
        ("--data low/test.jsonl,low/dev.jsonl", "Write the dev set first"),
        ("--data low/dev.jsonl,low/test.jsonl,high/dev.jsonl", "write two sets as DEV,TEST"),
        ("--data low/dev.jsonl,low/dev.jsonl", "error: domains.low.test: "),
        ("--data low/test.jsonl", "only test sets"),
        ("--data low --data low", "no name of its own"),
        ("--data a=low --data a=high", "two have the name 'a'"),
        ("--data =low", "a part is empty"),
        ("--data decode.py", "decode.py"),
        ("--data low --test-share 0.3", "nothing to split"),
        ("--data low/dev.jsonl --test-share 30", "test_share: .*less than 1"),
        ("--data low --language lo=fr", "no domain has the name 'lo'. Did you mean 'low'"),
        ("--data low --language fr --language it", "say which domain"),
        ("--data low --column said", "as in --column text=said"),
        ("--data low --model mid.safetensors", "--model: there is no file or folder 'mid.safetensors'"),
        ("--data low --model words=words.txt", "words.txt: not a readable weight file"),
        ("--data low --model again=low.safetensors", "the same model as 'low'"),
        ("--data low --out low", "ends in .yaml"),
    ],
)
def test_what_is_wrong_is_said_before_anything_is_written(arguments, message, tones, cli):
    before = sorted(tones.rglob("*"))
    status, out, error = cli("init", *MODELS, "--out", "new/study.yaml", *arguments.split(), "--", *DECODER)
    assert (status, out, sorted(tones.rglob("*"))) == (2, "", before)
    assert re.search(message, error), error


def test_the_base_is_that_which_the_adapters_name(here):
    for name in ("radio", "birding"):
        shutil.copytree(DEMO / "experts" / name, here / name)
    found = as_text(draft_models(["radio", "birding"], None, None), here)
    assert found == {"base_model": "openai/whisper-tiny", "models": {"radio": "radio", "birding": "birding"}}
    make("other/config.json")
    with pytest.raises(InputError, match=r"different bases \(openai/whisper-tiny, .*other\).*--base"):
        draft_models(["radio", "other+birding"], None, None)
    with pytest.raises(InputError, match=r"no model names its base.*--base"):
        draft_models(["other"], None, None)
    assert as_text(draft_models(["other+birding"], None, None), here / "a")["models"] == {
        "birding": "../other+../birding"
    }


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("experts/fr/ experts/it.pt", "fr it"),
        ("fr/checkpoint-500/ it/final/model.safetensors exp/nl/valid.acc.ave_10best.pth", "fr it nl"),
        ("fr/small/ it/small/ nl/", "fr it nl"),
        ("calls_dev.jsonl.gz radio/data/validation-00000-of-00001.parquet", "calls radio"),
        ("lr=1e-4/best/", "lr=1e-4"),
    ],
)
def test_names_come_from_the_telling_part_of_a_path(paths, names, here):
    make(*paths.split())
    assert name_all([(name, here / path) for name, path in parse_entries(paths.split(), "")], "") == names.split()


@pytest.mark.parametrize(
    ("entries", "sets"),
    [
        (
            "train.tsv dev.tsv test.tsv validated.tsv clips/",
            {"dev": "dev.tsv", "test": "test.tsv", "train": "train.tsv"},
        ),
        ("train/ Valid/ eval/", {"dev": "Valid", "test": "eval", "train": "train"}),
        ("fr_dev.csv fr_test.csv it_train.csv", {"dev": "fr_dev.csv", "test": "fr_test.csv"}),
        ("val-0-of-1.parquet train-0-of-1.parquet", {"dev": "val-*.parquet", "train": "train-*.parquet"}),
        ("dev.jsonl train/ train_it.jsonl", {"dev": "dev.jsonl", "train": "train"}),
        ("fr_dev.csv fr_train.jsonl.gz fr_train/", {"dev": "fr_dev.csv", "train": "fr_train.jsonl.gz"}),
        ("dev-clean/ train-clean-100/ train-clean-360/", {"dev": "dev-clean", "train": "train-clean-100"}),
        ("val-0-of-1.parquet train.parquet", {"dev": "val-*.parquet", "train": "train.parquet"}),
        ("dev-clean/ test-clean/", {"dev": "dev-clean", "test": "test-clean"}),
        ("dev/ dev.json dev-1.wav", {"dev": "dev.json"}),
        ("val-0-of-2.parquet val-1-of-2.parquet test.parquet", {"dev": "val-*.parquet", "test": "test.parquet"}),
        ("metadata.csv test/", {"data": ""}),
        ("wav.scp text", {"data": ""}),
    ],
)
def test_a_folder_s_sets_are_found(entries, sets, here):
    make(*(f"a,b/{name}" for name in entries.split()))
    assert find_sets("a,b", split_lone=False) == {key: here / "a,b" / name for key, name in sets.items()}


def test_a_dev_set_that_is_split_has_its_train_set_too(here):
    make("fr/dev.jsonl", "fr/train.jsonl")
    assert find_sets("fr", split_lone=True) == {"data": here / "fr/dev.jsonl", "train": here / "fr/train.jsonl"}


def test_a_folder_with_several_dev_sets_is_refused(here):
    make("dev-clean/", "dev-other/")
    with pytest.raises(InputError, match=r"several dev sets \(dev-clean, dev-other\)"):
        find_sets(".", split_lone=False)


@given(
    text=st.text(st.characters(codec="utf-8"), min_size=1) | st.text("-?:,[]{}#&*!|>'\"%@`\\ \n\t=<~a1.", min_size=1)
)
@example(text="null")
@example(text="<<")
@example(text="a\x85b: c")
def test_names_and_paths_stay_text(text, tmp_path_factory):
    given = {"base_model": text, "models": {text: text}, "domains": {text: {"dev": text}}}
    file = tmp_path_factory.getbasetemp() / "signs.yaml"
    file.write_text(study_text({**given, "command": [text, text]}), encoding="utf-8")
    read = read_yaml(file)
    assert ({key: read[key] for key in given}, read["evaluator"]["command"]) == (given, [text, text])
