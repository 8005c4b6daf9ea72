"""What befalls a search's files and its decoder."""

import shutil
import signal

import pytest

import evomerge
from evomerge import InputError, RunError
from experiments.faults.outcome import Outcome
from tones import save_tones

TRIALS = 6


@pytest.fixture(scope="module", autouse=True)
def no_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVOMERGE_CACHE_GB", "0")
        yield


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A study's folder, with an unbroken run. Its decoder fails while the file `broken` is there."""
    folder = save_tones(tmp_path_factory.mktemp("toy"))
    switch = "import os\nassert not os.path.exists('broken'), 'no licence'\n"
    (folder / "decode.py").write_text(switch + (folder / "decode.py").read_text())
    search(folder, folder / "unbroken")
    return folder


def search(toy, run, **options):
    return evomerge.search(toy / "study.yaml", run, trials=TRIALS, workers=1, **options)


def test_a_passing_fault_or_a_rewritten_parent_stops_the_search_and_leaves_no_trace(toy, tmp_path):
    parent, whole = toy / "low.safetensors", (toy / "low.safetensors").read_bytes()

    def break_decoder(progress):
        if progress.activity == "racing":
            (toy / "broken").touch()

    def rewrite_parent(progress):
        if progress.trials == 3:
            with parent.open("r+b") as file:
                file.write((toy / "base.safetensors").read_bytes())

    with pytest.raises(RunError, match=r"(?s)no trial is blamed.*no licence"):
        search(toy, tmp_path, on_progress=break_decoder)
    (toy / "broken").unlink()
    with pytest.raises(RunError, match=r"low\.safetensors has been written to"):
        search(toy, tmp_path, on_progress=rewrite_parent)
    parent.write_bytes(whole)
    assert search(toy, tmp_path).failures == []
    assert Outcome.of(tmp_path) == Outcome.of(toy / "unbroken")


def test_a_decoder_may_be_mended_until_something_is_scored(toy, tmp_path):
    run, copy = tmp_path / "run", shutil.copytree(toy, tmp_path / "copy")
    (copy / "decode.py").write_text("a typo")
    with pytest.raises(InputError, match=r"other settings or files: the files of evaluator\.command"):
        search(copy, copy / "unbroken")
    with pytest.raises(RunError, match="SyntaxError"):
        search(copy, run)
    with pytest.raises(evomerge.SearchInterrupted):
        search(toy, run, on_progress=lambda _: signal.raise_signal(signal.SIGINT))


@pytest.mark.slow
def test_a_decoder_that_changes_unseen_gets_no_old_transcripts_and_resumes_no_old_run(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "1")
    script = save_tones(tmp_path) / "decode.py"
    script.write_text("import lexicon\n" + script.read_text().replace("open(vocabulary,", "open('hidden.txt',"))
    (tmp_path / "lexicon.py").touch()
    (tmp_path / "study.yaml").write_text((tmp_path / "study.yaml").read_text() + "baselines: [low]\n")

    def rate_of_low(run, words, **options):
        (tmp_path / "hidden.txt").write_text(words, encoding="utf-8")
        summary = evomerge.search(tmp_path / "study.yaml", tmp_path / run, trials=1, workers=1, **options)
        return summary.baselines["low"].test.domains["low"]

    assert (rate_of_low("first", "a b c d"), rate_of_low("second", "do ré mi fa")) == (1, 0)
    with pytest.raises(InputError, match="a decoder that has changed since"):
        rate_of_low("first", "do ré mi fa")
    with pytest.raises(RunError, match=r"lexicon\.py has been written to"):
        rate_of_low("third", "do ré mi fa", on_progress=lambda _: (tmp_path / "lexicon.py").write_text("BEAM = 4"))


def test_weights_that_were_cut_short_are_built_again_and_the_users_folders_stay(toy, tmp_path):
    run = shutil.copytree(toy / "unbroken", tmp_path / "run")
    search(toy, run)
    (run / "best" / "model.safetensors").write_bytes(b"cut")
    (run / ".best.previous").mkdir()
    (run / ".best.previous" / "notes").touch()
    search(toy, run)
    assert Outcome.of(run) == Outcome.of(toy / "unbroken")
    assert (run / "best.earlier-1" / "model.safetensors").read_bytes() == b"cut"
    assert (run / ".best.previous" / "notes").exists()


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("utterances/*.dev.jsonl", b'{"dom', "is damaged. Delete it"),
        ("study.db", b"", "study.db could not be used"),
        ("study.db", None, "study.db lacks trials"),
    ],
)
def test_a_damaged_run_folder_is_named(pattern, content, message, toy, tmp_path):
    for file in shutil.copytree(toy / "unbroken", tmp_path / "run").glob(pattern):
        file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises((InputError, RunError), match=message):
        search(toy, tmp_path / "run")
