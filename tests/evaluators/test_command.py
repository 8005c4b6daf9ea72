import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
import torch
from contract import EvaluatorContract, Subject
from safetensors.torch import load_file

import evomerge
from evomerge import InputError, RunError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.config.documents import read_yaml
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge_evaluators.command import processes
from tiny import edited
from tones import save_tones, sung

FILES = ["{model}", "{utterances}", "{output}"]
ANSWER = """printf '{"id": "utt0000", "text": "a"}\\n{"id": "utt0001", "text": "b"}\\n' > "$3"\n"""


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return save_tones(tmp_path_factory.mktemp("tones (é)"))


@pytest.fixture(scope="module")
def subject(tones):
    options = EvaluatorOptions.parse(read_yaml(tones / "study.yaml")["evaluator"]).seen_from(tones)
    clips = [sung(text.split()) for text in ("do", "ré mi do", "fa ré")]
    return Subject(tones / "low.safetensors", tones / "high.safetensors", options, clips=clips, holds_weights=False)


class TestCommand(EvaluatorContract):
    pass


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def opened(tones, tmp_path, scratch):
    def open_command(command, reference=tones / "base.safetensors", **options):
        parsed = EvaluatorOptions.parse({"command": command, **options}).seen_from(tmp_path)
        return open_evaluator(ModelLoader()(str(reference)), parsed)

    return open_command


@pytest.fixture
def hear(opened, tones, tmp_path):
    """Has a shell script decode two clips."""

    def hear_by(script, *arguments, model=tones / "low.safetensors", **options):
        (tmp_path / "decode.sh").write_text(script)
        evaluator = opened(["sh", "decode.sh", *FILES, *arguments], **options)
        evaluator.load(ModelLoader()(str(model)))
        clips = [evaluator.prepare(np.array([0.5, -2, 2], np.float32), language) for language in ("fr", None)]
        return [one.text for one in evaluator.transcribe(clips, [(), ()])]

    return hear_by


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_program_gets_its_arguments_as_they_are_and_audio_without_transcripts(hear, tmp_path):
    odd = ["a b; touch c", "$HOME", "*", "{other}", "--on={device}"]
    script = f'cp -r "$(dirname "$2")" batch\n{ANSWER}shift 3; printf "%s\\n" "$@" > arguments'
    assert hear(script, *odd, sample_rate=8000) == ["a", "b"]
    assert (tmp_path / "arguments").read_text().splitlines() == [*odd[:-1], "--on=cpu"]
    rows = list(map(json.loads, (tmp_path / "batch" / "utterances.jsonl").read_text().splitlines()))
    audio = [Path(row.pop("audio_filepath")) for row in rows]
    assert rows == [{"id": f"utt000{n}", "duration": 3 / 8000, "language": one} for n, one in enumerate(["fr", None])]
    samples, rate = soundfile.read(tmp_path / "batch" / audio[0].name, dtype="int16")
    assert (samples.tolist(), rate) == ([16384, -32768, 32767], 8000)


