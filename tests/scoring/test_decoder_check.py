import pytest

from evomerge import InputError, RunError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.config.documents import read_yaml
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import NORMALIZERS
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.scoring.decoder_check import check_decoder
from tones import HALVES, save_tones


@pytest.fixture
def toy(tmp_path):
    """Its decoder has a module of its own, and reads its words from a file that the command does not name."""
    script = save_tones(tmp_path) / "decode.py"
    script.write_text("import lexicon\n" + script.read_text().replace("open(vocabulary,", "open(lexicon.FILE,"))
    (tmp_path / "lexicon.py").write_text("FILE = 'hidden.txt'")
    (tmp_path / "hidden.txt").write_text("do re mi fa")
    (tmp_path / "run" / "utterances").mkdir(parents=True)
    (tmp_path / "run" / "utterances" / "scores.jsonl").touch()
    return tmp_path


def check(toy):
    base, *parents = (ModelLoader()(str(toy / f"{name}.safetensors")) for name in ("base", *HALVES))
    options = EvaluatorOptions.parse(read_yaml(toy / "study.yaml")["evaluator"]).seen_from(toy)
    evaluator = open_evaluator(base, options)
    dev = [SpeechSet(toy / name / "dev.jsonl", None, evaluator, NORMALIZERS["plain"]) for name in HALVES]
    check_decoder(toy / "run", evaluator, base, parents, dev)
    return (toy / "run" / "decoder.json").read_text()


def test_a_change_that_only_the_last_parent_shows_is_refused_until_it_is_undone(toy):
    record = check(toy)
    (toy / "hidden.txt").write_text("do re mi sol")
    with pytest.raises(InputError, match="a clip that gave 'mi fa' gives 'mi sol'"):
        check(toy)
    (toy / "hidden.txt").write_text("do re mi fa")
    assert check(toy) == record


def test_a_change_to_an_imported_module_is_refused_once_something_is_scored(toy):
    record = check(toy)
    (toy / "lexicon.py").write_text("FILE = 'hidden.txt'\nBEAM = 4")
    with pytest.raises(InputError, match="other code of the decoder: lexicon"):
        check(toy)
    (toy / "run" / "utterances" / "scores.jsonl").unlink()
    assert check(toy) != record


def test_a_decoder_that_never_repeats_itself_is_not_taken_for_another(toy):
    (toy / "lexicon.py").write_text("import time\nFILE = 'hidden.txt'\nopen(FILE, 'w').write(f'{time.time_ns()} ' * 4)")
    assert check(toy) == check(toy)


def test_a_decoder_that_fails_is_shown(toy):
    (toy / "hidden.txt").unlink()
    with pytest.raises(RunError, match=r"(?s)low\.safetensors could not be decoded.*FileNotFoundError"):
        check(toy)