def test_the_candidate_is_written_like_the_reference(hear, tones, tmp_path, family):
    low = load_file(tones / "low.safetensors")
    torch.save({"model": {f"module.{name}": 0 * tensor for name, tensor in low.items()}}, tmp_path / "base.ckpt")
    hear(f'cp "$1" .\n{ANSWER}', reference=tmp_path / "base.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), {f"module.{name}": low[name] for name in low})

    hear(f'cp -r "$1" .\n{ANSWER}', reference=family / "base", model=family / "a" / "model.safetensors")
    assert (tmp_path / "model" / "tokenizer.json").exists()
    torch.testing.assert_close(*(load_file(one / "model.safetensors") for one in (tmp_path / "model", family / "a")))


def test_a_nemo_archives_candidate_is_an_archive_with_its_config(hear, tones, tmp_path):
    low = load_file(tones / "low.safetensors")
    torch.save({name: 0 * tensor for name, tensor in low.items()}, tmp_path / "model_weights.ckpt")
    (tmp_path / "model_config.yaml").write_text("sample_rate: 16000\n")
    with tarfile.open(tmp_path / "base.nemo", "w") as archive:
        for name in ("model_config.yaml", "model_weights.ckpt"):
            archive.add(tmp_path / name, name)
    hear(f'mkdir got; tar -xf "$1" -C got\n{ANSWER}', reference=tmp_path / "base.nemo")
    torch.testing.assert_close(dict(torch.load(tmp_path / "got" / "model_weights.ckpt")), low)
    assert read_yaml(tmp_path / "got" / "model_config.yaml") == {"sample_rate": 16000}


def test_an_output_from_windows_in_another_order_is_read(hear, tmp_path):
    lines = '{"id": "utt0001", "text": "", "score": 1}\n\n{"text": "é\u2028è", "id": "utt0000"}'
    (tmp_path / "answer").write_text(lines, encoding="utf-8-sig", newline="\r\n")
    assert hear('cp answer "$3"') == ["é\u2028è", ""]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{ANSWER}seq 100 >&2; echo chatter; exit 3", r"exit status 3\. Its last lines:\nchatter\n81\n(.*\n)*100$"),
        ("echo only here; exit 1", "lines:\nonly here"),
        (r"printf 'caf\351' >&2; kill -9 $$", r"signal 9 .*memory.*\ncaf"),
        ("read line", "exit status 1"),
        ("true", "wrote no file"),
        (': > "$3"', "no transcript for 2 of 2 utterances, the first utt0000"),
        (ANSWER + """echo '{"id": "utt0001", "text": "b"}' >> "$3" """, "repeated id 'utt0001' on line 3"),
        (ANSWER + """echo '{"id": "x", "text": "b"}' >> "$3" """, "unknown id 'x' on line 3"),
        ('echo utt0000 a > "$3"', "wrote 'utt0000 a' on line 1"),
        ("""echo '{"id": "utt0000", "text": null}' > "$3" """, "null.* on line 1"),
        (r"""printf '%s' '{"id": "utt0000", "text": "\ud800"}' > "$3" """, "on line 1"),
        (r'''printf 'caf\351' > "$3"''', r"not UTF-8 \(byte 3\)"),
    ],
)
def test_a_failure_is_shown(script, message, hear):
    with pytest.raises(RunError, match=message):
        hear(script)


@pytest.mark.parametrize("start", ["", "timeout 60 "], ids=["plain", "in a group of its own"])
def test_the_time_limit_ends_all_that_the_program_started(start, tmp_path):
    (tmp_path / "decode.sh").write_text("sleep 60 & echo $! > child; echo loading >&2; wait")
    if start and not shutil.which("timeout"):
        pytest.skip("there is no `timeout` here")
    ending = processes.run(f"{start}sh decode.sh".split(), tmp_path, {}, 0.5)
    assert (ending.status, ending.last_lines) == (None, "loading")
    assert soon(lambda: has_ended(tmp_path / "child"))


def test_the_time_limit_is_named_and_a_finished_program_leaves_no_process(hear, tmp_path):
    with pytest.raises(RunError, match=r"stopped after 0\.05 s.*raise `timeout`"):
        hear("sleep 60", timeout=0.05)
    assert hear(f"sleep 60 & echo $! > child\n{ANSWER}") == ["a", "b"]
    assert soon(lambda: has_ended(tmp_path / "child"))


def test_a_worker_that_is_killed_leaves_no_process_and_no_file(tmp_path, scratch):
    script = "sleep 60 & echo $! > new; mv new child; wait"
    code = f"from {processes.__name__} import *; kept = Scratch(); run(['sh', '-c', {script!r}], '.', {{}}, 60)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env={**os.environ, "TMPDIR": scratch}) as worker:
        assert soon((tmp_path / "child").exists) and any(scratch.iterdir())
        worker.send_signal(signal.SIGKILL)
    assert soon(lambda: has_ended(tmp_path / "child") and not any(scratch.iterdir()))


def test_a_candidate_is_written_once_and_the_disk_holds_only_the_last(opened, tones, tmp_path, scratch):
    (tmp_path / "decode.sh").write_text(ANSWER)
    evaluator, load, seen = opened(["sh", "decode.sh", *FILES]), ModelLoader(), []
    for name in ("low", "low", "high", "base"):
        evaluator.load(load(str(tones / f"{name}.safetensors")))
        evaluator.transcribe([evaluator.prepare(sung(["do"]), None)] * 2, [(), ()])
        [file] = filter(Path.is_file, scratch.rglob("*"))
        seen.append(file.stat().st_mtime == 0)
        os.utime(file, (0, 0))
    assert seen == [False, True, False, False]
    pickle.loads(pickle.dumps(evaluator)).load(load(str(tones / "low.safetensors")))
    assert list(filter(Path.is_file, scratch.rglob("*"))) == [file]
    del evaluator
    assert not any(scratch.iterdir())


def test_the_fingerprint_follows_the_arguments_and_the_files_that_they_name(opened, tmp_path):
    names = ["decode", "tokens.txt", "lm.arpa", "beam.py"]
    for name in names:
        (tmp_path / name).touch(0o755)
    command = ["./decode", "tokens.txt", "--lm=lm.arpa", "-m", "beam", *FILES]
    seen = [opened(command).fingerprint, opened([*command, "-v"]).fingerprint]
    assert opened(command, timeout=5).fingerprint == seen[0]
    for name in names:
        (tmp_path / name).write_text("edited")
        seen.append(opened(command).fingerprint)
    assert len(set(seen)) == 6


def test_the_code_is_the_scripts_and_the_users_modules_that_they_import(opened, tmp_path, monkeypatch):
    sources = {
        "bin/decode.py": "import json, numpy, pytest, toolkit",
        "bin/pytest.py": "",  # The program's Python finds this one first.
        "bin/unused.py": "",
        "checkout/toolkit/__init__.py": "from .beam import search",
        "checkout/toolkit/beam.py": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", f"checkout{os.pathsep}{Path(np.__file__).parents[1]}")
    found = opened([sys.executable, "bin/decode.py", *FILES]).code_files()
    assert set(found.values()) == {tmp_path / name for name in sources if name != "bin/unused.py"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python decode.py {model}", "line 7, evaluator.command: no shell reads it.*as a list"),
        ("[sh, {model}]", "evaluator.command.1: expected text.*Put quotes round"),
        ("[no-such-decoder]", "no program 'no-such-decoder' .looked on PATH"),
        ("[sh decode.sh]", "Make each argument an entry"),
        ("[bin/decode]", "no program 'bin/decode' .looked from"),
        ("[./decode.py]", "not executable"),
        ("[sh, '{modle}', '{utterances}', '{output}']", "has no {model}"),
    ],
)
def test_a_bad_command_is_refused_before_the_search(command, message, tones, tmp_path):
    folder = shutil.copytree(tones, tmp_path / "copy")
    [line] = [line for line in (tones / "study.yaml").read_text().splitlines() if "command:" in line]
    with pytest.raises(InputError, match=message):
        evomerge.search(edited(tones / "study.yaml", folder, line, f"  command: {command}"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_guide_s_study_is_searched_exported_and_scored_again(tones, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    summary = evomerge.search(tones / "study.yaml", tmp_path / "run", trials=4, workers=1)
    rates = {name: result.test.mean for name, result in summary.baselines.items()}
    assert (summary.best.test.mean, rates["base"], rates["soup"], summary.baselines["low"].test.domains) == (
        0,
        1,
        1,
        {"low": 0},
    )
    assert soon(lambda: not any(scratch.glob("evomerge-command-*")))

    [exported] = evomerge.export(tmp_path / "run", tmp_path / "export")
    for model in (exported, evomerge.merge(tmp_path / "run" / "best.yaml", tmp_path / "merged.pt")):
        status, out, _ = cli(
            "evaluate", model, tones / "high/test.jsonl", "--evaluator", tones / "study.yaml", "--json"
        )
        assert (status, json.loads(out)["mean"]) == (0, 0)
